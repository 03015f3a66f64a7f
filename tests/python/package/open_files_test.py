"""Under any limit on open files a command works, or fails at once and names that limit."""

import resource

import pytest
from by_hand import Job
from samples import train_digits


def has_worked(process):
    """False if it has named the limit."""
    assert process.wait() == 0 or (process.wait() == 1 and "ulimit -n" in process.log), process.log
    return process.wait() == 0


def test_train(tmp_path):
    with Job(tmp_path) as job:
        limits = [5, 12, 16, 20, 64]
        jobs = (job.start(*train_digits(f"run{n}"), ulimit=f"-n {n}") for n in limits)
        assert [has_worked(each) for each in jobs] == [False, False, False, False, True]


@pytest.mark.parametrize("transport", ["--transport=auto", "--transport=tcp"])
@pytest.mark.parametrize("has_plan", [True, False])
def test_a_pserver_that_starts_has_room_for_its_trainers_and_its_save(
    tmp_path, transport, has_plan
):
    with Job(tmp_path, trainers=6) as job:
        words = ["pserver", *["plan"] * has_plan, "--index=0", *job.layout, "--checkpoints=saved"]
        for limit in range(5, 100, 3):
            pserver = job.start(*words, transport, ulimit=f"-n {limit}")
            trainers = []
            if pserver.logs("listening" if has_plan else "waiting on"):
                trainers = [job.trainer(rank=rank) for rank in range(6)]
            if has_worked(pserver):
                assert [trainer.wait() for trainer in trainers] == [0] * 6
                return
            for trainer in trainers:
                trainer.popen.kill()
        pytest.fail("no limit was enough")


@pytest.mark.parametrize("transport", ["--transport=auto", "--transport=tcp"])
def test_a_trainer_that_trains_has_room_for_its_weights(tmp_path, transport):
    for limit in range(13, 60, 2):
        with Job(tmp_path, pservers=6) as job:
            for index in range(6):
                job.pserver(index=index)
            trainer = job.trainer(transport, "--weights=weights", ulimit=f"-n {limit}")
            if has_worked(trainer):
                return
            assert "step: " not in trainer.log
    pytest.fail("no limit was enough")


def test_status(tmp_path):
    with Job(tmp_path, pservers=12) as job:
        assert not has_worked(job.start("status", "plan", ulimit="-n 19"))


def test_a_low_soft_limit_is_raised(tmp_path):
    with Job(tmp_path) as job:
        assert job.start(*train_digits("run"), ulimit="-S -n 8").wait() == 0


def test_a_pserver_that_runs_out_later_says_so_and_names_it_in_its_error(tmp_path):
    with Job(tmp_path) as job:
        pserver = job.pserver("--connect-timeout=3s")
        assert pserver.logs("listening")
        resource.prlimit(pserver.popen.pid, resource.RLIMIT_NOFILE, (5, 5))
        assert pserver.logs("warning: no caller can be let in: the limit of 5 open files")
        assert pserver.wait() == 1
        assert "ulimit -n" in pserver.log.splitlines()[-1]
