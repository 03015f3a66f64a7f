"""Wrapping an optimizer while a job is under way, as Lightning does for each `fit`.

That job ends, and what its pservers hold comes back to the trainers first. The script then has a
trained model and its optimizers, as it would in PyTorch, and the next job starts from those.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch.optim import Optimizer

from .._errors import BadInput, Error
from .._job import exported_state
from .._job.description import Value
from .._job.memory import check_fits_in_memory
from .._job.served import Rows
from .._job.session import Session
from ._replica import TorchReplica
from ._served import parameters_of
from ._table import TorchTable


def _tables_of(job: TorchReplica) -> list[TorchTable]:
    return [each for each in job.served if isinstance(each, TorchTable)]


def _check_tables_fit(job: TorchReplica) -> None:
    size = 0
    for table in _tables_of(job):
        value = table.value
        rows = len(job.read_keys(value)) if table.is_hashed else value.shape[0]
        matrices = 1 + sum(len(each.shape) == 2 for each in job.state_of(table).values())
        size += matrices * rows * value.shape[1] * np.dtype(value.dtype).itemsize
    check_fits_in_memory(
        Value("", (size,), "uint8"),
        "what the pservers hold of the tables, which wrapping again would bring to each trainer,",
        "keep the optimizer that is wrapped already, and use that one again",
    )


def _state_of_own_optimizer(job: TorchReplica, table: TorchTable) -> exported_state.State:
    held = job.state_of(table) if table.has_own_optimizer else {}
    keys = job.read_keys(table.value) if held and table.is_hashed else None
    return {
        f"@{name}": job.read(value)
        if keys is None or len(value.shape) != 2
        else Rows(keys, job.read_keyed_state(value, len(keys))[:, : table.state_width])
        for name, value in held.items()
    }


def _is_a_second_optimizer(job: TorchReplica, optimizers: Sequence[Optimizer]) -> bool:
    """The script means to step it beside the first, as in a GAN, and not in its place."""
    given = {job.served_as(tensor) for each in optimizers for tensor in parameters_of(each)}
    return job.client.steps() == 0 and all(
        given.isdisjoint(each.members) for each in job.routings.values()
    )


def end_earlier_job(optimizers: Sequence[Optimizer], model: torch.nn.Module) -> bool:
    """Returns whether it had trained this model. A job that stays open is left to `Session`."""
    job = Session.current
    if not isinstance(job, TorchReplica):
        return False
    is_launched = bool(job.place.pservers) or job.place.trainers > 1
    if is_launched and _is_a_second_optimizer(job, optimizers):
        return False
    shared = [each for tensor in model.parameters() if (each := job.served_as(tensor))]
    try:
        job.all_reduce("wrapping another optimizer", "sum", np.empty(0))
        job.settle_edits()
        _check_tables_fit(job)
        tables = [
            (table, table.read_keyed() if table.is_hashed else table.read())
            for table in _tables_of(job)
        ]
        states = [_state_of_own_optimizer(job, table) for table, _ in tables]
        for routing in job.routings.values():
            if (state := routing.state()) is not None:
                routing.optimizer.state = state.retire()
    except Error:
        # A notebook must be able to start afresh, whatever has become of its last job.
        if (is_launched and shared) or any(isinstance(each, TorchTable) for each in shared):
            raise
        return False
    job.has_handed_back = True
    has_trained = bool(shared) and job.client.steps() > 0
    try:
        job.close()
    finally:
        for (table, values), own_state in zip(tables, states, strict=True):
            table.assign(values)
            exported_state.keep_for(table.weight, own_state)
    return has_trained


def check_goes_on_from_model(job: TorchReplica) -> None:
    """For a job whose model the one before has trained."""
    is_continued = job.client.flags()[2]
    if is_continued and job.client.steps() == 0:
        reason = (
            "each job starts from the checkpoint of --continue-from, so this one would undo what "
            "the model has just learned; keep the optimizer that is wrapped already, or load the "
            "first weights in the script"
        )
        job.abort(reason)
        raise BadInput(reason)
