"""The lint of who may include whom, on small checkouts and with the real table."""

import itertools
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
TABLE = """
everyone = ["base"]
[folders]
base = []
include = []
proto = []
low = []
"low/a" = []
"low/b" = []
"low/c" = []
middle = ["low/{a,b}"]
top = ["middle"]
tool = ["low/*"]
"""


@pytest.fixture
def lint(tmp_path):
    def run(files, table=TABLE):
        for name, text in {"scripts/layers.toml": table, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        command = [sys.executable, ROOT / "scripts/lib/layers.py", *files]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
        assert (done.returncode, done.stderr) == (1 if done.stdout else 0, "")
        return done.stdout

    return run


def one_include(user, used):
    return {f"{user}/x.cc": f'#include <vector>\n#include "{used}/y.h"\n', f"{used}/y.h": ""}


@pytest.mark.parametrize(
    ("user", "used"),
    [
        ("top", "base"),
        ("top", "middle"),
        ("top/inner", "middle/inner"),
        ("top", "top/inner"),
        ("middle", "low/b"),
        ("tool", "low"),
        ("tool", "low/c"),
    ],
)
def test_what_the_table_allows_passes(lint, user, used):
    assert lint(one_include(user, used)) == ""


@pytest.mark.parametrize(
    ("user", "used"), [("middle", "top"), ("top", "low/a"), ("middle", "low/c"), ("low", "low/a")]
)
def test_anything_else_is_named_with_its_line(lint, user, used):
    assert lint(one_include(user, used)) == (
        f"{user}/x.cc:2: includes {used}/y.h, "
        f"but scripts/layers.toml does not let {user} use {used}\n"
    )


@pytest.mark.parametrize(("user", "used"), [("new", "base"), ("top", "new")])
def test_a_new_folder_needs_a_row(lint, user, used):
    assert "new has no row" in lint(one_include(user, used))


@pytest.mark.parametrize(
    ("spelling", "file"),
    [
        ('"../top/y.h"', "top/y.h"),
        ("<top/y.h>", "top/y.h"),
        ('"blockmap/y.h"', "include/blockmap/y.h"),
        ('"proto/y.pb.h"', "proto/y.proto"),
    ],
)
def test_every_spelling_of_a_header_counts(lint, spelling, file):
    assert f"includes {file}, but" in lint({"low/x.cc": f"#include {spelling}", file: ""})


def test_a_cycle_within_one_row_is_shown_with_its_includes(lint):
    folders = ["top", "top/a", "top/b", "top"]
    steps = list(itertools.pairwise(folders))
    output = lint({f"{user}/x.h": f'#include "{used}/x.h"' for user, used in steps})
    assert output.count("a cycle between folders") == 1
    for user, used in steps:
        assert f"  {user}/x.h:1: includes {used}/x.h\n" in output


@pytest.mark.parametrize(
    ("user", "used"), list(itertools.permutations(["client", "server", "coordinator"], 2))
)
def test_the_real_table_keeps_the_roles_apart(lint, user, used):
    table = (ROOT / "scripts/layers.toml").read_text()
    assert "does not let" in lint(one_include(f"runtime/{user}", f"runtime/{used}"), table)
