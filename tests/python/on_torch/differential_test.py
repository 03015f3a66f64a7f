"""Random scripts end the same in a job as in one plain process.

`python differential_test.py FIRST COUNT [DEVICE]` runs more of them, and lists those that differ.
"""

import dataclasses
import random
import sys
import tempfile
import warnings
from pathlib import Path

import pytest
from jobs import Launcher, assert_close, assert_same_bits
from random_scripts import Job, Script
from torch import nn
from torch_cases import CUDA

import blockmap

# Starting trainers takes longer than a script does, so several share a job.
SCRIPTS_IN_A_JOB = 20


def run_as_trainer(seeds, options, device):
    warnings.simplefilter("ignore")
    blockmap.configure(min_block_size=8)
    scripts = {seed: Script(seed, Job(**options, device=device)) for seed in seeds}
    wrapper = blockmap.torch.DistributedOptimizer(
        [optimizer for script in scripts.values() for optimizer in script.optimizers],
        nn.ModuleDict({f"script{seed}": script.model for seed, script in scripts.items()}),
        **options,
    )
    results = {}
    for seed, script in scripts.items():
        print("script", seed, script.habits)
        results[seed] = script.run(wrapper)
        script.model.zero_grad()
    return results


def differences(launcher, first, device):
    """By seed, for the job whose scripts begin at that one."""
    dice = random.Random(first)
    job = Job(dice.choice(["mean", "mean", "sum"]), dice.choice([None, None, None, 0.9]), device)
    options = {"loss_reduction": job.loss_reduction, "max_grad_norm": job.max_grad_norm}
    seeds = range(first, first + SCRIPTS_IN_A_JOB)
    results = launcher.results(
        run_as_trainer,
        seeds,
        options,
        device,
        pservers=dice.randint(1, 3),
        trainers=dice.choice([2, 2, 3]),
        flags=dice.choice([[], ["--transport=tcp"]]),
    )
    found = {}
    for seed in seeds:
        script = Script(seed, dataclasses.replace(job, is_plain=True))
        try:
            assert_close(results[0][seed], script.run())
            for other in results[1:]:
                assert_same_bits(other[seed], results[0][seed])
        except AssertionError as difference:
            found[seed] = f"{job} {script.habits}: {difference}"
    return found


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("first", range(0, 4 * SCRIPTS_IN_A_JOB, SCRIPTS_IN_A_JOB))
@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_random_scripts_equal_one_process(launcher, first, device):
    assert differences(launcher, first, device) == {}


def main(first, count, device="cpu"):
    warnings.simplefilter("ignore")
    failures = 0
    for start in range(first, first + count, SCRIPTS_IN_A_JOB):
        with tempfile.TemporaryDirectory() as folder:
            for seed, difference in differences(Launcher(Path(folder)), start, device).items():
                print(f"script {seed}: {difference}\n")
                failures += 1
    print(f"{failures} of {count} scripts differ")
    return failures > 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:3]), *sys.argv[3:]))
