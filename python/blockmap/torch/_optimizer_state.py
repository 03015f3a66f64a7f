"""An optimizer's `state`, of which the pservers hold some or all."""

from __future__ import annotations

import contextlib
import copy
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from .._job.replica import Writes
from ._served import parameters_of
from ._served_state import Entry, ServedState, checked_whole, is_same_entry
from ._unfetched_state import UnfetchedState


class _FetchedEntry(dict[str, Any]):
    """Unlike a plain dict, it can have a weak reference."""

    def __reduce__(self) -> Any:
        return dict, (dict(self),)


def _for_key(method: Callable[..., Any]) -> Any:
    def fetching(self: OptimizerState, key: Any, *arguments: Any) -> Any:
        self._fetch(key)
        return method(self, key, *arguments)

    return fetching


def _for_all(method: Callable[..., Any]) -> Any:
    def fetching(self: OptimizerState, *arguments: Any, **options: Any) -> Any:
        for key in self.served:
            self._fetch(key)
        return method(self, *arguments, **options)

    return fetching


class OptimizerState(dict[Any, Any]):
    """An entry is fetched when the script asks for it, and what the script changes is sent back
    before the next step. After that step it is dropped, or updated if the script still holds it."""

    def __init__(self, served: dict[torch.Tensor, ServedState], others: dict[Any, Any]) -> None:
        super().__init__(others)
        self.served, self.is_retired = served, False
        self._as_fetched: dict[torch.Tensor, Entry | None] = {}  # None if it has been replaced.
        self._added: dict[torch.Tensor, Entry] = {}  # What the script has put in dropped entries.

    def _fetch(self, key: Any) -> None:
        if key in self.served and key not in self._as_fetched:
            entry = self._as_fetched[key] = self.served[key].read()
            if entry := copy.deepcopy(entry) | self._added.pop(key, {}):
                dict.__setitem__(self, key, _FetchedEntry(entry))

    def __missing__(self, key: Any) -> Any:
        return dict.setdefault(self, key, _FetchedEntry())

    __getitem__, __setitem__, __delitem__, __contains__, get, pop, setdefault = (
        _for_key(getattr(dict, name))
        for name in "__getitem__ __setitem__ __delitem__ __contains__ get pop setdefault".split()  # noqa: SIM905
    )
    __iter__, __len__, __eq__, __repr__, items, keys, values, popitem, update, copy = (
        _for_all(getattr(dict, name))
        for name in "__iter__ __len__ __eq__ __repr__ items keys values popitem update copy".split()  # noqa: SIM905
    )

    def __reduce__(self) -> Any:
        return defaultdict, (dict, self.copy())

    def clear(self) -> None:
        dict.clear(self)
        self._as_fetched, self._added = dict.fromkeys(self.served), {}

    def replace(self, entries: Any) -> None:
        entries = dict(entries)
        self.clear()
        dict.update(self, entries)

    def snapshot(self) -> dict[Any, Any]:
        """It does not follow later steps."""
        entries = dict(dict.items(self))
        for key, served in self.served.items():
            if key not in self._as_fetched:
                entries[key] = checked_whole(served.read()) | self._added.get(key, {})
            elif key in entries:
                entries[key] = copy.deepcopy(checked_whole(dict(entries[key])))
        return {key: each for key, each in entries.items() if each or key not in self.served}

    def retire(self) -> dict[Any, Any]:
        """Returns a plain state for the next job, as when a notebook's cell is run again."""
        plain, self.is_retired = defaultdict(dict, self.snapshot()), True
        return plain

    def local_entries(self) -> dict[Any, Any]:
        return {key: each for key, each in dict.items(self) if key not in self.served}

    def make_local(self, key: torch.Tensor) -> None:
        self._fetch(key)
        del self.served[key], self._as_fetched[key]

    def differs_from_pservers(self) -> bool:
        return any(
            not is_same_entry(dict.get(self, key, {}), served.read(), served)
            for key, served in self.served.items()
            if key in self._as_fetched
        )

    def edits(self) -> Writes:
        writes: dict[Any, Any] = {}
        for key, fetched in self._as_fetched.items():
            entry = dict.get(self, key, {})
            if fetched is None or not is_same_entry(entry, fetched, self.served[key]):
                writes |= self.served[key].writes(entry)
        return writes

    def forget(self, *, keeps_held: bool = True) -> None:
        """The pservers' state has changed, or has all edits."""
        for key in list(self._as_fetched):
            del self._as_fetched[key]
            if (entry := dict.pop(self, key, None)) is None:
                continue
            names = self.served[key].names
            if added := {name: each for name, each in entry.items() if name not in names}:
                self._added[key] = added
            if keeps_held:
                entry = entry if isinstance(entry, _FetchedEntry) else _FetchedEntry(entry)
                held = {
                    name: weakref.ref(entry[name])
                    for name in names
                    if isinstance(entry.get(name), torch.Tensor)
                    and not isinstance(entry[name], UnfetchedState)
                }
                whole, entry = weakref.ref(entry), None
                self._follow(key, whole(), {name: ref() for name, ref in held.items()})

    def _follow(self, key: torch.Tensor, entry: Entry | None, tensors: dict[str, Any]) -> None:
        if entry is None and all(each is None for each in tensors.values()):
            return
        self._fetch(key)
        fresh = dict.get(self, key, {})
        for name, tensor in tensors.items():
            if tensor is not None and name in fresh and tensor.shape == fresh[name].shape:
                with torch.inference_mode():
                    fresh[name] = tensor.copy_(fresh[name])
        if entry is not None:
            entry.update(fresh)
            dict.__setitem__(self, key, entry)


@contextlib.contextmanager
def plain_state(optimizer: Optimizer) -> Iterator[None]:
    """For the optimizer's own `state_dict`."""
    state = optimizer.state
    if isinstance(state, OptimizerState):
        optimizer.state = defaultdict(dict, state.snapshot())
    try:
        yield
    finally:
        if isinstance(state, OptimizerState):
            optimizer.state = state


class JoinedState(MutableMapping[Any, Any]):
    """The `state` of several optimizers as one."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._optimizers = optimizers

    def _holding(self, key: Any) -> Any:
        owners = (each for each in self._optimizers if any(p is key for p in parameters_of(each)))
        return next(owners, self._optimizers[0]).state

    def __getitem__(self, key: Any) -> Any:
        return self._holding(key)[key]

    def __setitem__(self, key: Any, entry: Any) -> None:
        self._holding(key)[key] = entry

    def __delitem__(self, key: Any) -> None:
        del self._holding(key)[key]

    def __contains__(self, key: Any) -> bool:
        return key in self._holding(key)

    def get(self, key: Any, default: Any = None) -> Any:
        return self._holding(key).get(key, default)

    def __iter__(self) -> Iterator[Any]:
        return (key for each in self._optimizers for key in each.state)

    def __len__(self) -> int:
        return sum(len(each.state) for each in self._optimizers)

    def clear(self) -> None:
        for each in self._optimizers:
            each.state.clear()
