"""One script under `blockmap launch` and under other launchers, with one job or several."""

import contextlib
import os
import signal
import socket
import subprocess
import time
from pathlib import Path

import pytest
import torch
from jobs import assert_close
from torch import distributed, nn, optim
from torch_cases import STEPS, Net, batch, own_batch, seeded, train, values_of, wrapped

import blockmap
from blockmap._command import executable
from blockmap._job import machines


def torchrun(*flags):
    meeting = ["--standalone", "--local-addr=127.0.0.1"]
    return [({}, ["-m", "torch.distributed.run", *meeting, "--nproc-per-node=2", *flags])]


def srun(**more):
    step = {"SLURM_JOB_ID": os.getpid(), "SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 2}
    return [(step | more | {"SLURM_PROCID": rank}, []) for rank in range(2)]


def one_process(rate=0.1, steps=range(STEPS)):
    model = seeded(Net)
    return train(model, optim.Adagrad(model.parameters(), rate), steps)


def is_first_time(name):
    if Path(name).exists():
        return False
    Path(name).touch()
    return True


def two_jobs_with_a_kill(settings):
    """Returns each job's values, and the step at which this process has begun it."""
    blockmap.configure(**settings)
    ends = []
    for job, rate in enumerate((0.1, 0.2)):
        model = seeded(Net)
        optimizer = wrapped(optim.Adagrad(model.parameters(), rate), model)
        state = optimizer.resume(step=0)
        first = state["step"]
        while state["step"] < STEPS:
            train(model, optimizer, [state["step"]], own_batch)
            state["step"] += 1
            if (job, state["step"]) == (1, 3):
                optimizer.save_checkpoint()
            if (job, state["step"], blockmap.rank()) == (1, 4, 0) and is_first_time("killed"):
                os.kill(os.getpid(), signal.SIGKILL)
        optimizer.close()
        ends.append((first, values_of(model)))
    return os.environ["TORCHELASTIC_RESTART_COUNT"], ends


@pytest.mark.parametrize("is_ours", [True, False])
def test_jobs_in_turn_each_resume_from_their_own_checkpoints(launcher, tmp_path, is_ours):
    saved = tmp_path / "saved"
    if is_ours:
        flags = [f"--checkpoints={saved}", "--max-restarts=1"]
        results = launcher.results(two_jobs_with_a_kill, {}, pservers=2, flags=flags)
    else:
        settings = {"checkpoints": saved, "pservers": 2, "checkpoint_every": 100}
        results = launcher.results_under(
            torchrun("--max-restarts=1"), two_jobs_with_a_kill, settings
        )
    assert len(results) == 2
    for restarts, ((first, values), (second, later_values)) in results:
        assert (restarts, first, second) == ("1", STEPS, 3)
        assert_close(values, one_process(0.1))
        assert_close(later_values, one_process(0.2))
    assert (saved / f"step-{STEPS}").is_dir()
    assert (saved / f"job-2/step-{STEPS}").is_dir()


def jobs_with_a_pause(seconds):
    sums = []
    for width in range(1, 21):
        model = nn.Linear(width, 1)
        optimizer = wrapped(optim.SGD(model.parameters(), 1), model)
        sums.append(blockmap.all_reduce(width))
        optimizer.close()
        time.sleep(seconds if width == 1 else 0)
    return sums


def test_pservers_wait_between_jobs_beyond_their_timeouts(launcher):
    flags = ["--failure-timeout=5s"]
    results = launcher.results(jobs_with_a_pause, 6, pservers=2, flags=flags)
    assert results == [list(range(2, 42, 2))] * 2


def test_a_pserver_that_no_launcher_watches_exits_with_the_script(launcher):
    with socket.socket() as port:
        port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        port.bind(("127.0.0.1", 0))
        job = {"PADDLE_PSERVERS_IP_PORT_LIST": f"127.0.0.1:{port.getsockname()[1]}"}
        job["PADDLE_TRAINERS_NUM"] = "1"
        command = [executable(), "pserver", "--failure-timeout=10m"]
        with subprocess.Popen(command, env=os.environ | job) as pserver:
            try:
                assert launcher.results_under([(job, [])], jobs_with_a_pause, 0) == [
                    [*range(1, 21)]
                ]
                assert pserver.wait(30) == 0
            finally:
                pserver.kill()


def trainer_zero_ends_first():
    """Each trainer counts as a machine of its own."""
    machines.this_machine = lambda: machines.Machine(str(blockmap.rank()), "localhost")
    model = seeded(Net)
    optimizer = wrapped(optim.Adagrad(model.parameters(), 0.1), model)
    if blockmap.rank() == 0:
        return optimizer.plan.block_map.pservers
    time.sleep(1)
    return train(model, optimizer, batches=batch)


def test_each_machine_has_a_pserver_which_outlasts_its_trainer(launcher):
    endpoints, values = launcher.results_under(
        srun(BLOCKMAP_INTERFACE="lo"), trainer_zero_ends_first
    )
    assert len(endpoints) == 2
    assert_close(values, one_process())
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            assert ",".join(endpoints).encode() not in path.read_bytes()


def process_group():
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group("gloo")
    total = torch.tensor(distributed.get_rank() + 1)
    distributed.all_reduce(total)
    place = distributed.get_rank(), distributed.is_torchelastic_launched(), total.item()
    distributed.destroy_process_group()
    return place


def test_a_process_group_forms_under_launch(launcher):
    assert launcher.results(process_group) == [(0, True, 3), (1, True, 3)]


def unseen_rows(*jobs):
    """Each job is trainer 0's seed for PyTorch, and the settings."""
    rows = []
    for seed, settings in jobs:
        blockmap.configure(**settings)
        torch.manual_seed(seed + 100 * blockmap.rank())
        table = blockmap.torch.Embedding(None, 2)
        optimizer = wrapped(optim.SGD(table.parameters(), 1), table)
        rows.append(table(torch.tensor([10**9])).tolist())
        optimizer.close()
    return rows


def test_a_tables_seed_is_the_given_one_or_the_checkpoints_or_trainer_zeros(launcher, tmp_path):
    saved = {"checkpoints": tmp_path / "saved"}
    one, two = unseen_rows((1, saved), (2, {}))
    assert one != two
    continued = {"continue_from": tmp_path / "saved"}
    assert unseen_rows((2, saved), (2, continued)) == [one] * 2
    given, again = unseen_rows((1, {"seed": 5}), (2, {"seed": 5}))
    assert one != given == again
    jobs = (1, {}), (2, {}), (2, {"seed": 5})
    assert launcher.results(unseen_rows, *jobs, pservers=2) == [[one, two, given]] * 2
    assert launcher.results_under(srun(), unseen_rows, *jobs) == [[one, two, given]] * 2
    resumed = [f"--checkpoints={tmp_path}/saved", "--resume"]
    assert launcher.results(unseen_rows, (2, {}), trainers=1, flags=resumed) == [[one]]
    job = launcher.run(unseen_rows, (2, {}), (2, {"seed": 7}), trainers=1, flags=["--seed=1"])
    assert "give `blockmap launch` --seed 7 too" in job.stderr
