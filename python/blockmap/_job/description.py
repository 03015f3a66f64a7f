"""A live model and its optimizers as a program, for the transpiler.

The forward and backward passes stay with the framework, so one op stands for each. The update is
spelled out in Paddle's ops, since the pservers run it.
"""

from __future__ import annotations

import enum
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from .._errors import BadInput

# As ProgramDesc numbers them.
_TYPES = {
    "bool": 0,
    "int16": 1,
    "int32": 2,
    "int64": 3,
    "float16": 4,
    "float32": 5,
    "float64": 6,
    "uint8": 20,
    "int8": 21,
    "bfloat16": 22,
    "complex64": 23,
    "complex128": 24,
}
_BACKWARD, _UPDATE = 1, 2
_PADDLE_2_6 = 2_006_002


def is_known_type(name: str) -> bool:
    return name in _TYPES


class Travel(enum.Enum):
    DENSE = enum.auto()
    ROWS = enum.auto()
    """Trainers hold it whole, and push rows."""
    REMOTE = enum.auto()
    """They pull rows too."""


@dataclass(frozen=True)
class Value:
    """A variable of the program."""

    name: str
    shape: tuple[int, ...] = (1,)
    dtype: str = "float64"
    by_rows: bool = False


@dataclass(frozen=True)
class Initializer:
    """An op of the startup program, and its attributes."""

    op: str = "fill_constant"
    attributes: tuple[tuple[str, float], ...] = (("value", 0.0),)


def _quoted(text: str) -> str:
    return '"' + "".join(f"\\{byte:03o}" for byte in text.encode()) + '"'


def _attribute(name: str, value: Any) -> str:
    if isinstance(value, bool):
        content = f"type: BOOLEAN b: {str(value).lower()}"
    elif isinstance(value, int):
        content = f"type: LONG l: {value}"
    elif isinstance(value, float):
        content = f"type: FLOAT64 float64: {value!r}"
    elif isinstance(value, str):
        content = f"type: STRING s: {_quoted(value)}"
    else:
        content = f"type: LONGS longs: {list(value)}"
    return f'attrs {{ name: "{name}" {content} }}'


Slots = dict[str, Value | Sequence[Value]]


def _op(kind: str, inputs: Slots, outputs: Slots, attributes: dict[str, Any]) -> str:
    parts = [f'type: "{kind}"']
    for field, slots in (("inputs", inputs), ("outputs", outputs)):
        for slot, values in slots.items():
            names = [_quoted(v.name) for v in ([values] if isinstance(values, Value) else values)]
            parts.append(f'{field} {{ parameter: "{slot}" arguments: [{", ".join(names)}] }}')
    parts += [_attribute(name, value) for name, value in attributes.items()]
    return f"ops {{ {' '.join(parts)} }}"


def _declaration(value: Value, *, persistable: bool) -> str:
    tensor = f"data_type: {_TYPES[value.dtype]} dims: {list(value.shape)}"
    kind = (
        f"type: SELECTED_ROWS selected_rows {{ {tensor} }}"
        if value.by_rows
        else f"type: LOD_TENSOR lod_tensor {{ tensor {{ {tensor} }} }}"
    )
    flag = str(persistable).lower()
    return f"vars {{ name: {_quoted(value.name)} persistable: {flag} type {{ {kind} }} }}"


def _program(lines: Iterable[str]) -> bytes:
    body = "\n".join(lines)
    version = f"version {{ version: {_PADDLE_2_6} }}"
    return f"blocks {{ idx: 0 parent_idx: -1\n{body}\n}}\n{version}".encode()


class Description:
    def __init__(self, *, is_async: bool) -> None:
        self._is_async = is_async
        self._declarations: list[str] = []
        self._startup: list[str] = []
        self._lookups: list[str] = []
        self._lookup_gradients: list[str] = []
        self._update: list[str] = []
        self._held: list[tuple[Value, Value]] = []
        self._kept: list[Value] = []
        self._gradients: dict[str, Value] = {}
        self._temporaries = 0
        self._samples = self._declare(Value("blockmap.samples", (-1,), "int64"))
        self.settings: dict[str, Value] = {}
        """The numbers that each step must push, by name."""
        self.own_norms: dict[str, list[str]] = {}
        """Those of them that are a trainer's squared norm of these parameters' gradients."""

    def _declare(self, value: Value) -> Value:
        self._declarations.append(_declaration(value, persistable=False))
        return value

    def _persist(self, value: Value, initializer: Initializer) -> Value:
        declaration = _declaration(value, persistable=True)
        self._declarations.append(declaration)
        attributes = {"shape": value.shape, "dtype": _TYPES[value.dtype]}
        fill = _op(initializer.op, {}, {"Out": value}, attributes | dict(initializer.attributes))
        self._startup += [declaration, fill]
        return value

    def parameter(self, value: Value, travel: Travel, initializer: Initializer) -> Value:
        if value.name.startswith("blockmap."):
            raise BadInput(
                f"{value.name!r} begins with 'blockmap.', as our own names do; rename it"
            )
        self._persist(value, initializer)
        by_rows = travel is not Travel.DENSE
        gradient = self._declare(Value(f"{value.name}@GRAD", value.shape, value.dtype, by_rows))
        self._gradients[value.name] = gradient
        if travel is not Travel.REMOTE:
            self._held.append((value, gradient))
            return value
        inputs: Slots = {
            "W": value,
            "Ids": self._declare(Value(f"{value.name}@IDS", (-1,), "int64")),
        }
        rows = self._declare(Value(f"{value.name}@ROWS", (-1, value.shape[1]), value.dtype))
        flags = {"is_sparse": True, "is_distributed": True}
        self._lookups.append(_op("lookup_table_v2", inputs, {"Out": rows}, flags))
        self._lookup_gradients.append(
            _op(
                "lookup_table_v2_grad",
                {**inputs, "Out@GRAD": rows},
                {"W@GRAD": gradient},
                {**flags, "op_role": _BACKWARD},
            )
        )
        return value

    def keep(self, value: Value) -> None:
        """Declares what each trainer has of its own, so that checkpoints have room for it."""
        self._kept.append(self._persist(value, Initializer()))

    def gradient(self, parameter: Value) -> Value:
        """The trainers' combined gradient, with each row once. Ask once for each parameter."""
        gradient = self._gradients[parameter.name]
        return self.compute("merge_selected_rows", gradient) if gradient.by_rows else gradient

    def setting(self, name: str) -> Value:
        name = f"blockmap.{name}"
        if name not in self.settings:
            self.settings[name] = self._declare(Value(name))
        return self.settings[name]

    def state(self, parameter: Value, name: str, start: float = 0) -> Value:
        """A tensor that is cut with the parameter."""
        value = Value(f"{parameter.name}@{name}", parameter.shape, parameter.dtype)
        return self._persist(value, Initializer(attributes=(("value", float(start)),)))

    def counter(self, parameter: Value, name: str, start: float, dtype: str) -> Value:
        """A number. Name it in the optimizer's Counter, Beta1Pow or Beta2Pow, so that a step
        without a gradient leaves it alone."""
        value = Value(f"{parameter.name}@{name}", (1,), dtype)
        return self._persist(value, Initializer(attributes=(("value", float(start)),)))

    def op(self, kind: str, inputs: Slots, outputs: Slots, **attributes: Any) -> None:
        self._update.append(_op(kind, inputs, outputs, {**attributes, "op_role": _UPDATE}))

    def temporary(self, like: Value, *, by_rows: bool = False) -> Value:
        self._temporaries += 1
        name = f"blockmap.t{self._temporaries}"
        return self._declare(Value(name, like.shape, like.dtype, by_rows))

    def compute(
        self, kind: str, x: Value, y: Value | None = None, out: Value | None = None, **more: Any
    ) -> Value:
        """An op with the slots X, Y and Out. Its result is like `x`, and `y` may be a number."""
        is_addition = y is not None and kind in ("elementwise_add", "elementwise_sub")
        by_rows = x.by_rows and not (is_addition and y is not None and not y.by_rows)
        out = out or self.temporary(x, by_rows=by_rows)
        self.op(kind, {"X": x} if y is None else {"X": x, "Y": y}, {"Out": out}, **more)
        return out

    def add(self, x: Value, y: Value, out: Value | None = None) -> Value:
        return self.compute("elementwise_add", x, y, out)

    def times(self, x: Value, y: Value, out: Value | None = None) -> Value:
        return self.compute("elementwise_mul", x, y, out)

    def over(self, x: Value, y: Value) -> Value:
        return self.compute("elementwise_div", x, y)

    def affine(self, x: Value, scale: float, bias: float = 0, out: Value | None = None) -> Value:
        return self.compute("scale", x, out=out, scale=float(scale), bias=float(bias))

    def dense(self, gradient: Value, parameter: Value) -> Value:
        """With zeros in the rows that were not sent, so that an optimizer moves those too."""
        if not gradient.by_rows:
            return gradient
        return self.add(self.compute("fill_zeros_like", parameter), gradient)

    def norm(self, gradients: dict[Value, Value]) -> Value:
        """The L2 norm of the parameters' gradients, as `gradient` gave them."""
        if self._is_async:
            # A step is then one trainer's, and pservers share no sums.
            squares = self.setting(f"squared_norm.{len(self.own_norms)}")
            self.own_norms[squares.name] = [parameter.name for parameter in gradients]
        else:
            number = Value("")
            parts = [
                self.compute("squared_l2_norm", gradient, out=self.temporary(number))
                for gradient in gradients.values()
            ]
            self.op("sum", {"X": parts}, {"Out": (squares := self.temporary(number))})
        return self.compute("sqrt", squares)

    def hold_still(self, parameter: Value, why_on_trainers: str = "") -> None:
        """For one that no optimizer on the pservers has. Those still share and save it."""
        inputs: Slots = {
            "Param": parameter,
            "Grad": self._gradients[parameter.name],
            "LearningRate": self.setting("no_rate"),
        }
        reason = {"blockmap_trainer_update": why_on_trainers} if why_on_trainers else {}
        self.op("sgd", inputs, {"ParamOut": parameter}, **reason)

    def programs(self) -> tuple[bytes, bytes]:
        """The main and the startup program, in Protocol Buffers' text form."""
        loss = Value("blockmap.loss")
        inputs: Slots = {"X": [self._samples, *(value for value, _ in self._held)]}
        forward = _op("model", inputs, {"Out": [loss, *self._kept]}, {})
        backward = _op(
            "model_grad",
            {**inputs, "Out": loss},
            {"X@GRAD": [gradient for _, gradient in self._held]},
            {"op_role": _BACKWARD},
        )
        main = [
            *self._declarations,
            _declaration(loss, persistable=False),
            *self._lookups,
            forward,
            backward,
            *self._lookup_gradients,
            *self._update,
        ]
        return _program(main), _program(self._startup)
