"""The wheel of scripts/wheel, installed in a fresh environment and used outside the checkout."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from samples import DIGITS, ROOT, train_digits

# What any manylinux system has.
SYSTEM_LIBRARIES = {"ld-linux", "libc", "libgcc_s", "libm", "libpthread", "libstdc++", "libz"}


class Installation:
    def __init__(self, folder):
        self.folder = folder

    def run(self, program, *arguments, **variables):
        done = subprocess.run(
            [self.folder / "bin" / program, *arguments],
            cwd=self.folder,
            env=variables,
            capture_output=True,
            text=True,
            timeout=120,
            check=False,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    def assert_supplies(self, libraries):
        loaded = {Path(path).resolve() for path in libraries}
        assert any(path.name.startswith("libprotobuf") for path in loaded)
        others = [path.name for path in loaded if not path.is_relative_to(self.folder)]
        assert {re.match(r"ld-linux|[^.]+", name)[0] for name in others} <= SYSTEM_LIBRARIES


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    wheels, folder = tmp_path_factory.mktemp("wheels"), tmp_path_factory.mktemp("environment")
    without_build = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    subprocess.run([ROOT / "scripts/wheel", wheels], env=without_build, check=True)
    (wheel,) = wheels.glob("blockmap-*-manylinux*.whl")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python"]
    subprocess.run([*pip, "install", "--no-deps", wheel], env=without_build, check=True)
    return Installation(folder.resolve())


def test_the_package_and_the_command_have_one_version(installed):
    version = "import importlib.metadata as m; print('blockmap', m.version('blockmap'))"
    assert installed.run("python", "-c", version) == installed.run("blockmap", "--version")


def test_it_transpiles(installed):
    script = (
        "import blockmap, sys\n"
        "print(blockmap.transpile(*sys.argv[1:], pservers=2, trainers=2).block_map.pservers)"
    )
    output = installed.run("python", "-c", script, DIGITS / "main.pb", DIGITS / "startup.pb")
    assert output == "('127.0.0.1:6170', '127.0.0.1:6171')\n"


def test_it_holds_the_whole_package_and_nothing_else(installed):
    def files(folder):
        paths = (path for path in folder.rglob("*") if path.is_file())
        return {str(path.relative_to(folder)) for path in paths if path.suffix != ".pyc"}

    (packages,) = installed.folder.glob("lib/*/site-packages")
    (extension,) = packages.glob("blockmap/_native.*.so")
    built = {extension.name, "bin/blockmap", "bin/blockmap-runtime"}
    assert files(packages / "blockmap") == files(ROOT / "python/blockmap") | built
    others = {path.suffix for path in packages.iterdir() if path.name != "blockmap"}
    assert others == {".dist-info", ".libs"}


def test_a_job_over_tls_needs_no_library_but_the_systems(installed, tmp_path):
    job = ["blockmap", *train_digits(tmp_path / "run"), "--transport=tcp"]
    installed.run(*job, LD_DEBUG="files", LD_DEBUG_OUTPUT=tmp_path / "loader")
    assert "step: 20/20" in (tmp_path / "run/log/workerlog.1").read_text()
    # The first process was Python before it became the command.
    logs = [path.read_text() for path in tmp_path.glob("loader.*")]
    started = [log for log in logs if "/bin/python" not in log]
    assert len(started) >= 4
    installed.assert_supplies(re.findall(r"calling init: (.+)", "".join(started)))


def test_the_extension_needs_no_library_but_the_systems(installed):
    script = (
        "import blockmap, pathlib\n"
        "def mapped(): return set(pathlib.Path('/proc/self/maps').read_text().split())\n"
        "before = mapped()\n"
        "import blockmap._native\n"
        "print(*(word for word in mapped() - before if '.so' in word))"
    )
    installed.assert_supplies(installed.run("python", "-c", script).split())
