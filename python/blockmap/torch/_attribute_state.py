"""The state that an optimizer keeps in attributes, where its `state_dict()` may not look."""

from __future__ import annotations

import hashlib
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.optim import Optimizer

from .._job.description import is_known_type
from .._job.state_carrier import leaves_of, part_of
from .._job.weight_copies import parts_of
from ._nested import with_nested
from ._served import parameters_of
from ._tensors import to_raw, type_name
from ._weight_copies import is_expanded, is_plain_tensor

# What PyTorch sets up, or makes again in each step.
_NOT_STATE = frozenset(
    """param_groups defaults _step_supports_amp_scaling _opt_called _zero_grad_profile_name
    _warned_capturable_if_run_uncaptured grad_scale found_inf _numel_cache _params
    """.split()  # noqa: SIM905
)
_OWN_PARAMETERS = "param_groups"
"""The name for the values of a nested optimizer's own tensors, such as master weights."""
_REFERENCE = "blockmap.parameter:"
_MAX_DEPTH = 8


class Reference(NamedTuple):
    """Stands for a parameter or for its id, which another process lacks."""

    form: str
    position: int
    place: str  # Of the optimizer in which it has that position.

    @classmethod
    def in_saved(cls, value: Any) -> Reference | None:
        if not (isinstance(value, str) and value.startswith(_REFERENCE)):
            return None
        form, position, place = value.removeprefix(_REFERENCE).split(":")
        return cls(form, int(position), place)

    def to_save(self) -> str:
        return f"{_REFERENCE}{self.form}:{self.position}:{self.place}"


class _UnsavableError(Exception):
    pass


def _memory_of(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage().data_ptr())


def _tensors_in(value: Any, depth: int = _MAX_DEPTH) -> Iterator[torch.Tensor]:
    """Also in objects, but not in those that the script can save, such as a scheduler."""
    if isinstance(value, torch.Tensor):
        yield from filter(is_plain_tensor, [value])
    elif depth > 0 and not hasattr(type(value), "state_dict"):
        for _, each in parts_of(value):
            yield from _tensors_in(each, depth - 1 if isinstance(value, Collection) else depth // 2)


def _without_keys(state: Any, ids: Collection[int]) -> Any:
    """What a `state_dict()` keeps under the id of a parameter, another process cannot load."""
    if not isinstance(state, dict):
        return state
    return {key: _without_keys(each, ids) for key, each in state.items() if key not in ids}


def _fingerprint(value: Any) -> Any:
    """Of the values, since a write through `.data` leaves a tensor's version as it was."""
    if isinstance(value, torch.Tensor):
        sizes = [
            n if step else min(n, 1) for n, step in zip(value.shape, value.stride(), strict=True)
        ]
        data = to_raw(value.detach().as_strided(sizes, value.stride()))[2]
        return value.shape, hashlib.sha1(data.data, usedforsecurity=False).digest()
    if isinstance(value, np.ndarray):
        return value.shape, hashlib.sha1(value.tobytes(), usedforsecurity=False).digest()
    if isinstance(value, dict | list | tuple):
        return list(map(_fingerprint, value.items() if isinstance(value, dict) else value))
    return value if isinstance(value, set) else repr(value)


class _Codec:
    def __init__(self, optimizers: Mapping[str, Optimizer]) -> None:
        self._parameters = {place: list(parameters_of(x)) for place, x in optimizers.items()}
        self._places: dict[int, tuple[int, str]] = {}
        for place, tensors in self._parameters.items():
            for position, each in enumerate(tensors):
                self._places.setdefault(id(each), (position, place))
        self.weights = {_memory_of(each) for each in self._parameters[""] if is_plain_tensor(each)}

    def own_parameters(self, place: str) -> list[torch.Tensor]:
        tensors = self._parameters[place] if place else ()
        return [
            x.detach() for x in tensors if self._places[id(x)][1] == place and is_plain_tensor(x)
        ]

    def encode(self, value: Any, depth: int = _MAX_DEPTH) -> Any:
        if id(value) in self._places:
            return Reference("tensor", *self._places[id(value)]).to_save()
        if type(value) is int and value in self._places:
            return Reference("id", *self._places[value]).to_save()
        if isinstance(value, int | float | str | np.floating | np.integer | np.bool_ | None):
            return value
        is_tensor = type(value) is torch.Tensor and is_plain_tensor(value)
        if is_tensor and is_known_type(type_name(value.dtype)):
            return value
        if isinstance(value, np.ndarray) and value.dtype.kind in "bif" and value.itemsize <= 8:
            return value
        if isinstance(value, dict) and depth > 0:
            return {self.encode(k, depth - 1): self.encode(v, depth - 1) for k, v in value.items()}
        if type(value) in (list, tuple, set, deque) and depth > 0:
            kind = list if isinstance(value, deque) else type(value)
            return kind(self.encode(each, depth - 1) for each in value)
        raise _UnsavableError

    def parameter(self, reference: Reference) -> Any:
        """Raises IndexError for one of a group that the script has yet to add."""
        tensor = self._parameters[reference.place][reference.position]
        return tensor if reference.form == "tensor" else id(tensor)


class _Restorer:
    """It writes in place where it can, since other attributes may share the memory."""

    def __init__(self, codec: _Codec, protected: set[int], optimizer: Optimizer) -> None:
        """`protected` is memory that is no state."""
        self._codec, self._protected = codec, protected
        self._device = next(iter(parameters_of(optimizer))).device
        groups = (group for each in with_nested(optimizer).values() for group in each.param_groups)
        self._is_fused = any(group.get("fused") or group.get("capturable") for group in groups)
        self._written: set[tuple[int, torch.Size]] = set()

    def restored(self, saved: Any, held: Any) -> Any:
        """`held` is what the optimizer has in that place."""
        if (reference := Reference.in_saved(saved)) is not None:
            return self._codec.parameter(reference)
        if isinstance(saved, torch.Tensor):
            return self._tensor(saved, held)
        if isinstance(saved, dict):
            held = held if isinstance(held, dict) else {}
            pairs = ((self.restored(key, None), each) for key, each in saved.items())
            # A tensor has the hash of its id, and cannot be compared with a key that is that id.
            earlier = {(isinstance(k, torch.Tensor), k): each for k, each in held.items()}
            entries = {
                key: self.restored(each, earlier.get((isinstance(key, torch.Tensor), key)))
                for key, each in pairs
            }
            if isinstance(saved.get("step"), torch.Tensor) and not self._is_fused:
                entries["step"] = saved["step"]  # PyTorch counts on the CPU.
            held.clear()  # It may be a defaultdict.
            for key, each in entries.items():
                held[key] = each
            return held
        if not isinstance(saved, list | tuple | set):
            return saved
        items = [self.restored(each, part_of(held, n)) for n, each in enumerate(saved)]
        return deque(items, held.maxlen) if isinstance(held, deque) else type(saved)(items)

    def _tensor(self, saved: torch.Tensor, held: Any) -> torch.Tensor:
        if not is_plain_tensor(held):
            return saved.to(self._device)
        saved = saved.to(held.device)
        fits = (held.shape, held.dtype) == (saved.shape, saved.dtype) and not is_expanded(held)
        if not fits or _memory_of(held) in self._protected:
            return saved
        place = held.data_ptr(), held.shape
        if place in self._written and not torch.equal(held.nan_to_num(), saved.nan_to_num()):
            return saved
        self._written.add(place)
        with torch.inference_mode():
            held.copy_(saved)
        same: torch.Tensor = held
        return same


def _entries(optimizer: Optimizer, codec: _Codec, *, has_own_form: bool) -> dict[str, Any]:
    """By their paths. `state` is saved by other means, unless there is an own `state_dict()`."""
    entries: dict[str, Any] = {}
    seen = set() if has_own_form else {id(optimizer.state)}
    for place, each in with_nested(optimizer).items():
        entries[f"{place}.{_OWN_PARAMETERS}"] = codec.own_parameters(place)
        for name, value in vars(each).items():
            if not (name in _NOT_STATE or name.endswith("_hooks") or id(value) in seen):
                entries[f"{place}.{name}"] = value
        seen.add(id(vars(each).get("state", each)))
    return entries


def attributes_of(optimizer: Optimizer) -> dict[str, Any]:
    """All that a checkpoint could hold, in the form that `AttributeState` saves."""
    codec, found = _Codec(with_nested(optimizer)), {}
    for path, value in _entries(optimizer, codec, has_own_form=True).items():
        try:
            found[path] = codec.encode(value)
        except _UnsavableError:
            continue
    return found


class AttributeState:
    """What has changed since the optimizer was wrapped is state, and so are copies of weights.

    The rest are options, constants and lists of parameters, which the script makes again.
    """

    def __init__(
        self, optimizer: Optimizer, copies: Collection[torch.Tensor], *, has_own_form: bool
    ) -> None:
        self._optimizer, self._has_own_form = optimizer, has_own_form
        memory = set(map(_memory_of, copies))
        self._first = {
            path: _fingerprint(value)
            for path, value, _ in self._encoded()
            if memory.isdisjoint(map(_memory_of, _tensors_in(value)))
        }

    def _encoded(self) -> Iterator[tuple[str, Any, bool]]:
        """With whether it can be saved. If not, the tensors in it stand for it."""
        codec = _Codec(with_nested(self._optimizer))
        for path, value in _entries(
            self._optimizer, codec, has_own_form=self._has_own_form
        ).items():
            try:
                yield path, codec.encode(value), True
            except _UnsavableError:
                found = (x for x in _tensors_in(value) if not isinstance(x, torch.nn.Parameter))
                if tensors := [each for each in found if _memory_of(each) not in codec.weights]:
                    yield path, tensors, False

    def to_save(self, state_dict: Any) -> dict[str, Any]:
        """Without what the optimizer's own `state_dict` has."""
        ids = set(map(id, parameters_of(self._optimizer)))
        known = {(x.data_ptr(), x.shape) for x in _tensors_in(_without_keys(state_dict, ids))}
        saved, unsaved = {}, []
        for path, value, is_savable in self._encoded():
            tensors = [(x.data_ptr(), x.shape) for x in _tensors_in(value)]
            if tensors and known.issuperset(tensors):
                continue
            if path in self._first and self._first[path] == _fingerprint(value):
                continue
            self._first.pop(path, None)
            if is_savable:
                saved[path] = value
            elif not self._has_own_form:
                unsaved.append(path.removeprefix("."))
        return {"attributes": saved, "unsaved": unsaved}

    def restore(self, saved: Mapping[str, Any]) -> dict[str, Any]:
        """Returns those that refer to parameters which the optimizer has yet to gain."""
        optimizers = with_nested(self._optimizer)
        codec, waiting = _Codec(optimizers), {}
        entries = _entries(self._optimizer, codec, has_own_form=self._has_own_form)
        constants = [value for path, value in entries.items() if path not in saved]
        state = [value for path, value in entries.items() if path.endswith(_OWN_PARAMETERS)]
        protected = set(map(_memory_of, _tensors_in(constants)))
        protected -= set(map(_memory_of, _tensors_in(state)))
        restorer = _Restorer(codec, protected | codec.weights, self._optimizer)
        for path, value in saved.items():
            place, _, name = path.rpartition(".")
            if place not in optimizers:
                continue
            try:
                restored = restorer.restored(value, entries.get(path))
            except IndexError:
                waiting[path] = value
                continue
            if name != _OWN_PARAMETERS:
                vars(optimizers[place])[name] = restored
            self._first.pop(path, None)
        return waiting


def references_in(saved: Any) -> list[Reference]:
    """Among the values, and not the keys."""
    parts = (x for each in leaves_of(saved) for x in (each if isinstance(each, set) else [each]))
    return [each for each in map(Reference.in_saved, parts) if each is not None]
