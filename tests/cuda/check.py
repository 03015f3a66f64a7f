"""Checks and times blockmap on this machine's GPU. It runs from the archive of `scripts/cuda pack`.

Every step runs even if an earlier one has failed, since time on a GPU may be hard to get again.
"""

import argparse
import contextlib
import json
import os
import random
import re
import shutil
import signal
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PACK = Path(__file__).resolve().parent
PROGRAMS = PACK / "python/blockmap/bin"
BLOCKMAP = PROGRAMS / "blockmap"
TOTAL_SECONDS = 570
GLIBC = re.compile(r"(ld-linux.*|lib(c|m|dl|rt|pthread))\.so")
# The extension must share these with PyTorch, which may need later ones than ours.
CXX_RUNTIME = re.compile(r"lib(stdc\+\+|gcc_s)\.so")


class Failed(Exception):
    pass


class Skipped(Exception):
    pass


class Checks:
    """Each step returns a few words on what it has shown."""

    def __init__(self, scratch, *, has_gpu):
        self._scratch, self._has_gpu = scratch, has_gpu
        self._device = "cuda" if has_gpu else "cpu"
        self.deadline = 0.0

    def _run(self, *words, is_shown=True):
        """Returns the output. A command that is still running at the deadline fails the step."""
        words = [str(each) for each in words]
        if is_shown:
            print("$", " ".join(words).replace(f"{PACK}/", ""), flush=True)
        variables = {"PYTHONPATH": str(PACK / "python"), "PYTHONUNBUFFERED": "1"}
        # A file, since a pipe would stay open while any process of a stuck job lives.
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            process = subprocess.Popen(
                words,
                cwd=self._scratch,
                env=os.environ | variables,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            try:
                problem = process.wait(max(self.deadline - time.monotonic(), 0))
            except subprocess.TimeoutExpired:
                problem = "its time limit"
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
            log.seek(0)
            output = log.read()
        if is_shown or problem:
            print(output, end="", flush=True)
        if problem:
            raise Failed(f"{Path(words[0]).name} ended with {problem}", output)
        return output

    def _need_gpu(self):
        if not self._has_gpu:
            raise Skipped("there is no GPU")

    def libraries(self):
        files = [*PROGRAMS.iterdir(), *PROGRAMS.parent.glob("_native*.so")]
        for file in files:
            for name, path in re.findall(r"(\S+) => (.*)", self._run("ldd", file, is_shown=False)):
                is_pythons = file.suffix == ".so" and CXX_RUNTIME.match(name)
                if not (path.startswith(f"{PACK}/") or GLIBC.match(name) or is_pythons):
                    raise Failed(f"{file.name} takes {name} from outside the archive: {path}")
        return f"{len(files)} binaries need only glibc, and the extension PyTorch's C++ runtime"

    def kernels(self):
        self._need_gpu()
        return self._run(PROGRAMS / "against_cpu").splitlines()[-1]

    def sanitizer(self):
        self._need_gpu()
        tool = shutil.which("compute-sanitizer")
        if tool is None:
            raise Skipped("compute-sanitizer is not on the PATH")
        try:
            output = self._run(tool, "--error-exitcode=1", PROGRAMS / "against_cpu")
        except Failed as failure:
            if "Device not supported" in failure.args[1]:
                raise Skipped("compute-sanitizer does not support this device") from None
            raise
        return output.splitlines()[-1].strip("= ")

    def _weights(self, example, data, device, pservers):
        folder, out = PACK / "examples" / example, self._scratch / f"{example}-{device}-{pservers}"
        self._run(
            *(BLOCKMAP, "train", folder / "main.pb", "--startup", folder / "startup.pb"),
            *(f"--pservers={pservers}", "--trainers=2", f"--device={device}", f"--data={data}"),
            *("--batch-size=64", "--epochs=2", "--log-every=1000", f"--out={out}"),
        )
        return (out / "weights.safetensors").read_bytes()

    def jobs(self):
        digits, clicks = PACK / "examples/digits/train.safetensors", self._scratch / "clicks"
        write_clicks(clicks)
        examples = {"digits": digits, "adamw_clip": digits, "click_model": clicks}
        differing = [
            example
            for example, data in examples.items()
            if self._weights(example, data, self._device, 2)
            != self._weights(example, data, "cpu", 1)
        ]
        if differing:
            raise Failed(f"the weights of {', '.join(differing)} differ from the CPU's")
        return (
            f"{len(examples)} models get the same bits on two {self._device} pservers as on a CPU"
        )

    def pytorch(self):
        if self._has_gpu:  # Or else its tests would be skipped, and pass.
            self._run(sys.executable, "-c", "import torch; print(torch.cuda.get_device_name())")
        output = self._run(
            *(sys.executable, "-m", "pytest", "--quiet", "--tb=short", "-p", "no:cacheprovider"),
            "--disable-plugin-autoload",
            f"--basetemp={self._scratch / 'pytest'}",
            PACK / "tests/on_torch",
        )
        return output.splitlines()[-1]

    def kernel_benchmark(self):
        self._need_gpu()
        for _ in range(3):
            self._run(PROGRAMS / "fused_update_on_gpu")
            self._run(sys.executable, PACK / "benchmarks/torch_fused_adam.py")
        return "the figures are above"

    def pserver_benchmark(self):
        for workload, optimizer in (("big", "adam"), ("small", "adam"), ("sparse", "sgd")):
            for device in dict.fromkeys(("cpu", self._device)):
                flags = f"--workload={workload}", f"--optimizer={optimizer}", f"--device={device}"
                self._run(BLOCKMAP, "bench", *flags, "--steps=20")
        return "the figures are above"

    def trainer_benchmark(self):
        size = () if self._has_gpu else ("--batch-size=64", "--rounds=3")
        script = PACK / "benchmarks/torch_on_device.py"
        self._run(sys.executable, script, f"--device={self._device}", *size)
        return "the figures are above"


# The most seconds for each. Together they get TOTAL_SECONDS, so the slowest tool comes last.
STEPS = {
    "libraries": 20,
    "kernels": 90,
    "jobs": 90,
    "pytorch": 240,
    "kernel_benchmark": 60,
    "pserver_benchmark": 60,
    "trainer_benchmark": 60,
    "sanitizer": 300,
}


def write_clicks(path, samples=1024):
    """Made-up data for examples/click_model, as safetensors."""
    draw = random.Random(0).randrange
    columns = {"user": ("I64", "q", 10_000), "item": ("I64", "q", 100), "clicked": ("F32", "f", 2)}
    header, data = {}, b""
    for name, (dtype, code, bound) in columns.items():
        values = struct.pack(f"<{samples}{code}", *(draw(bound) for _ in range(samples)))
        offsets = [len(data), len(data) + len(values)]
        header[name] = {"dtype": dtype, "shape": [samples, 1], "data_offsets": offsets}
        data += values
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)


def run_step(checks, name, *, is_rehearsal):
    try:
        remark = getattr(checks, name)()
    except Skipped as reason:
        return "skipped", str(reason)
    except Failed as failure:
        return "FAILED", failure.args[0]
    return "ran on the CPU" if is_rehearsal else "passed", remark


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", help=f"some of {', '.join(STEPS)}; by default all")
    parser.add_argument("--rehearse", action="store_true", help="use the CPU in a GPU's place")
    options = parser.parse_args()
    if unknown := set(options.steps) - set(STEPS):
        parser.error(f"there is no step {min(unknown)!r}")
    if not list(PROGRAMS.parent.glob(f"_native.cpython-3{sys.version_info.minor}-*")):
        parser.error("run this from the unpacked archive, with the Python that it was packed for")
    if options.rehearse:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    start, results = time.monotonic(), {}
    with tempfile.TemporaryDirectory() as scratch:
        checks = Checks(Path(scratch), has_gpu=not options.rehearse)
        for name in options.steps or STEPS:
            print(f"\n== {name}", flush=True)
            begun = time.monotonic()
            checks.deadline = min(begun + STEPS[name], start + TOTAL_SECONDS)
            verdict, remark = run_step(checks, name, is_rehearsal=options.rehearse)
            results[name] = verdict, time.monotonic() - begun, remark
    print()
    for name, (verdict, seconds, remark) in results.items():
        print(f"{name:18} {verdict:15} {seconds:4.0f} s  {remark}")
    if options.rehearse:
        print("This was a rehearsal: nothing ran on a GPU.")
    return int(any(verdict == "FAILED" for verdict, _, _ in results.values()))


if __name__ == "__main__":
    sys.exit(main())
