"""The state that an optimizer keeps in the layers and other objects which it holds."""

from __future__ import annotations

import contextlib
import hashlib
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from .._errors import BadInput
from .helper_codec import WEIGHT, HelperCodec, MisfitError, is_array, leaves_in
from .helper_generators import HelperGenerators
from .helper_objects import Box, Helpers, Role, is_within, items_of
from .helper_watch import WHOLE, HelperWatch, Place
from .place import settings
from .reordering import CannotCarryError, Reordering

_ABSENT = object()
_MOST_COMPARED, _SAMPLED = 65536, 4096  # Elements, as for a model's buffers.


def _is_single(entry: Mapping[str, Any]) -> bool:
    """Only one number under a name is sure to owe nothing to the model."""
    key, value = entry.get("key"), entry.get("value")
    is_named = "[" not in entry["path"] and isinstance(key, str) and not key.startswith(WEIGHT)
    is_number = items_of(value) is None and not len(getattr(value, "shape", ()))
    return is_named and is_number and not (isinstance(value, str) and value.startswith(WEIGHT))


def carried_helpers(
    saved: Mapping[str, Any], order: Reordering, *, has_own_form: bool
) -> Mapping[str, Any]:
    """What `HelperState` has saved, for a changed model. An own `state_dict()` has the rest."""
    if not saved or (order.is_same and order.old_names == order.new_names):
        return saved
    others = [x for x in saved["entries"] if x["is_optimizers"] and not _is_single(x)]
    if others and not has_own_form:
        change = "a name has changed" if order.is_same else order.first_change()
        raise CannotCarryError(
            f"{others[0]['path']} is not kept by parameter in a known form, and {change}"
        )
    return {**saved, "entries": list(filter(_is_single, saved["entries"]))}


def _value_at(box: Box, key: Any) -> Any:
    return box.items if key is WHOLE else box.items.get(key, _ABSENT)


class HelperState:
    """An optimizer may hold the script's objects too, such as its options or a second model.

    So only what a step assigns is the optimizer's, with the tensors that its first step writes to
    and the copies of weights that move. Other tensors of layers and of objects with a
    `state_dict()` are saved once they have changed, but a job on new data leaves those to its
    script.
    """

    def __init__(
        self, kind: str, helpers: Helpers, copies: Collection[Any], *, is_continued: bool
    ) -> None:
        """`kind` is the optimizer's class. The `copies` of weights have the job's values."""
        self._kind, self._helpers, self._is_continued = kind, helpers, is_continued
        self._watch, copied = HelperWatch(helpers), set(map(id, copies))
        tensors = self._tensors()
        self._fingerprints = {place: self._fingerprint(each) for place, each in tensors.items()}
        self._copies = {k for k, v in tensors.items() if not copied.isdisjoint(map(id, v))}
        self._changed: set[Place] = set()
        self._written: set[Place] = set()  # Those of them that are the optimizer's.
        self._has_stepped = False
        self._generators = HelperGenerators(self._watch.boxes, helpers)
        self._ever_made: set[str] = set()
        self._newest: set[str] = set()  # Only the next step shows whether they have state.

    def _tensors(self) -> dict[Place, list[Any]]:
        """A tensor that is larger than the model is the script's data."""
        boxes = {k: v for k, v in self._watch.boxes.items() if v.role in (Role.SAVABLE, Role.LAYER)}
        if not boxes:
            return {}
        codec, found = HelperCodec(self._helpers), {}
        most = sum(math.prod(each.shape) for each in self._helpers.weights.values())
        for path, (items, role) in boxes.items():
            for key, value in list(items.items()) if isinstance(items, dict) else [(WHOLE, items)]:
                if key is WHOLE or isinstance(value, tuple) or items_of(value) is None:
                    tensors = list(filter(codec.is_own, leaves_in(value)))
                    if role is not Role.LAYER:
                        tensors = [each for each in tensors if math.prod(each.shape) <= most]
                    if tensors:
                        found[path, key] = tensors
        return found

    def _fingerprint(self, tensors: list[Any]) -> bytes:
        """Of the values, since not every write changes a version. Each resume point asks."""
        digest, helpers = hashlib.sha1(usedforsecurity=False), self._helpers
        for each in tensors:
            if is_array(each):
                digest.update(each.tobytes())
            elif math.prod(each.shape) <= _MOST_COMPARED:
                digest.update(helpers.to_raw(each)[2].data)
            else:
                digest.update(helpers.mark_of(each, _SAMPLED))
        return digest.digest()

    def _note_changes(self) -> set[Place]:
        """Returns those since the last call."""
        known, changed = self._written | self._watch.assigned, set()
        for place, tensors in self._tensors().items():
            if place in known:
                continue
            if (now := self._fingerprint(tensors)) != self._fingerprints.get(place):
                self._fingerprints[place] = now
                changed.add(place)
        self._changed |= changed
        self._written |= changed & self._copies
        return changed

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Around a step."""
        if not self._has_stepped:
            self._note_changes()
        states = {} if self._has_stepped else self._generators.states()
        self._watch.start()
        yield
        self._watch.stop()
        made = {path for path in self._watch.made if self._watch.boxes[path].role is Role.OBJECT}
        self._newest = made - self._ever_made
        self._ever_made |= made
        if not self._has_stepped:
            self._written |= self._note_changes()
            self._generators.note_draws_since(states)
            self._has_stepped = True

    def unwatched(self, closure: Callable[[], Any]) -> Any:
        """Calls it within a step. What it changes is the script's."""
        self._watch.stop()
        try:
            return closure()
        finally:
            self._watch.start()

    def to_save(self, own_state: Any) -> dict[str, Any]:
        """`own_state` is what the optimizer's own `state_dict()` gives, or None."""
        self._note_changes()
        watch, helpers = self._watch, self._helpers
        places = self._changed | self._copies | watch.assigned
        drawn = self._generators.to_save()
        if not (places or self._newest or drawn):
            return {}
        codec, entries = HelperCodec(helpers), []
        lost = [path for path in self._newest if not self._is_in_assigned(path, codec)]
        known = set(map(helpers.memory_of, filter(helpers.is_tensor, leaves_in(own_state))))
        for path, key in (each for each in places if each[0] in watch.boxes):
            value = _value_at(watch.boxes[path], key)
            tensors = [x for x in leaves_in(value) if helpers.is_tensor(x) and codec.is_own(x)]
            if tensors and known.issuperset(map(helpers.memory_of, tensors)):
                continue
            if path in watch.made:
                lost += [] if self._is_in_assigned(path, codec) else [path]
                continue
            try:
                entries.append(self._entry((path, key), value, codec))
            except MisfitError:  # Such as a closure, which the next step sets again.
                lost += [path] if tensors else []
        entries.sort(key=lambda each: (each["path"], repr(each.get("key"))))
        lost = sorted(set(lost)) if own_state is None else []
        return {"entries": entries, "lost": lost, "generators": drawn}

    def _is_in_assigned(self, path: str, codec: HelperCodec) -> bool:
        """Whether the box is a part of a value that is saved whole."""
        for outer, key in self._watch.assigned:
            start = outer if key is WHOLE else self._helpers.path_of(outer, key)
            if outer not in self._watch.made and is_within(path, start):
                with contextlib.suppress(MisfitError):
                    self._entry((outer, key), _value_at(self._watch.boxes[outer], key), codec)
                    return True
        return False

    def _entry(self, place: Place, value: Any, codec: HelperCodec) -> dict[str, Any]:
        is_assigned, is_swapped = place in self._watch.assigned, place in self._watch.swapped
        return {
            "path": place[0],
            **({} if place[1] is WHOLE else {"key": codec.encoded_key(place[1])}),
            **({} if value is _ABSENT else {"value": codec.encoded(value, has_objects=is_swapped)}),
            "is_assigned": is_assigned,
            "is_optimizers": is_assigned or place in self._written,
        }

    def restore(self, saved: Mapping[str, Any]) -> None:
        """An object that the script no longer makes needs no state."""
        is_continued, self._is_continued = self._is_continued, False
        if not saved:
            return
        codec, lost = HelperCodec(self._helpers), list(saved["lost"])
        for entry in saved["entries"]:
            if entry["path"] in self._watch.boxes and (entry["is_optimizers"] or not is_continued):
                try:
                    self._restore_entry(entry, codec)
                except MisfitError:
                    lost.append(entry["path"])
        self._generators.restore({} if is_continued else saved["generators"])
        if lost and self._kind not in settings().fresh_optimizers:
            raise BadInput(
                f"the state that {self._kind} keeps in {lost[0]} cannot be restored, since a step "
                "has made that object or it has another form now; make it before wrapping the "
                "optimizer, or give the class methods that save and load it; to go on without it, "
                f"call blockmap.configure(fresh_optimizers=[{self._kind!r}])"
            )
        self._fingerprints = {k: self._fingerprint(v) for k, v in self._tensors().items()}

    def _restore_entry(self, entry: Mapping[str, Any], codec: HelperCodec) -> None:
        box = self._watch.boxes[entry["path"]]
        if isinstance(box.items, dict) != ("key" in entry):
            raise MisfitError
        key = codec.restored(entry["key"], None, is_in_place=False) if "key" in entry else WHOLE
        held, is_assigned = _value_at(box, key), entry["is_assigned"]
        value = codec.restored(entry.get("value"), held, is_in_place=not is_assigned)
        if key is WHOLE:
            box.items.clear()
            (box.items.update if isinstance(box.items, set) else box.items.extend)(value)
        elif "value" in entry:
            box.items[key] = value
        else:
            box.items.pop(key, None)
        if is_assigned:
            self._watch.note_restored(entry["path"], key)
        else:
            self._changed.add((entry["path"], key))
            if entry["is_optimizers"]:
                self._written.add((entry["path"], key))
