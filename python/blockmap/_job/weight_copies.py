"""The copies of weights that an optimizer has made before it was wrapped, such as slow weights.

Wrapping replaces the script's weights with a checkpoint's, or with trainer 0's. The copies must
follow, or the optimizer's steps would pull the model back to the script's values.
"""

from __future__ import annotations

import hashlib
import math
import types
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._errors import BadInput
from .served import Served
from .table import Table

_MAX_DEPTH = 8

Source = tuple[int, ...]
"""The ids of the parameters that a copy joins. Most copies have one."""


def parts_of(value: Any) -> Iterator[tuple[Any, Any]]:
    """The keys and items of a container, or an object's attributes. A layer has none."""
    if callable(value) or type(value).__module__.startswith("blockmap."):
        return iter(())
    if isinstance(value, list | tuple | deque):
        return enumerate(value)
    is_module = isinstance(value, types.ModuleType)
    entries = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
    return iter(() if is_module else entries.items())


def _digest(values: NDArray[Any]) -> bytes:
    flat = np.ascontiguousarray(values, "f4").reshape(-1)
    return hashlib.sha1(flat.view("u1").data, usedforsecurity=False).digest()


def _layers_in(tensors: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The tensors of a layer and of each of its parts, by their names there. Outer ones first."""
    layers: dict[str, dict[str, Any]] = defaultdict(dict)
    for name, tensor in tensors.items():
        words = name.split(".")
        for count in range(len(words)):
            layers[".".join(words[:count])][".".join(words[count:])] = tensor
    return list(layers.values())


@dataclass
class _Candidate:
    tensor: Any
    owner: int | None  # The id of the parameter under which it is kept.
    sources: Sequence[Source] = ()  # All that have its values.
    constant: float | None = None  # Its elements' value, if all have the same.


class WeightCopies(ABC):
    """Make it before the job starts, and call `update` before saved state is restored.

    A copy is told by its values. A momentum of zero equals a bias of zero too, so the tensors of
    one kind, such as those of one list, are judged together.
    """

    def __init__(
        self,
        optimizer: Any,
        groups: Sequence[Sequence[Any]],
        model: Mapping[str, Any],
        served: Mapping[int, Served],
    ) -> None:
        """`groups` have the optimizer's parameters, and `model` has all the model's tensors."""
        self._optimizer, self._served = optimizer, served
        self._parameters = {id(each): each for group in groups for each in group}
        self._model = model
        self._tensors = {id(each): each for each in model.values()} | self._parameters
        self._visited = set(self._tensors)
        self._names = {*model, *filter(None, (getattr(x, "name", None) for x in model.values()))}
        self._by_shape: dict[tuple[int, ...], list[Source]] = defaultdict(list)
        for source in self._sources([list(map(id, group)) for group in groups]):
            shapes = [tuple(self._parameters[key].shape) for key in source]
            for shape in {(sum(map(math.prod, shapes)),), *(shapes if len(source) == 1 else ())}:
                self._by_shape[shape].append(source)
        self._digests: dict[tuple[Source, str], bytes | None] = {}
        self._copies: list[tuple[Any, Source]] = []
        self._doubtful: list[tuple[str, _Candidate]] = []
        kinds: dict[str, list[_Candidate]] = defaultdict(list)
        for kind, each in self._find(optimizer, "", None, _MAX_DEPTH):
            kinds[kind].append(each)
        for kind, candidates in kinds.items():
            self._judge(kind.lstrip("."), candidates)

    @abstractmethod
    def _is_tensor(self, value: Any) -> bool: ...

    @abstractmethod
    def _read(self, tensor: Any) -> NDArray[Any] | None:
        """None unless it has floating-point values of its own."""

    @abstractmethod
    def _write(self, tensor: Any, values: NDArray[Any]) -> None: ...

    @abstractmethod
    def _rounded(self, values: NDArray[Any], like: Any) -> NDArray[Any]:
        """As `_read` would give them from a tensor of that one's type."""

    @abstractmethod
    def _tensors_of(self, value: Any) -> Mapping[str, Any] | None:
        """A layer's parameters and buffers. None for anything else."""

    def _sources(self, groups: list[list[int]]) -> list[Source]:
        joined = [*groups, list(self._parameters)]
        joined += [[key for key in group if key in self._served] for group in joined]
        single = ((key,) for key in self._parameters)
        return list(dict.fromkeys([*single, *map(tuple, filter(None, joined))]))

    def _find(
        self, value: Any, kind: str, owner: int | None, depth: int
    ) -> Iterator[tuple[str, _Candidate]]:
        if id(value) in self._visited or depth == 0:
            return
        self._visited.add(id(value))
        if self._is_tensor(value):
            yield kind, _Candidate(value, owner)
            return
        if (tensors := self._tensors_of(value)) is not None:
            self._pair_layer(kind.lstrip("."), tensors)
        for key, each in parts_of(value):
            is_field = isinstance(key, str) and "." not in key and key not in self._names
            number = key if type(key) is int else id(key)
            its_owner = number if number in self._parameters else owner
            yield from self._find(each, f"{kind}.{key}" if is_field else kind, its_owner, depth - 1)

    def _pair_layer(self, kind: str, tensors: Mapping[str, Any]) -> None:
        """Finds the parts of a layer that have the names and the values of a part of the model."""
        if self._visited.issuperset(map(id, tensors.values())):
            return
        twins: dict[frozenset[str], list[dict[str, Any]]] = defaultdict(list)
        for part in _layers_in(self._model):
            twins[frozenset(part)].append(part)
        for part in _layers_in(tensors):
            own = {name: each for name, each in part.items() if id(each) not in self._visited}
            read = {k: v for k, each in own.items() if (v := self._read(each)) is not None}
            equal = [
                twin
                for twin in (twins[frozenset(part)] if read else ())
                if all(self._equals(read[k], own[k], (id(twin[k]),)) for k in read)
            ]
            # Any two norms start alike.
            is_sure = len(equal) == 1 and any(x.size and x.min() < x.max() for x in read.values())
            for name in read if equal else ():
                self._visited.add(id(own[name]))
                sources = [(id(twin[name]),) for twin in equal]
                if is_sure:
                    self._copies.append((own[name], sources[0]))
                else:
                    self._doubtful.append((kind, _Candidate(own[name], None, sources)))

    def _values(self, source: Source, of_table: Callable[[Table], Any]) -> NDArray[Any] | None:
        parts = []
        for key in source:
            tensor, served = self._tensors[key], self._served.get(key)
            values = of_table(served) if isinstance(served, Table) else self._read(tensor)
            if not isinstance(values, np.ndarray) or values.shape != tuple(tensor.shape):
                return None
            parts.append(values.reshape(-1))
        return np.concatenate(parts)

    def _first_digest(self, source: Source, copy: Any) -> bytes | None:
        """A copy may have fewer bits than the weights."""
        if (key := (source, str(copy.dtype))) not in self._digests:
            values = self._values(source, lambda table: (table.first_values() or (0, None))[1])
            self._digests[key] = None if values is None else _digest(self._rounded(values, copy))
        return self._digests[key]

    def _equals(self, values: NDArray[Any], copy: Any, source: Source) -> bool:
        return _digest(values) == self._first_digest(source, copy)

    def _compare(self, candidate: _Candidate) -> None:
        sources = self._by_shape.get(tuple(candidate.tensor.shape), ())
        if sources and (values := self._read(candidate.tensor)) is not None and values.size:
            digest, copy = _digest(values), candidate.tensor
            candidate.sources = [x for x in sources if self._first_digest(x, copy) == digest]
            candidate.constant = float(values.min()) if values.min() == values.max() else None

    def _judge(self, kind: str, candidates: list[_Candidate]) -> None:
        for each in candidates:
            self._compare(each)
        equal = [each for each in candidates if each.sources]
        constants = {each.constant for each in equal}
        if len(equal) < len(candidates):
            equal = [each for each in equal if each.constant is None]
        elif len(constants) == 1 and None not in constants:
            covered = {key for each in equal for source in each.sources for key in source}
            if covered >= self._parameters.keys() & self._served.keys():
                self._doubtful += [(kind, each) for each in equal]
            return
        twins: dict[tuple[Source, ...], list[_Candidate]] = defaultdict(list)
        for each in equal:
            twins[tuple(each.sources)].append(each)
        for sources, copies in twins.items():
            self._assign(kind, copies, sources)

    def _assign(self, kind: str, copies: list[_Candidate], sources: Sequence[Source]) -> None:
        """Parameters that start alike, as biases do, have their copies in their own order."""
        if len(sources) not in (1, len(copies)):
            sources = [each for each in sources if each[0] in self._served] or sources
        for number, each in enumerate(copies):
            if each.owner is not None and (each.owner,) in each.sources:
                self._copies.append((each.tensor, (each.owner,)))
            elif len(sources) in (1, len(copies)):
                self._copies.append((each.tensor, sources[number % len(sources)]))
            else:
                self._doubtful.append((kind, each))

    def tensors(self) -> list[Any]:
        """With those that may be copies."""
        return [tensor for tensor, _ in self._copies] + [x.tensor for _, x in self._doubtful]

    def _changed_values(self, source: Source, copy: Any) -> NDArray[Any] | None:
        values = self._values(source, lambda table: table.read())
        is_same = values is None or self._equals(self._rounded(values, copy), copy, source)
        return None if is_same else values

    def update(self) -> None:
        for tensor, source in self._copies:
            if (values := self._changed_values(source, tensor)) is not None:
                self._write(tensor, values.reshape(tuple(tensor.shape)))

    def check_may_start_afresh(self) -> None:
        """For an optimizer that gets a checkpoint's weights, and none of its state."""
        for kind, each in self._doubtful:
            if any(self._changed_values(x, each.tensor) is not None for x in each.sources):
                raise BadInput(
                    f"{type(self._optimizer).__name__} starts afresh, and its {kind!r} may be a "
                    "copy of weights that the checkpoint replaces; that cannot be told while they "
                    "all start with the same values, so give the model random first values"
                )
