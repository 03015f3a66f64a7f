"""Where the programs under test are, and the skip when one is missing."""

import os
import shutil
import subprocess
import sys
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BLOCKMAP = Path(os.environ.get("BLOCKMAP_EXECUTABLE", ROOT / "build/blockmap")).absolute()
DIGITS = ROOT / "examples/digits"
USER_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
CACHE = Path(os.environ.get("BLOCKMAP_CACHE") or USER_CACHE / "blockmap")
PATH = f"{BLOCKMAP.parent}:/usr/sbin:/usr/bin:/sbin:/bin"
SKIPPED = 77


def run_tests(needs, namespaces=True):
    """Runs the calling file's tests, or exits with the status that ctest reports as a skip."""
    programs = [*needs, "unshare", "nsenter", "ip"] if namespaces else needs
    missing = [str(program) for program in programs if not shutil.which(program, path=PATH)]
    if namespaces and not missing and not can_make_namespaces():
        missing.append("the right to make namespaces, as root")
    if missing:
        print(f"Skipped for want of: {', '.join(missing)}")
        sys.exit(SKIPPED)
    unittest.main(verbosity=2)


def can_make_namespaces():
    probe = ["unshare", "--net", "--pid", "--fork", "--mount-proc", "true"]
    return os.geteuid() == 0 and subprocess.run(probe, check=False).returncode == 0
