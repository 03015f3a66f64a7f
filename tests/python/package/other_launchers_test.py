"""How a script finds its rank under other launchers, and how its trainers meet."""

import contextlib
import os
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import blockmap
from blockmap._job import machines, other_launchers, rendezvous
from blockmap._job.other_launchers import Task, find_task

TORCHRUN = {"RANK": 2, "WORLD_SIZE": 4, "MASTER_ADDR": "a", "MASTER_PORT": 1}
PADDLE = {"PADDLE_TRAINER_ID": 2, "PADDLE_TRAINERS_NUM": 4, "PADDLE_TRAINER_ENDPOINTS": "a:1"}
SRUN = {"SLURM_PROCID": 2, "SLURM_STEP_NUM_TASKS": 4, "SLURM_STEP_ID": 0}
OPEN_MPI = {"OMPI_COMM_WORLD_RANK": 2, "OMPI_COMM_WORLD_SIZE": 4}
MPICH = {"PMI_RANK": 2, "PMI_SIZE": 4}
ONE_TASK = SRUN | {"SLURM_PROCID": 0, "SLURM_STEP_NUM_TASKS": 1}


@pytest.fixture
def setenv(monkeypatch):
    def set_all(variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    return set_all


@pytest.fixture
def place(tmp_path, setenv):
    setenv({rendezvous.FOLDER_VARIABLE: tmp_path})
    return tmp_path


@pytest.mark.parametrize(
    ("variables", "want"),
    [
        *((each, (2, 4)) for each in (TORCHRUN, PADDLE, SRUN, OPEN_MPI, MPICH)),
        (ONE_TASK | TORCHRUN, (2, 4)),
        (SRUN | {"WORLD_SIZE": 4}, (2, 4)),
        (SRUN | {"RANK": 0, "WORLD_SIZE": 1}, (0, 1)),
        (ONE_TASK, (0, 1)),
        ({"SLURM_PROCID": 0, "SLURM_NTASKS": 4}, (0, 1)),
    ],
)
def test_the_rank_is_that_of_the_innermost_launcher(setenv, variables, want):
    setenv(variables)
    assert (blockmap.rank(), blockmap.trainers()) == want


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"WORLD_SIZE": 4}, "blockmap launch"),
        ({"WORLD_SIZE": 4, "RANK": 1}, "blockmap launch"),
        (ONE_TASK | {"PADDLE_TRAINERS_NUM": 4}, "blockmap launch"),
        (TORCHRUN | {"RANK": 4}, "RANK='4' is not a whole number from 0 to 3"),
    ],
)
def test_one_of_several_processes_never_counts_as_alone(setenv, variables, words):
    setenv(variables)
    with pytest.raises(blockmap.BadInput, match=words):
        blockmap.rank()


def test_nodes_that_count_restarts_differently_are_of_one_job(setenv):
    setenv(TORCHRUN)
    job = find_task().job
    setenv({"TORCHELASTIC_RESTART_COUNT": 1})
    assert find_task().job == job
    setenv({"MASTER_PORT": 2})
    assert find_task().job != job


def attend(rank, tasks=3, job="job", seconds=30, between=lambda: None):
    with rendezvous.meet(Task(rank, tasks, job, True), seconds) as gather:
        first = gather([job, rank])
        between()
        return first, gather(-rank)


def test_two_jobs_meet_apart_in_private_files_and_leave_none(place):
    modes = set()

    def look():
        # The files of the other job may be going.
        for folder, _, names in os.walk(place):
            for path in {folder, *(f"{folder}/{name}" for name in names)} - {str(place)}:
                with contextlib.suppress(FileNotFoundError):
                    modes.add(stat.S_IMODE(Path(path).stat().st_mode))

    with ThreadPoolExecutor(6) as pool:
        calls = {
            (j, r): pool.submit(attend, r, job=j, between=look) for j in "ab" for r in range(3)
        }
    for (job, _), call in calls.items():
        assert call.result() == ([[job, 0], [job, 1], [job, 2]], [0, -1, -2])
    assert modes == {0o600, 0o700}
    assert list(place.iterdir()) == []


def leave_a_folder(place, mode):
    """As trainer 0 of the same job would, if its machine went down."""
    folder = place / f"{rendezvous._Guest(Task(1, 2, 'job', True), 1)._prefix}old"
    folder.mkdir()
    folder.chmod(mode)
    (folder / "guests").write_text('["greeting-1-00"]')
    (folder / "all1").write_text('["old", "old"]')
    return folder


@pytest.mark.parametrize(("mode", "is_greeted"), [(0o700, True), (0o755, False)])
def test_an_old_folder_misleads_nobody_and_an_open_one_is_not_used(place, mode, is_greeted):
    old = leave_a_folder(place, mode)
    with pytest.raises(blockmap.JobFailed, match=r"for trainer 0 .* `blockmap launch`"):
        attend(1, 2, seconds=0.05)
    assert any(old.glob("greeting*")) == is_greeted
    with ThreadPoolExecutor() as pool:
        assert [first for first, _ in pool.map(attend, [1, 0], [2, 2])] == [
            [["job", 0], ["job", 1]]
        ] * 2


def test_trainer_zero_names_who_is_absent_and_the_remedy(place):
    with pytest.raises(blockmap.JobFailed, match=r"trainer 1 and 1 more .* `blockmap launch`"):
        attend(0, seconds=0.05)
    assert list(place.iterdir()) == []


@pytest.mark.parametrize("rank", [0, 1])
def test_a_folder_that_is_missing_is_refused(place, setenv, rank):
    setenv({rendezvous.FOLDER_VARIABLE: place / "absent"})
    with pytest.raises(blockmap.BadInput, match=rendezvous.FOLDER_VARIABLE):
        attend(rank)


@pytest.mark.parametrize("failing", [0, 1])
@pytest.mark.usefixtures("place")
def test_a_trainer_that_fails_is_not_waited_for(failing):
    def fail():
        raise ValueError("no good")

    with ThreadPoolExecutor() as pool:
        pool.submit(attend, failing, 2, between=fail)
        with pytest.raises(blockmap.JobFailed, match=f"trainer {failing} has failed"):
            attend(1 - failing, 2)


def test_the_first_trainer_of_each_machine_starts_pservers():
    assert machines.first_ranks([machines.Machine(each, "") for each in "aabac"]) == [0, 2, 4]


def test_pservers_stay_on_loopback_unless_there_is_another_machine(setenv):
    setenv({"BLOCKMAP_INTERFACE": "absent"})
    own = machines.this_machine()
    assert machines.address_among([own, own]) == ("127.0.0.1", "127.0.0.1")
    with pytest.raises(blockmap.BadInput, match="no interface 'absent'"):
        machines.address_among([own, machines.Machine("other", "localhost")])


def test_jobs_on_the_loopback_addresses_of_two_machines_do_not_meet(setenv, monkeypatch):
    setenv(TORCHRUN | {"MASTER_ADDR": "localhost"})
    here = find_task()
    monkeypatch.setattr(blockmap._native, "machine_identity", lambda: "another")
    assert here.is_on_one_machine
    assert find_task().job != here.job


def test_processes_that_a_task_has_spawned_do_not_take_its_rank(setenv, monkeypatch):
    setenv(SRUN)
    monkeypatch.setattr(other_launchers, "_process_group", lambda: (5, 8))
    with pytest.raises(blockmap.BadInput, match="the process group's size is 8"):
        find_task()
