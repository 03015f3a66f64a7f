"""Fits what `AttributeState` has saved to a changed model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .._job.state_carrier import leaves_of
from ._attribute_state import Reference, references_in
from ._own_form import TorchCarrier


class AttributeCarrier(TorchCarrier):
    def attributes(self, saved: Mapping[str, Any], fresh: Any, first: Any) -> dict[str, Any]:
        """`fresh` and `first` are what `attributes_of` gives."""
        if self.order.is_same:
            return {path: self._renamed(each) for path, each in saved.items()}
        return {
            path: self._attribute(each, fresh.get(path), first.get(path), f"self{path}")
            for path, each in saved.items()
        }

    def _renamed(self, saved: Any) -> Any:
        """Only the names of parameters have changed."""
        if not isinstance(saved, dict):
            return type(saved)(map(self._renamed, saved)) if type(saved) in (list, tuple) else saved
        names = dict(zip(self.order.old_names, self.order.new_names, strict=True))
        return {names.get(key, key): self._renamed(each) for key, each in saved.items()}

    def _attribute(self, saved: Any, fresh: Any, first: Any, path: str) -> Any:
        if self.order.keeps_positions or not references_in(saved):
            return self.carried(saved, fresh, first, path)
        # A list of parameters that a step has made is a cache, which a trial step makes again.
        is_cache = all(isinstance(each, str | set) for each in leaves_of(saved))
        if not (is_cache and references_in(first)):
            raise self._unknown_form(path)
        return first

    def _owner(self, key: Any, state: Any, path: str) -> int | None:
        if (reference := Reference.in_saved(key)) is None:
            return super()._owner(key, state, path)
        if reference.place:
            raise self._unknown_form(path)
        return reference.position

    def _new_key(self, key: Any, old: int, new: int) -> Any:
        if (reference := Reference.in_saved(key)) is None:
            return super()._new_key(key, old, new)
        return reference._replace(position=new).to_save()
