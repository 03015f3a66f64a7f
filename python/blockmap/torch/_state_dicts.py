"""The `state_dict` of wrapped optimizers, made and loaded by their own methods."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch.optim import Optimizer

from .._errors import BadInput
from ._optimizer_state import plain_state
from ._replica import TorchReplica
from ._served_state import checked_whole, is_same_entry
from ._table import TorchTable

_TABLES = "blockmap_tables"
"""The state of tables' own optimizers, by name. A plain optimizer passes it over."""


def _shifted(state_dict: Mapping[str, Any], by: int) -> dict[str, Any]:
    """Parameters are numbered throughout all optimizers."""
    return {
        "state": {k + by if isinstance(k, int) else k: v for k, v in state_dict["state"].items()},
        "param_groups": [
            group | {"params": [key + by for key in group["params"]]}
            for group in state_dict["param_groups"]
        ],
    }


def _read_one(replica: TorchReplica, optimizer: Optimizer) -> dict[str, Any]:
    replica.routings[id(optimizer)].state()
    with plain_state(optimizer):
        state_dict: dict[str, Any] = type(optimizer).state_dict(optimizer)
        return state_dict


def read(replica: TorchReplica, optimizers: Sequence[Optimizer]) -> dict[str, Any]:
    if not replica.has_handed_back:
        replica.check_is_open("state_dict()")
    whole = _read_one(replica, optimizers[0])
    for each in optimizers[1:]:
        count = sum(len(group["params"]) for group in whole["param_groups"])
        part = _shifted(_read_one(replica, each), count)
        whole["state"] |= part["state"]
        whole["param_groups"] += part["param_groups"]
    of_tables = {} if replica.has_handed_back else replica.own_optimizers_of_tables()
    tables = {name: checked_whole(each.read()) for name, each in of_tables.items()}
    return whole | {_TABLES: tables} if any(tables.values()) else whole


def _load_one(replica: TorchReplica, optimizer: Optimizer, state_dict: Mapping[str, Any]) -> None:
    routing, state = replica.routings[id(optimizer)], dict(state_dict.get("state", {}))
    # PyTorch would give a table's keys the type of its weight.
    of_tables = {}
    for group, saved in zip(optimizer.param_groups, state_dict["param_groups"], strict=True):
        for tensor, key in zip(group["params"], saved["params"], strict=True):
            if tensor in routing.on_pservers and isinstance(replica.served_as(tensor), TorchTable):
                of_tables[tensor] = state.pop(key, {})
    given = {key: value for key, value in state_dict.items() if key != _TABLES}
    type(optimizer).load_state_dict(optimizer, given | {"state": state})
    if (loaded := routing.state()) is not None:
        for tensor, entry in of_tables.items():
            loaded[tensor] = entry


def load(
    replica: TorchReplica, optimizers: Sequence[Optimizer], state_dict: Mapping[str, Any]
) -> None:
    replica.check_is_open("loading")
    groups = list(state_dict["param_groups"])
    sizes = [len(group["params"]) for each in optimizers for group in each.param_groups]
    if sizes != [len(group["params"]) for group in groups]:
        raise BadInput("the state has other parameter groups than the optimizer")
    for each in optimizers:
        own, groups = groups[: len(each.param_groups)], groups[len(each.param_groups) :]
        keys = {key for group in own for key in group["params"]}
        entries = {k: v for k, v in state_dict.get("state", {}).items() if k in keys}
        part = state_dict if len(optimizers) == 1 else {"state": entries, "param_groups": own}
        _load_one(replica, each, part)
    _send(replica, optimizers, state_dict.get(_TABLES, {}))


def _send(
    replica: TorchReplica, optimizers: Sequence[Optimizer], of_tables: Mapping[str, Any]
) -> None:
    """Not if it is what the pservers have, since accelerate loads what it has just read."""
    tables = [
        (served, of_tables[name])
        for name, served in replica.own_optimizers_of_tables().items()
        if name in of_tables
    ]
    found = (replica.routings[id(each)].state() for each in optimizers)
    states = [each for each in found if each is not None]
    try:
        writes = {k: v for state in states for k, v in state.edits().items()}
        for served, entry in tables:
            writes |= served.writes(entry)
        is_new = any(state.differs_from_pservers() for state in states) or any(
            not is_same_entry(entry, served.read(), served) for served, entry in tables
        )
    finally:
        for state in states:
            state.forget(keeps_held=False)
    if writes and replica.is_so_on_any_trainer("load_state_dict()", is_new):
        replica.assign(writes)
