"""A script's own state as tensors of a checkpoint, in the form that docs/resuming.md gives."""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from .._errors import BadInput

Raw = tuple[str, list[int], NDArray[Any]]
"""A tensor: its type's name, its shape and its bytes."""

_DOCUMENT = "blockmap.state"
_VERSION = 2
_MOST_NESTING = 64
_SEQUENCES: dict[str, type] = {"list": list, "tuple": tuple, "set": set}
_ARRAY_TYPES = "bool uint8 int8 int16 int32 int64 float16 float32 float64".split()  # noqa: SIM905


class Tensors(Protocol):
    """How a framework's tensors are stored."""

    def to_raw(self, value: Any) -> Raw | None:
        """None for what is not one."""

    def from_raw(self, raw: Raw) -> Any: ...


def raw_of(array: NDArray[Any]) -> Raw:
    return array.dtype.name, list(array.shape), np.ascontiguousarray(array).reshape(-1).view("u1")


def view_of(raw: Raw) -> NDArray[Any]:
    if raw[0] not in np.sctypeDict:
        raise BadInput("a tensor to load has a type that NumPy lacks; save it as float32")
    return raw[2].view(raw[0]).reshape(raw[1])


def array_of(raw: Raw) -> NDArray[Any]:
    return view_of(raw).copy()


def memory_order(tensor: Any) -> list[int]:
    """The dimensions of a PyTorch tensor from the outermost, or none if they are as usual.

    A product's last bits depend on that order, and optimizers such as SOAP magnify them.
    """
    if not hasattr(tensor, "dim_order") or tensor.is_contiguous() or 0 in tensor.stride():
        return []
    return list(tensor.dim_order())


def in_memory_order(tensor: Any, order: list[int]) -> Any:
    back = sorted(range(len(order)), key=order.__getitem__)
    return tensor.permute(order).contiguous().permute(back)


def pack(state: Mapping[str, Any], framework: Tensors) -> dict[str, Raw]:
    tensors: dict[str, Raw] = {}

    def store(raw: Raw) -> str:
        name = f"{_DOCUMENT}.{len(tensors)}"
        tensors[name] = raw
        return name

    def encode(value: Any, path: str, depth: int) -> Any:
        if depth > _MOST_NESTING:
            raise BadInput(f"the state is nested more than {_MOST_NESTING} deep, or holds itself")
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": repr(value)}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, bytes):
            return {"binary": store(raw_of(np.frombuffer(value, "u1")))}
        if isinstance(value, Mapping):
            pairs = [
                [encode(key, path, depth + 1), encode(item, f"{path}[{key!r}]", depth + 1)]
                for key, item in value.items()
            ]
            return {"counter" if isinstance(value, Counter) else "dict": pairs}
        for tag, kind in _SEQUENCES.items():
            if isinstance(value, kind):
                return {tag: [encode(item, path, depth + 1) for item in value]}  # type: ignore[attr-defined]
        if isinstance(value, np.ndarray):
            if value.dtype.name in _ARRAY_TYPES:
                return {"array": store(raw_of(value))}
            if value.dtype.kind == "u":  # As in the state of NumPy's generators.
                return {"bytes": [value.dtype.name, value.shape, store(raw_of(raw_of(value)[2]))]}
        elif (raw := framework.to_raw(value)) is not None:
            order = memory_order(value)
            return {"permuted": [store(raw), order]} if order else {"tensor": store(raw)}
        raise BadInput(
            f"{path} is a {type(value).__name__}, which a checkpoint cannot hold; use numbers, "
            "text, tensors, arrays, and lists and dicts of those, or give it state_dict() and "
            "load_state_dict()"
        )

    document = {"format_version": _VERSION, "state": encode(state, "state", 0)}
    return {**tensors, _DOCUMENT: raw_of(np.frombuffer(json.dumps(document).encode(), "u1"))}


def can_hold(value: Any, framework: Tensors, depth: int = 1) -> bool:
    """Whether `pack` takes it. It is asked in every step, so plain values are not packed."""
    if value is None or isinstance(value, bool | int | float | str):
        return True
    if type(value) in (list, tuple, dict) and depth < _MOST_NESTING:
        items = (*value, *value.values()) if isinstance(value, dict) else value
        return all(can_hold(each, framework, depth + 1) for each in items)
    try:
        pack({"": value}, framework)
    except BadInput:
        return False
    return depth < _MOST_NESTING


def _from_version_1(state: dict[str, Any], steps: int) -> dict[str, Any]:
    """It has only the framework's generator, and does not say whether it can be resumed."""
    loop = state.get("loop") or {}
    random = loop.pop("random", None)
    if "gpu_random" in loop:
        random = {"cpu": random, "gpu": loop.pop("gpu_random")}
    return state | {"random": [{"framework": random}], "point": {"steps": steps or None}}


def unpack(tensors: Mapping[str, Raw], framework: Tensors, steps: int) -> dict[str, Any]:
    """`steps` is the count that the job has for this trainer."""
    if _DOCUMENT not in tensors:
        return {}
    document = json.loads(tensors[_DOCUMENT][2].tobytes())
    if document["format_version"] > _VERSION:
        raise BadInput("a newer blockmap wrote the checkpoint's trainer state; upgrade this one")

    def decode(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        ((tag, content),) = value.items()
        if tag in ("dict", "counter"):
            pairs = {decode(key): decode(item) for key, item in content}
            return pairs if tag == "dict" else Counter(pairs)
        if tag in _SEQUENCES:
            return _SEQUENCES[tag](map(decode, content))
        if tag == "float":
            return float(content)
        if tag == "bytes":
            return array_of((content[0], content[1], tensors[content[2]][2]))
        if tag == "binary":
            return tensors[content][2].tobytes()
        if tag == "permuted":
            return in_memory_order(framework.from_raw(tensors[content[0]]), content[1])
        return (array_of if tag == "array" else framework.from_raw)(tensors[content])

    state = dict(decode(document["state"]))
    return _from_version_1(state, steps) if document["format_version"] == 1 else state


def copied(state: Mapping[str, Any], framework: Tensors) -> dict[str, Any] | None:
    """As a checkpoint would give it back. None if that cannot hold it."""
    try:
        return unpack(pack(state, framework), framework, 0)
    except BadInput:
        return None
