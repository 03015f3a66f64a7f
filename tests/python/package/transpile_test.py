import ast
import json
import os
import signal
import subprocess
import sys
import tempfile

import pytest
from samples import programs

import blockmap
from blockmap import Block
from blockmap._command import executable

SGD = programs("sgd_v1")
LAYOUT = {"pservers": 2, "trainers": 2}


def command(main, startup, out, **options):
    flags = [f"--{key}={value}" for key, value in {**LAYOUT, **options}.items()]
    words = [executable(), "transpile", main, "--startup", startup, "--out", out, *flags]
    return subprocess.run(words, capture_output=True, text=True, check=False)


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name[0] != "."}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"mode": "async"},
        {"policy": "round-robin"},
        {"target": "fluid-1.8"},
        {"min_block_size": 1 << 20},
        {"loss_reduction": "sum"},
    ],
    ids=str,
)
def test_the_plan_is_the_commands(options, tmp_path):
    assert command(*SGD, tmp_path, **options).returncode == 0
    assert blockmap.transpile(*SGD, **LAYOUT, **options).files == files_in(tmp_path)


@pytest.mark.parametrize(
    "form",
    [str, lambda p: p.read_bytes(), lambda p: bytearray(p.read_bytes())],
    ids=["str", "bytes", "bytearray"],
)
def test_paths_and_bytes_give_one_plan(form):
    assert blockmap.transpile(*map(form, SGD), **LAYOUT) == blockmap.transpile(*SGD, **LAYOUT)


def test_paths_that_look_like_flags_are_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, path in zip(("--main", "--help"), SGD, strict=True):
        (tmp_path / name).write_bytes(path.read_bytes())
    plan = blockmap.transpile("--main", "--help", out="--dump_dir", **LAYOUT)
    assert plan.files == files_in(tmp_path / "--dump_dir")


def test_the_block_map_has_fluids_cuts():
    endpoints = ["a:1", "[::1]:2"]
    plan = blockmap.transpile(*SGD, pservers=iter(endpoints), trainers=3, policy="round-robin")
    block_map = plan.block_map
    assert (block_map.pservers, block_map.trainers) == (tuple(endpoints), 3)
    assert block_map.fingerprint == json.loads(plan.files["block_map.json"])["fingerprint"]
    assert sorted(block_map.variables) == ["b", "out_b", "out_w", "w"]
    w = block_map.variables["w"]
    assert (w.shape, w.dtype, w.push_rows, w.pull_rows) == ((64, 320), "float32", False, False)
    first = w.blocks[0].pserver
    assert w.blocks == (
        Block("w.block0", 0, 10240, first),
        Block("w.block1", 10240, 10240, 1 - first),
    )
    assert str(plan) == plan.files["block_map.txt"].decode()


def test_replicas_are_in_the_block_map():
    block_map = blockmap.transpile(*SGD, **LAYOUT, replicas=2).block_map
    assert block_map.replicas == 2
    for block in block_map.variables["w"].blocks:
        assert block.replicas == (1 - block.pserver,)
    assert "<td>0+1</td>" in block_map._repr_html_()
    with pytest.raises(blockmap.BadInput, match="--replicas needs sync mode"):
        blockmap.transpile(*SGD, **LAYOUT, replicas=2, mode="async")


def test_tables_and_warnings_are_in_the_block_map():
    def block_map(name):
        return blockmap.transpile(*programs(name), **LAYOUT).block_map

    table = block_map("two_optimizers").variables["table"]
    assert (table.shape, table.push_rows, table.pull_rows) == ((2000, 16), True, True)
    assert list(block_map("frozen_distributed_table").frozen_tables) == ["table"]
    assert any("learning rate" in text for text in block_map("lr_scheduler_v2").warnings)


def test_the_block_map_is_logged_where_a_notebook_shows_it(capsys):
    variables = blockmap.transpile(*SGD, **LAYOUT).block_map.variables
    captured = capsys.readouterr()
    (line,) = [line for line in captured.err.splitlines() if "block map: {" in line]
    pairs = {name: [(b.offset, b.size) for b in each.blocks] for name, each in variables.items()}
    assert ast.literal_eval(line.partition("block map: ")[2]) == pairs
    assert captured.out == ""


def test_only_the_folders_asked_for_are_left(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    blockmap.transpile(*SGD, **LAYOUT)
    assert list(tmp_path.iterdir()) == []
    plan = blockmap.transpile(*SGD, **LAYOUT, out="plan", dump_dir=tmp_path / "dumps")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["dumps", "plan"]
    assert files_in(tmp_path / "plan") == plan.files
    assert files_in(tmp_path / "dumps") != {}
    subprocess.run([executable(), "verify", "plan"], check=True)


@pytest.mark.parametrize(
    ("inputs", "options", "cause"),
    [
        (programs("inference"), {}, "inference"),
        (programs("pir_json", ".json"), {"target": "fluid-1.8"}, "PIR"),
        (programs("no such folder"), {}, "no such folder"),
        (SGD[::-1], {}, "startup"),
        (SGD, {"pserver_memory": "1KiB"}, "memory"),
        (SGD, {"pservers": "a:1,a:1"}, "a:1"),
        (SGD, {"trainers": 0}, "trainers"),
        (SGD, {"mode": "geo"}, "geo"),
        (programs("sgd_v2"), {"target": "fluid-1.8"}, "0-d"),
    ],
)
def test_a_refusal_has_the_commands_message(inputs, options, cause, tmp_path):
    refused = command(*inputs, tmp_path / "plan", **options)
    assert refused.returncode == 2
    with pytest.raises(blockmap.BadInput, match=cause) as caught:
        blockmap.transpile(*inputs, **{**LAYOUT, **options}, out=tmp_path / "plan")
    printed = refused.stderr.removeprefix("blockmap: ").partition("Run with --help")[0]
    assert str(caught.value) == printed.strip()
    assert list(tmp_path.iterdir()) == []


def test_a_refusal_of_bytes_names_the_argument_and_no_temporary_file():
    with pytest.raises(ValueError, match="'startup'") as caught:
        blockmap.transpile(SGD[0], SGD[1].read_bytes()[:-3], **LAYOUT)
    assert tempfile.gettempdir() + "/blockmap-" not in str(caught.value)


def test_what_is_no_program_is_refused():
    with pytest.raises(blockmap.BadInput, match=r"'program' must be a Paddle program.* not dict"):
        blockmap.transpile({}, SGD[1], **LAYOUT)
    with pytest.raises(blockmap.BadInput, match="null byte"):
        blockmap.transpile("a\0b", SGD[1], **LAYOUT)
    with pytest.raises(blockmap.BadInput, match="startup"):
        blockmap.transpile(SGD[0], **LAYOUT)


def test_ctrl_c_interrupts_it_and_ends_the_command(tmp_path):
    pipe = tmp_path / "main.pb"
    os.mkfifo(pipe)
    script = (
        "import blockmap, signal, sys\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "blockmap.transpile(*sys.argv[1:], pservers=1, trainers=1)"
    )
    words = [sys.executable, "-c", script, pipe, SGD[1]]
    # Opening returns once the command reads.
    with subprocess.Popen(words, stderr=subprocess.PIPE) as python, pipe.open("wb", 0) as writer:
        python.send_signal(signal.SIGINT)
        assert python.communicate(timeout=60)[1].endswith(b"KeyboardInterrupt\n")
        with pytest.raises(BrokenPipeError):
            writer.write(b"nobody reads")
