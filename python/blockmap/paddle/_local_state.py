"""The state of an optimizer on the trainers, in a form that a checkpoint can hold.

Its `state_dict()` will not do. That goes by names that depend on what else the process has made,
and it leaves out whatever is no accumulator, such as LookAhead's count of steps.
"""

from __future__ import annotations

import enum
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import paddle
from paddle.base.framework import EagerParamBase
from paddle.optimizer import Optimizer

from .._errors import BadInput
from ._rules import groups_of, has_own_method, nested_in, parameters_of, with_nested

# What Paddle's own classes set up, or make again in each step.
NOT_STATE = frozenset(
    """_parameter_list _param_groups _params _default_dict _learning_rate _learning_rate_map helper
    _accumulators _accumulators_holder _master_weights _already_create_accumulator _auxiliary_vars
    _already_create_accumulater _opti_name_list _param_device_map _param_dict _master_weight_dict
    _moment1_dict _moment2_dict _moment2_max_dict _beta1_pow_acc_dict _beta2_pow_acc_dict
    _velocity_dict _regularization_method_dict _regularization_coeff_dict _use_multi_tensor
    params _need_refuse _params_name _numel_cache _master_grads _used_master_weights _dtype
    """.split()  # noqa: SIM905
)
# Rprop turns these options into tensors in its first step, and notes that in `_sign`.
_OPTIONS_OF_RPROP = frozenset({"_learning_rate_range", "_etas", "_sign"})
_PARAMETER, _DEQUE = "blockmap.parameter", "blockmap.deque"
_Plain = bool | int | float | str | np.generic | None


class _UnsavableError(Exception):
    pass


def _holds_arrays(value: Any, depth: int = 4) -> bool:
    """Other than a model's, which a checkpoint has anyway."""
    if isinstance(value, paddle.Tensor | np.ndarray):
        return not isinstance(value, EagerParamBase)
    if depth == 0 or callable(value) or isinstance(value, Optimizer | enum.Enum):
        return False
    if not isinstance(value, Mapping | list | tuple | deque):
        value = getattr(value, "__dict__", {})
    items = value.values() if isinstance(value, Mapping) else value
    return any(_holds_arrays(each, depth - 1) for each in items)


def set_accumulator(optimizer: Any, kind: str, owner: Any, values: Any) -> None:
    """`owner` is a parameter or its master weight. Paddle then makes none of its own."""
    held = optimizer._accumulators[kind]
    if owner.name in held:
        held[owner.name].set_value(values)
    else:
        held[owner.name] = paddle.to_tensor(values)
        held[owner.name].name = f"{owner.name}_{kind}_0"


def _is_fixed(value: Any) -> bool:
    return isinstance(value, _Plain) or (type(value) is tuple and all(map(_is_fixed, value)))


class _Attributes:
    """An object's, or the entries of a dict of options."""

    def __init__(self, entries: dict[str, Any], codec: _Codec, not_state: frozenset[str]) -> None:
        self._entries, self._codec, self._not_state = entries, codec, not_state
        # Only those that change are state. The rest are options, which a later run may alter.
        self._first = {k: v for k, v in entries.items() if k not in not_state and _is_fixed(v)}

    def to_save(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """And those that may have state in a form of their own."""
        saved, unsavable = {}, {}
        for name, value in self._entries.items():
            is_as_first = _is_fixed(value) and self._first.get(name, ...) == value
            if name in self._not_state or is_as_first:
                continue
            try:
                saved[name] = self._codec.encode(value)
            except _UnsavableError:
                if not (isinstance(value, Optimizer) or callable(value)):
                    unsavable[name] = value
        return saved, unsavable

    def restore(self, saved: Mapping[str, Any]) -> None:
        entries = self._entries
        first = {k: v for k, v in self._first.items() if _is_fixed(entries.get(k))}
        for name, value in (first | self._codec.decode(saved)).items():
            # It may be a defaultdict, or one that other objects refer to.
            if isinstance(value, dict) and isinstance(entries.get(name), dict):
                entries[name].clear()
                entries[name].update(value)
            else:
                entries[name] = value


def _dicts_of(optimizer: Any, parameters: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """All that may hold its state. A script's own clip or regularizer may have some too."""
    own = set(map(id, parameters_of(optimizer)))
    dicts = {"optimizer": vars(optimizer)}
    helpers = {"grad_clip": optimizer._grad_clip, "regularizer": optimizer.regularization}
    for number, group in enumerate(groups_of(optimizer)):
        dicts[f"group {number}"] = group
        helpers[f"grad_clip of group {number}"] = group.get("grad_clip")
    for name, tensor in parameters.items():
        if id(tensor) in own:
            dicts[f"options of {name}"] = tensor.optimize_attr
            helpers[f"regularizer of {name}"] = tensor.regularizer
    return dicts | {k: vars(each) for k, each in helpers.items() if hasattr(each, "__dict__")}


def parameter_in(value: Any) -> str | None:
    """The name of the parameter that a saved value stands for, if it stands for one."""
    is_marked = type(value) is tuple and len(value) == 3 and isinstance(value[0], str)
    return value[2] if is_marked and value[0] == _PARAMETER else None


class _Codec:
    """Scripts keep state by a parameter, its id or its name. Another process has others."""

    def __init__(self, parameters: Mapping[str, Any]) -> None:
        self._parameters = parameters
        self._names_by_id = {id(tensor): name for name, tensor in parameters.items()}
        self._names = {tensor.name: name for name, tensor in parameters.items()}

    def encode(self, value: Any) -> Any:
        if id(value) in self._names_by_id:
            return _PARAMETER, "tensor", self._names_by_id[id(value)]
        if isinstance(value, int) and value in self._names_by_id:
            return _PARAMETER, "id", self._names_by_id[value]
        if isinstance(value, str) and value in self._names:
            return _PARAMETER, "name", self._names[value]
        if isinstance(value, _Plain | paddle.Tensor | np.ndarray):
            return value
        if isinstance(value, Mapping):
            return {self.encode(key): self.encode(each) for key, each in value.items()}
        if isinstance(value, deque):
            return _DEQUE, value.maxlen, list(map(self.encode, value))
        if type(value) in (list, tuple, set):
            return type(value)(map(self.encode, value))
        raise _UnsavableError

    def decode(self, value: Any) -> Any:
        mark = value[0] if isinstance(value, tuple) and value and isinstance(value[0], str) else ""
        if mark == _PARAMETER:
            tensor = self._parameters[value[2]]
            return {"tensor": tensor, "id": id(tensor), "name": tensor.name}[value[1]]
        if mark == _DEQUE:
            return deque(map(self.decode, value[2]), value[1])
        if isinstance(value, dict):
            return {self.decode(key): self.decode(each) for key, each in value.items()}
        if isinstance(value, list | tuple | set):
            return type(value)(map(self.decode, value))
        return paddle.to_tensor(value) if isinstance(value, paddle.Tensor) else value


def own_parameters(optimizer: Any, parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Those of its nested optimizers that are not the model's, such as master weights."""
    known = set(map(id, [*parameters_of(optimizer), *parameters.values()]))
    nested = {id(x): x for each in with_nested(optimizer)[1:] for x in parameters_of(each)}
    own = (each for key, each in nested.items() if key not in known)
    return {f"blockmap.own.{number}": each for number, each in enumerate(own)}


class LocalState:
    def __init__(self, optimizer: Any, parameters: Mapping[str, Any]) -> None:
        """`parameters` go by their names in the model."""
        self._own = own_parameters(optimizer, parameters)
        parameters = {**parameters, **self._own}
        self._optimizer, self._parameters = optimizer, parameters
        self._names = {tensor.name: name for name, tensor in parameters.items()}
        codec = _Codec(parameters)
        is_rprop = any(each.__name__ == "Rprop" for each in type(optimizer).__mro__)
        not_state = NOT_STATE | _OPTIONS_OF_RPROP if is_rprop else NOT_STATE
        self._attributes = {
            owner: _Attributes(entries, codec, not_state)
            for owner, entries in _dicts_of(optimizer, parameters).items()
        }
        self._nested = {
            name: LocalState(each, parameters) for name, each in nested_in(optimizer).items()
        }

    def to_save(self) -> dict[str, Any]:
        """The optimizer's methods must be its own meanwhile."""
        optimizer, names = self._optimizer, self._names
        masters = {names[k]: v for k, v in optimizer._master_weights.items() if k in names}
        owners = {key: (name, False) for key, name in names.items()}
        owners |= {master.name: (name, True) for name, master in masters.items()}
        made = {each.name for held in optimizer._accumulators.values() for each in held.values()}
        found = {owner: each.to_save() for owner, each in self._attributes.items()}
        unsavable = {f"{k!r} of the {at}": v for at in found for k, v in found[at][1].items()}
        saves_itself = bool(unsavable) and has_own_method(optimizer, "set_state_dict")
        if not saves_itself and (lost := [k for k, v in unsavable.items() if _holds_arrays(v)]):
            raise BadInput(
                f"a checkpoint cannot hold the attribute {lost[0]}; keep its tensors in lists "
                "and dicts, or give the optimizer's class state_dict() and set_state_dict()"
            )
        return {
            "layout": [
                [(names.get(each.name), list(each.shape)) for each in group["params"]]
                for group in groups_of(optimizer)
            ],
            "tensor_names": {name: key for key, name in names.items()},
            "accumulator_names": sorted(made) if saves_itself else [],
            "master_weights": masters,
            "own_parameters": {name: each.detach() for name, each in self._own.items()},
            "accumulators": [
                (kind, *owners[key], tensor)
                for kind, held in optimizer._accumulators.items()
                for key, tensor in held.items()
                if key in owners
            ],
            "loaded": {k: v for k, v in optimizer._accumulators_holder.items() if k not in made},
            "attributes": {owner: saved for owner, (saved, _) in found.items() if saved},
            "state_dict": optimizer.state_dict() if saves_itself else None,
            "nested": {name: each.to_save() for name, each in self._nested.items()},
        }

    def restore(self, saved: Mapping[str, Any]) -> None:
        optimizer = self._optimizer
        if saved["state_dict"] is not None:
            optimizer.set_state_dict(saved["state_dict"])
        optimizer._accumulators_holder = dict(saved["loaded"])
        for name, values in saved.get("own_parameters", {}).items():
            self._own[name].set_value(values)
        masters = optimizer._master_weights
        for name, values in saved["master_weights"].items():
            key = self._parameters[name].name
            if key in masters:
                masters[key].set_value(values)
            else:
                masters[key] = paddle.to_tensor(values)
                masters[key].name = f"{key}_fp32_master_0"
        for kind, name, is_of_master, values in saved["accumulators"]:
            tensor = self._parameters[name]
            owner = masters[tensor.name] if is_of_master else tensor
            set_accumulator(optimizer, kind, owner, values)
        for owner, attributes in self._attributes.items():
            attributes.restore(saved["attributes"].get(owner, {}))
        for name in self._nested.keys() & saved["nested"].keys():
            self._nested[name].restore(saved["nested"][name])
