#!/usr/bin/env python3
"""The Dockerfile's last stage installs what the executables load. This needs no Docker engine."""

import re
import subprocess
import unittest
from pathlib import Path

from prerequisites import BLOCKMAP, ROOT, run_tests


def output_of(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def runtime_packages():
    stage = (ROOT / "Dockerfile").read_text().replace("\\\n", "").rsplit("\nFROM ", 1)[1]
    return re.search(r"--no-install-recommends ([^&\n]*)", stage)[1].split()


def with_dependencies(packages):
    found, waiting = set(), set(packages)
    while waiting:
        found |= waiting
        depends = output_of("dpkg-query", "--show", "--showformat=${Depends},", *waiting)
        waiting = set(re.findall(r"(?:^|,) ?([\w.+-]+)", depends)) - found
    return found


class Dockerfile(unittest.TestCase):
    def test_its_packages_hold_every_library(self):
        files = output_of("dpkg-query", "--listfiles", *with_dependencies(runtime_packages()))
        installed = {Path(file).name for file in files.splitlines()}
        loaded = output_of("ldd", BLOCKMAP, BLOCKMAP.with_name("blockmap-runtime"))
        needed = set(re.findall(r"(\S+) =>", loaded))
        self.assertIn("libc.so.6", needed)
        self.assertEqual(needed - installed, set())


if __name__ == "__main__":
    run_tests(["dpkg-query", "ldd"], namespaces=False)
