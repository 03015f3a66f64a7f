import os
import re
import subprocess
import sys

import pytest
from samples import programs

from blockmap._command import executable

TIME = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z"
LONG_NAME = "w" * (1 << 20)


def run(words, **variables):
    environment = {**os.environ, **variables}
    done = subprocess.run(
        words, env=environment, capture_output=True, text=True, timeout=60, check=False
    )
    assert done.returncode == 0, done.stderr[-1000:]
    return done


def transpile_after(setup, main, startup, **variables):
    code = f"import logging, logging.config, sys, blockmap\n{setup}\n"
    code += "blockmap.transpile(*sys.argv[1:], pservers=3, trainers=1)"
    return run([sys.executable, "-c", code, main, startup], **variables)


def test_a_megabyte_of_block_map_is_whole_at_any_log_level(tmp_path):
    main, startup = tmp_path / "main", tmp_path / "startup"
    for path, source in zip((main, startup), programs("sgd_v1", ".txt"), strict=True):
        path.write_text(source.read_text().replace('"out_w', f'"{LONG_NAME}'))
    words = [executable(), "transpile", main, "--startup", startup, "--out", tmp_path / "plan"]
    logs = [
        run([*words, "--pservers=3", "--trainers=1"], GLOG_minloglevel="3").stderr,
        transpile_after("", main, startup, GLOG_minloglevel="3").stderr,
    ]
    for log in logs:
        assert re.fullmatch(TIME + r" transpile: plan .* block map: \{.*\}\n", log)
        assert f"'{LONG_NAME}': [(0, " in log


def test_by_default_each_line_is_on_standard_error_once_whatever_the_root_logger_does():
    done = transpile_after("logging.basicConfig(level='INFO')", *programs("line"))
    lines = f"{TIME} transpile: idle pservers.*\n{TIME} transpile: plan .*\n"
    assert re.fullmatch(lines, done.stderr)


def test_a_script_can_take_the_lines_into_its_own_log():
    setup = """
logging.basicConfig(stream=sys.stdout, format="%(name)s %(levelname)s %(role)s %(message).4s")
logging.getLogger("blockmap").handlers.clear()
logging.getLogger("blockmap").propagate = True"""
    done = transpile_after(setup, *programs("line"))
    assert done.stdout == "blockmap INFO transpile idle\nblockmap INFO transpile plan\n"
    assert done.stderr == ""


@pytest.mark.parametrize(
    "setup",
    [
        "logging.getLogger('blockmap').setLevel('ERROR')",
        "logging.getLogger('blockmap').handlers.clear()",
        "logging.config.dictConfig({'version': 1})",
        "logging.disable()",
    ],
)
def test_silencing_the_logger_leaves_the_block_map(setup):
    assert re.fullmatch(
        f"{TIME} transpile: plan .*\n", transpile_after(setup, *programs("line")).stderr
    )
