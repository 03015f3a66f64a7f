"""Usage: bundle.py PATCHELF FOLDER BINARY...

Copies the shared libraries of the binaries, all but glibc, to FOLDER, and has them loaded from
there. auditwheel would leave zlib and the C++ runtime to the other machine.
"""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

_GLIBC = re.compile(r"(ld-linux.*|lib(c|m|dl|rt|pthread))\.so")
# A process can have only one of each, so an extension must use those of Python and PyTorch.
_CXX_RUNTIME = re.compile(r"lib(stdc\+\+|gcc_s)\.so")


def _libraries_of(binary: Path) -> dict[str, str]:
    listing = subprocess.check_output(["ldd", binary], text=True)
    if "not found" in listing:
        raise SystemExit(f"a library of {binary} is missing:\n{listing}")
    found = re.findall(r"(\S+) => (.+) \(0x", listing)
    return {name: path for name, path in found if not _GLIBC.match(Path(name).name)}


def bundle(patchelf: str, folder: Path, binaries: list[Path]) -> None:
    libraries = {name: path for each in binaries for name, path in _libraries_of(each).items()}
    # Under its own name, our OpenSSL or zlib could be taken for the one that Python needs.
    names = {name: f"blockmap-{name}" for name in libraries if not _CXX_RUNTIME.match(name)}
    renames = [word for pair in names.items() for word in ("--replace-needed", *pair)]
    cxx = folder / "cxx"
    cxx.mkdir(parents=True)

    def patch(file: Path, *folders: Path) -> None:
        path = ":".join(f"$ORIGIN/{os.path.relpath(each, file.parent)}" for each in folders)
        subprocess.run([patchelf, *renames, file], check=True)
        # Unlike a RUNPATH, an RPATH also serves the libraries' own needs.
        subprocess.run([patchelf, "--force-rpath", "--set-rpath", path, file], check=True)

    for name, source in libraries.items():
        copy = folder / names[name] if name in names else cxx / name
        shutil.copyfile(source, copy)
        if name in names:
            subprocess.run([patchelf, "--set-soname", copy.name, copy], check=True)
            patch(copy, folder)
    for binary in binaries:
        patch(binary, *([folder] if binary.suffix == ".so" else [folder, cxx]))


if __name__ == "__main__":
    bundle(sys.argv[1], Path(sys.argv[2]), [Path(each) for each in sys.argv[3:]])
