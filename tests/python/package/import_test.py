import ast
import subprocess
import sys
from pathlib import Path

import pytest

import blockmap
from blockmap import _native


def modules_after(code, folder):
    """What `code` has imported, where frameworks are to be had."""
    for name in ("paddle", "torch"):
        (folder / f"{name}.py").touch()
    script = f"import sys\n{code}\nprint(*sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", script], cwd=folder, text=True)
    return set(output.split())


def test_importing_loads_no_framework_nor_numpy_nor_the_extension(tmp_path):
    modules = modules_after("import blockmap", tmp_path)
    assert "blockmap" in modules
    assert modules & {"paddle", "torch", "numpy", "blockmap._native"} == set()


def test_all_public_names_and_a_log_line_load_no_framework(tmp_path):
    code = "from blockmap import *\nbarrier()\nTrainingLog(1).step(0.5, 1)\nDistributeTranspiler()"
    modules = modules_after(code, tmp_path)
    assert "blockmap._native" in modules
    assert modules & {"paddle", "torch"} == set()


@pytest.mark.parametrize("framework", ["paddle", "torch"])
def test_an_adapter_imports_its_framework_when_asked_for(framework, monkeypatch):
    monkeypatch.setitem(sys.modules, framework, None)
    with pytest.raises(ModuleNotFoundError) as caught:
        getattr(blockmap, framework)
    assert caught.value.name.split(".")[0] == framework


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="'blockmap' has no attribute 'tensorflow'"):
        _ = blockmap.tensorflow


def test_the_extension_exports_only_its_entry_point():
    listing = ["nm", "--dynamic", "--defined-only", "--just-symbols", _native.__file__]
    assert subprocess.check_output(listing, text=True).split() == ["PyInit__native"]


def test_the_stub_declares_what_the_extension_has():
    def members(namespace):
        return {name for name in vars(namespace) if not name.startswith("_")}

    stub = ast.parse(Path(blockmap.__file__).with_name("_native.pyi").read_text())
    declared = {node.name: node for node in stub.body if hasattr(node, "name")}
    assert declared.keys() == members(_native)
    methods = {node.name for node in declared["Client"].body if hasattr(node, "name")}
    assert methods - {"__init__"} == members(_native.Client)
