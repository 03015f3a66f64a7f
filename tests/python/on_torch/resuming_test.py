"""A resumed job equals an unbroken one, or is refused."""

import contextlib
import os
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from jobs import assert_same_bits, die, kill_pserver
from resumable_loops import (
    BATCHES,
    EPOCHS,
    LOOPS,
    Samples,
    Training,
    drawn_batch,
    epochs_only,
    looking_at_a_batch_first,
    over,
    saving_after_validation,
    saving_before_its_bookkeeping,
    shuffling,
    step_counted_after,
)
from torch import nn, optim
from torch.utils.data import DataLoader
from torch_cases import batch, wrapped
from torchdata.stateful_dataloader import StatefulDataLoader

import blockmap
from blockmap._job.session import Session

LAST = EPOCHS * BATCHES


def run(loop, folder, after_step=lambda _: None, **settings):
    blockmap.configure(checkpoints=folder, **settings)
    job = Training(after_step)
    loop(job)
    return job.end()


def collect(loop, folder, **settings):
    """Returns the loop's values, and a folder for each of its checkpoints with only that one."""

    def keep(_=None):
        for path in folder.glob("job/step-*/manifest.json"):
            name = path.parent.name
            # An older one may be removed meanwhile, and has been copied.
            with contextlib.suppress(OSError):
                shutil.copytree(path.parent, folder / name / name, dirs_exist_ok=True)

    values = run(loop, folder / "job", keep, **settings)
    keep()
    return values, {path.name.removeprefix("step-"): path for path in folder.glob("step-*")}


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_resumes_with_the_same_bits_from_every_checkpoint(tmp_path, name):
    loop, places = LOOPS[name]
    want, folders = collect(loop, tmp_path, checkpoint_every=1)
    assert sorted(map(int, folders)) == [*places, LAST]
    for step in {1, 4, 5, 7, 10, LAST} & {*places, LAST}:
        assert_same_bits(run(loop, folders[str(step)]), want)


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
@pytest.mark.parametrize("limit", [None, 3])
def test_it_resumes_from_every_save_that_the_script_asks_for(tmp_path, kind, limit):
    loop = over(shuffling(kind), saves=True, limit=limit)
    want, folders = collect(loop, tmp_path)
    assert len(folders) >= 6
    for folder in folders.values():
        assert_same_bits(run(loop, folder), want)


def test_it_resumes_from_a_save_that_follows_a_validation(tmp_path):
    want, folders = collect(saving_after_validation, tmp_path)
    for step in ("5", "10"):
        assert_same_bits(run(saving_after_validation, folders[step]), want)


def test_a_resumed_loop_that_looks_at_a_batch_first_goes_on_saving_within_the_epoch(tmp_path):
    want, folders = collect(looking_at_a_batch_first, tmp_path / "first", checkpoint_every=1)
    shutil.copytree(folders["6"], tmp_path / "second/job")
    got, later = collect(looking_at_a_batch_first, tmp_path / "second", checkpoint_every=1)
    assert_same_bits(got, want)
    assert sorted(map(int, later)) == [*range(6, LAST + 1)]
    assert_same_bits(run(looking_at_a_batch_first, later["8"]), want)


def test_what_follows_a_save_is_added_to_it_unless_that_is_torn(tmp_path):
    want, folders = collect(saving_before_its_bookkeeping, tmp_path)
    shutil.copytree(folders["10"], torn := tmp_path / "torn")
    assert_same_bits(run(saving_before_its_bookkeeping, folders["10"]), want)
    with (torn / "step-10/amendment.safetensors").open("r+b") as file:
        file.seek(-8, os.SEEK_END)
        file.write(b"\xff" * 8)
    with pytest.raises(blockmap.BadInput, match="does not say where the loop was"):
        run(saving_before_its_bookkeeping, torn)


def test_a_rate_that_is_set_right_after_resume_counts(tmp_path):
    def loop(job):
        state = job.resume(step=0)
        job.optimizer.param_groups[0]["lr"] = 7.0
        job.step(
            *drawn_batch(),
            lambda: rates.append((state["step"], job.scheduler.optimizer.param_groups[0]["lr"])),
        )

    rates = []
    run(loop, collect(step_counted_after, tmp_path, checkpoint_every=3)[1]["3"], exact_resume=False)
    assert rates == [(3, 7.0)]


def test_first_weights_that_are_loaded_late_do_not_replace_a_continued_job(tmp_path):
    def loop(job):
        job.resume()
        loading_after_wrapping(job)

    run(loop, tmp_path / "first")
    with pytest.raises(blockmap.BadInput, match="replaced the restored weights"):
        run(loop, tmp_path / "second", continue_from=tmp_path / "first")


def test_a_list_or_a_dict_is_filled_and_a_second_call_keeps_the_state(tmp_path):
    def loop(job):
        job.resume(best=best, step=0)
        step_counted_after(job)
        best["score"] += 1
        assert job.resume(step=0)["step"] == LAST

    for want in (1, 2):
        best = {"score": 0}
        run(loop, tmp_path)
        assert best == {"score": want}


def test_checkpoints_do_not_change_what_a_loader_gives(tmp_path):
    loop = over(shuffling(StatefulDataLoader))
    assert_same_bits(run(loop, tmp_path, checkpoint_every=2), run(loop, False))


def test_a_loop_that_was_cut_short_goes_on_within_its_epoch(tmp_path):
    def until(last):
        def loop(job):
            loader = shuffling()()
            state = job.resume(step=0, loader=loader)
            while state["step"] < last:
                for each in loader:
                    job.step(*each)
                    state["step"] += 1
                    if state["step"] == last:
                        break

        return loop

    for last in (3, 5, 8):
        run(until(last), tmp_path)
    assert_same_bits(run(until(12), tmp_path), run(until(12), False))


def without_resume(job):
    for step in range(6):
        job.step(*batch(step))


def without_position(job):
    job.resume()
    without_resume(job)


def counting_steps_beside_epochs(job):
    state = job.resume(epoch=0, all_steps=0)
    all_steps = state["all_steps"]
    for _ in range(state["epoch"], 1):
        for step in range(6):
            job.step(*batch(step))
            state["all_steps"] = all_steps = all_steps + 1
        state["epoch"] += 1


def unknown_generator(job):
    generator, state = np.random.default_rng(0), job.resume(step=0)
    while state["step"] < 6:
        job.step(torch.tensor(generator.integers(9, size=(4, 5))), torch.ones(4))
        state["step"] += 1


def loading_after_wrapping(job):
    nn.init.ones_(job.model.layers[2].weight)
    step_counted_after(job)


@pytest.mark.parametrize(
    ("loop", "reason"),
    [
        (without_resume, r"does not call resume\(\)"),
        (without_position, "does not say where the loop was after step 3"),
        (counting_steps_beside_epochs, "not the one that followed step 3"),
        (unknown_generator, "not the one that followed step 3"),
        (loading_after_wrapping, "replaced the restored weights"),
    ],
)
def test_what_would_differ_is_refused_before_a_step(tmp_path, loop, reason):
    folder = collect(loop, tmp_path, checkpoint_every=3)[1]["3"]
    with pytest.raises(blockmap.BadInput, match=reason):
        run(loop, folder, lambda _: pytest.fail("it has taken a step"))
    assert [path.name for path in folder.glob("step*")] == ["step-3"]
    steps = []
    run(loop, folder, lambda optimizer: steps.append(optimizer.steps), exact_resume=False)
    assert steps[0] == 4


def test_a_save_that_cannot_be_resumed_says_so_at_once(tmp_path):
    def loop(job):
        for _ in range(job.resume(epoch=0)["epoch"], 1):
            job.step(*drawn_batch())
            job.optimizer.save_checkpoint()
            job.step(*drawn_batch())

    with pytest.warns(match="will refuse to resume"):
        run(loop, tmp_path)
    with pytest.raises(blockmap.BadInput, match="does not say where the loop was"):
        run(loop, tmp_path)


def test_a_close_in_the_middle_of_a_step_is_not_resumed(tmp_path):
    blockmap.configure(checkpoints=tmp_path)
    job = Training(lambda optimizer: 1 / (optimizer.steps - 2))
    try:
        step_counted_after(job)
    except ZeroDivisionError:
        job.optimizer.close()
    with pytest.raises(blockmap.BadInput, match="after step 2"):
        run(step_counted_after, tmp_path)


def test_another_experiment_does_not_take_up_the_folder(tmp_path):
    collect(step_counted_after, tmp_path, checkpoint_every=3)
    blockmap.configure(checkpoints=tmp_path / "step-3")
    with pytest.raises(blockmap.BadInput, match="began with other settings"):
        step_counted_after(Training(rate=0.01))


def test_a_loader_of_another_length_is_refused(tmp_path):
    folder = collect(over(shuffling()), tmp_path, checkpoint_every=3)[1]["3"]
    with pytest.raises(blockmap.BadInput, match="has 10 batches, and had 5"):
        run(over(lambda: DataLoader(Samples(), 2)), folder)


def test_evaluating_leaves_the_folder_as_it_is(tmp_path):
    want, folders = collect(epochs_only, tmp_path, checkpoint_every=5)
    run(Training.evaluate, folders["5"])
    run(lambda job: (job.resume(epoch=0), job.evaluate()), folders["5"])
    assert [path.name for path in folders["5"].glob("step*")] == ["step-5"]
    assert_same_bits(run(epochs_only, folders["5"]), want)


def test_continuing_gives_weights_and_state_but_a_new_position_and_schedule(tmp_path):
    first = run(epochs_only, tmp_path / "first")
    blockmap.configure(checkpoints=tmp_path / "second", continue_from=tmp_path / "first")
    job = Training()
    assert job.resume(epoch=0).keys() == {"epoch"}
    assert (job.scheduler.last_epoch, job.optimizer.param_groups[0]["lr"]) == (0, 0.1)
    assert_same_bits({k: v.numpy() for k, v in job.model.state_dict().items()}, first)
    epochs_only(job)
    assert job.optimizer.steps == LAST
    assert job.model.layers[0].num_batches_tracked == 2 * LAST


def test_one_checkpoint_is_loaded_with_its_seed_and_never_added_to(tmp_path):
    unseen = torch.tensor([[10**9]])
    blockmap.configure(checkpoints=tmp_path, seed=7)
    job = Training()
    epochs_only(job)
    rows, want = job.model.table(unseen), job.end()
    files = set(tmp_path.rglob("*"))
    blockmap.configure(checkpoints=tmp_path / f"step-{LAST}")
    job = Training()
    assert job.resume(epoch=0)["epoch"] == EPOCHS
    assert torch.equal(job.model.table(unseen), rows)
    with pytest.raises(blockmap.BadInput, match="is one checkpoint"):
        job.step(*drawn_batch())
    job = Training()
    assert_same_bits(job.end(), want)
    assert set(tmp_path.rglob("*")) == files
    blockmap.configure()
    assert not torch.equal(Training().model.table(unseen), rows)


def test_a_script_alone_keeps_the_table_that_it_has_trained():
    run(Training.evaluate, None)
    run(epochs_only, False)
    assert list(Path().iterdir()) == []
    want = run(epochs_only, None)
    run(without_resume, None)
    (saved,) = Path().glob(f"blockmap-checkpoints/*/step-{LAST}")
    assert_same_bits(run(lambda _: None, saved), want)
    assert len(list(Path().glob("blockmap-checkpoints/*/step-*"))) == 2


def test_a_save_that_fails_is_raised_and_the_job_goes_on(tmp_path):
    blockmap.configure(checkpoints=tmp_path)
    job = Training()
    job.step(*drawn_batch())
    (tmp_path / "step-1").touch()
    with pytest.raises(blockmap.JobFailed, match="the checkpoint of step 1 was not saved"):
        job.optimizer.save_checkpoint()
    job.step(*drawn_batch())
    job.optimizer.save_checkpoint()
    assert (tmp_path / "step-2/manifest.json").exists()


def test_a_full_table_is_saved_without_waiting_for_the_epochs_end(tmp_path):
    blockmap.configure(checkpoints=tmp_path)
    table = blockmap.torch.Embedding(None, 2, max_memory="3MiB")
    optimizer = wrapped(optim.SGD(table.parameters()), table)
    state = optimizer.resume(epoch=0)
    with pytest.raises(blockmap.JobFailed, match=r"is full.*Step \d is saved"):
        for first in range(state["epoch"], 10**6, 200_000):
            optimizer.zero_grad()
            table(torch.arange(first, first + 200_000)).sum().backward()
            optimizer.step()
    assert len(list(tmp_path.glob("step-*/manifest.json"))) == 1


def configured(settings):
    blockmap.configure(**settings)
    Training()


@pytest.mark.parametrize(
    ("settings", "flag"),
    [
        ({"checkpoints": "a"}, "checkpoints"),
        ({"continue_from": "a"}, "continue-from"),
    ],
)
def test_launch_does_not_pass_over_what_a_script_asks_for(launcher, settings, flag):
    job = launcher.run(configured, settings, trainers=1, saves_by_default=True)
    assert f"give `blockmap launch` --{flag} too" in job.stderr


def test_a_launched_script_that_takes_no_step_saves_no_copy_of_its_table(launcher, tmp_path):
    launcher.results(configured, {}, trainers=1, saves_by_default=True)
    assert [*Path().rglob("step-*"), *tmp_path.rglob("step-*")] == []


def adder():
    """Each step subtracts the trainers' mean input from its one weight."""
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    optimizer = wrapped(optim.SGD(model.parameters(), 1), model)

    def step(value):
        optimizer.zero_grad()
        model(torch.full((1,), float(value))).backward()
        optimizer.step()

    return model, optimizer, step


def draws(last):
    torch.manual_seed(blockmap.rank())
    np.random.seed(0)
    _, optimizer, step = adder()
    state, drawn = optimizer.resume(step=0), []
    while state["step"] < last:
        drawn.append((torch.rand(()).item(), np.random.rand()))
        step(1)
        state["step"] += 1
    return drawn


def test_more_trainers_keep_apart_what_was_seeded_apart(launcher, tmp_path):
    flags = [f"--checkpoints={tmp_path}/saved", "--resume"]
    ((earlier,),) = launcher.results(draws, 1, trainers=1, flags=flags)
    (first,), (second,) = launcher.results(draws, 2, flags=flags)
    assert len({earlier[0], first[0], second[0]}) == 3
    assert earlier[1] != first[1] == second[1]


def kill_once_after(folder, name, kill):
    if not (folder / "killed").exists():
        (folder / "killed").touch()
        while not list(folder.glob(f"saved/{name}/manifest.json")):
            time.sleep(0.01)
        kill()


def uneven_epochs(folder):
    model, optimizer, step = adder()
    state = optimizer.resume(epoch=0, batch=0)
    first = optimizer.steps
    while state["epoch"] < 2:
        for index in range(state["batch"], 6 if blockmap.rank() else 3):
            step(2**index)
            state["batch"] += 1
            if (blockmap.rank(), optimizer.steps) == (1, 7):
                kill_once_after(folder, "step-6", lambda: kill_pserver(0))
        state.update(epoch=state["epoch"] + 1, batch=0)
        blockmap.barrier()
    return first, model.weight.item()


def test_a_checkpoint_waits_for_a_trainer_with_more_data(launcher, tmp_path):
    flags = [f"--checkpoints={tmp_path}/saved", "--checkpoint-every=4", "--max-restarts=1"]
    assert launcher.results(uneven_epochs, tmp_path, flags=flags) == [(6, -126)] * 2


def async_steps(folder):
    blockmap.configure(mode="async")
    model, optimizer, step = adder()
    state = optimizer.resume(step=0)
    while state["step"] < 10:
        # A batch that is gone through again meets later weights, and so has another gradient.
        step(2 ** state["step"] * (1 + Session.current.saving.steps_to_replay))
        state["step"] += 1
        if state["step"] == 7:
            kill_once_after(folder, "step-[45]", die)
    assert Session.current.client.steps() == 10
    return model.weight.item()


def async_steps_of_two_processes(folder):
    if (first := os.fork()) == 0:
        async_steps(folder)
    assert os.waitpid(first, 0)[1] == signal.SIGKILL
    time.sleep(0.2)  # For the pserver to see its connection close.
    return async_steps(folder)


def test_an_async_trainer_that_replaces_a_lost_one_applies_each_batch_once(launcher, tmp_path):
    flags = [f"--checkpoints={tmp_path}/saved", "--checkpoint-every=4"]
    results = launcher.results(async_steps_of_two_processes, tmp_path, trainers=1, flags=flags)
    assert results == [-1023]
