"""Embedding layers whose tables only the pservers hold."""

from __future__ import annotations

import math
import os
from collections import Counter
from typing import Any, TypeVar

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle.base.framework import EagerParamBase
from paddle.nn import initializer as initializers

from .._errors import BadInput
from .._job.exported_state import take_from
from .._job.replica import load_optimizer_state
from .._job.table import Table
from ._keyed_state import keyed_state
from ._lookup import Request, Started, bags_of, ids_of
from ._table import PaddleTable
from ._tensors import CPU, HALF_TYPES, fetched, to_array, type_name, widened

_Model = TypeVar("_Model")
_MODES = ("sum", "mean", "max")
# Xavier's needs a count of rows. This is what Paddle's own pservers give a new key.
_HASHED_INITIALIZER = ("uniform", -1e-4, 1e-4)


def _declared(initializer: Any, rows: int | None, width: int) -> Any:
    """One of Paddle's initializers, as the tuple that `Table` takes."""
    if not isinstance(initializer, initializers.Initializer):
        return initializer
    options = {name.lstrip("_"): value for name, value in vars(initializer).items()}
    kind = type(initializer)
    if kind is initializers.Constant:
        return "constant", options["value"]
    if kind is initializers.Uniform:
        return "uniform", options["low"], options["high"]
    if kind is initializers.Normal:
        return "normal", options["mean"], options["std_dev"]
    if kind is initializers.TruncatedNormal:
        mean, deviation = options["mean"], options["std_dev"]
        if (options.get("a", -2), options.get("b", 2)) == (-2, 2):
            return "truncated_normal", mean, deviation
    if kind in (initializers.XavierUniform, initializers.XavierNormal):
        if not (rows := options["fan_in"] or rows):
            raise BadInput(f"a hashed table has no count of rows, so {kind.__name__} needs fan_in")
        fans = rows + (options["fan_out"] or width)
        spread = options.get("gain", 1) * math.sqrt((6 if options["uniform"] else 2) / fans)
        return ("uniform", -spread, spread) if options["uniform"] else ("normal", 0, spread)
    raise BadInput(
        f"pservers cannot run this {kind.__name__} initializer; they have Constant, Uniform, "
        "Normal, XavierUniform, XavierNormal, and TruncatedNormal with its usual bounds"
    )


def _sizes(table: Table) -> str:
    rows, width = table.value.shape
    return f"{'hashed' if table.is_hashed else rows}, {width}"


class TableWeight(EagerParamBase):
    """Stands for a table among a model's parameters, and has no memory."""

    table: PaddleTable
    no_sync = True
    """So `paddle.DataParallel` neither broadcasts nor reduces it."""

    def _is_initialized(self) -> bool:
        """Paddle 2.6's `set_state_dict` would pass over it otherwise."""
        return True

    def initialize(self) -> None:
        """The pservers do."""

    def take_writes(self) -> None:
        """An initializer gives it memory. Before the job, that has the table's first values."""
        if not super()._is_initialized():
            return
        if self.table.replica is not None or self.table.is_hashed:
            raise BadInput(
                "a table on pservers was written in place, which they cannot see; give it an "
                "initializer or a file, or call set_value"
            )
        storage = self.get_tensor()
        self.table.assign(np.array(storage))
        storage._clear()

    def set_value(self, value: Any) -> None:
        self.take_writes()
        self.table.assign(np.array(to_array(value)))

    def numpy(self, *_: Any) -> NDArray[Any]:
        self.take_writes()
        return self.table.read()

    def cpu(self) -> Any:
        """A copy, which `paddle.save` asks for."""
        return paddle.Tensor(value=self.numpy(), place=CPU, zero_copy=True, name=self.name)

    def clear_gradient(self, set_to_zero: bool = True) -> None:
        """Either way it then has none, like any sparse weight."""
        self.table.clear_gradient()

    clear_grad = clear_gradient

    @property
    def grad(self) -> Any:
        """The rows that were looked up, so that a script can measure and clip them."""
        return self.table.script_gradient.get()

    @grad.setter
    def grad(self, value: Any) -> None:
        if value is None:
            self.table.clear_gradient()
        else:
            self.table.script_gradient.set(value)

    grad_ = grad

    def gradient(self) -> tuple[NDArray[Any], NDArray[Any]] | None:
        """Rows and their ids, as for Paddle's sparse gradient."""
        gradient = self.grad
        return None if gradient is None else (gradient.numpy(), gradient.ids.copy())

    def register_hook(self, hook: Any) -> Any:
        raise BadInput("a hook cannot reach the gradient of a table on pservers")

    def __deepcopy__(self, _: Any) -> Any:
        raise BadInput("the pservers hold this layer's table; copy or save its state_dict()")

    def __str__(self) -> str:
        return f"Parameter({self.table.value.dtype} [{_sizes(self.table)}], on pservers)"

    __repr__ = __str__


class _TableLayer(paddle.nn.Layer):
    def __init__(
        self,
        shape: tuple[int | None, int],
        padding_idx: int | None,
        weight_attr: Any,
        name: str | None,
        dtype: Any,
        initializer: Any,
        file: str | os.PathLike[str] | None,
        others: dict[str, Any],
    ) -> None:
        # Named as Paddle's layer is, since an optimizer's state goes by these names.
        paddle.nn.Layer.__init__(self, name_scope="embedding")
        dtype = type_name(dtype or paddle.get_default_dtype())
        if dtype not in ("float32", "float64"):
            raise BadInput(f"a table on pservers is float32 or float64, not {dtype}")
        if not all(size is None or 0 < size < 2**31 for size in shape):
            raise BadInput(f"a Paddle parameter's sizes are from 1 to 2^31 - 1, unlike {shape}")
        attribute = paddle.ParamAttr._to_attr(weight_attr)
        default = _HASHED_INITIALIZER if shape[0] is None else initializers.XavierUniform()
        initializer = initializer or attribute.initializer or default
        table = PaddleTable(shape, dtype, padding_idx, _declared(initializer, *shape), file, others)
        if table.has_own_optimizer and (attribute.regularizer or attribute.learning_rate != 1):
            raise BadInput(
                "a table's own optimizer has no use for the regularizer or the learning_rate of "
                "weight_attr; leave them out"
            )
        options = attribute._to_kwargs()
        options["name"] = options["name"] or f"{self.full_name()}.w_0"
        self.weight = TableWeight(list(table.value.shape), dtype, **options)
        self.weight.table = table
        self._half_type: str | None = None  # Of the rows that it gives.

    def _apply(self, func: Any, device: Any, dtype: Any, *more: Any) -> None:
        """A move to another device leaves it where it is, and one to 16 bits rounds its lookups."""
        if dtype is not None:
            if type_name(dtype) not in (self.weight.table.value.dtype, *HALF_TYPES):
                raise BadInput("a table on pservers keeps the dtype that it was made with")
            self._half_type = type_name(dtype) if type_name(dtype) in HALF_TYPES else None
        super()._apply(
            lambda tensor, *how: tensor if tensor is self.weight else func(tensor, *how),
            device,
            dtype,
            *more,
        )

    def _state_dict_impl(
        self,
        destination: Any = None,
        include_sublayers: bool = True,
        structured_name_prefix: str = "",
        include_non_persistable_buffer: bool = False,
        use_hook: bool = True,
        keep_vars: bool = True,
    ) -> Any:
        """Loading asks without hooks, and gets the weight to call `set_value` on."""
        prefix, is_for_a_graph = structured_name_prefix, include_non_persistable_buffer
        state = super()._state_dict_impl(
            destination, include_sublayers, prefix, is_for_a_graph, use_hook
        )
        if is_for_a_graph:
            return state
        name = f"{prefix}weight"
        if self.weight.table.is_hashed:
            self.weight.take_writes()
            del state[name]
            state.update(keyed_state(self.weight, name, is_fetched=use_hook))
        elif use_hook:
            state[name] = fetched(self.weight.numpy(), self.weight.name, self.weight.set_value)
        return state

    def add_rows(self, keys: Any, rows: Any) -> None:
        """Gives these keys of a hashed table these rows, and leaves its other keys as they are.

        Once the optimizer is wrapped, all trainers must call it.
        """
        self.weight.table.add_rows(to_array(keys), to_array(rows))

    def extra_repr(self) -> str:
        return f"{_sizes(self.weight.table)}, on pservers"


class Embedding(_TableLayer, paddle.nn.Embedding):
    """Like `paddle.nn.Embedding(sparse=True)`, but the table is never allocated on a trainer.

    Pservers fill it by `initializer` or that of `weight_attr`: one of Paddle's, or a tuple such as
    ("normal", mean, std). A `file`, .npy or safetensors, replaces that.
    With `num_embeddings=None` it is hashed, and any int64 is a key. Other arguments are the
    settings of docs/tables.md, such as `optimizer` and `evict_after`.
    """

    def __init__(
        self,
        num_embeddings: int | None,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        weight_attr: Any = None,
        name: str | None = None,
        dtype: Any = None,
        initializer: Any = None,
        file: str | os.PathLike[str] | None = None,
        **others: Any,
    ) -> None:
        shape = (num_embeddings, embedding_dim)
        super().__init__(shape, padding_idx, weight_attr, name, dtype, initializer, file, others)
        # For other code that knows Paddle's layer.
        self._num_embeddings, self._embedding_dim = self._size = self.weight.shape
        self._padding_idx, self._sparse = padding_idx, True

    def forward(self, x: Any) -> Any:
        return Started([Request(self, ids_of(x, "ids"))]).joined()


class EmbeddingBag(_TableLayer):
    """The sum, mean or maximum of the rows of each bag of ids, from a table like `Embedding`'s.

    A bag is a row of `x`, or a range of a flat `x` that starts at one of `offsets`. Padding is left
    out, and an empty bag gives zeros.
    """

    def __init__(
        self,
        num_embeddings: int | None,
        embedding_dim: int,
        *,
        mode: str = "mean",
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        weight_attr: Any = None,
        name: str | None = None,
        dtype: Any = None,
        initializer: Any = None,
        file: str | os.PathLike[str] | None = None,
        **others: Any,
    ) -> None:
        if mode not in _MODES:
            raise BadInput(f"mode must be 'sum', 'mean' or 'max', not {mode!r}")
        shape = (num_embeddings, embedding_dim)
        super().__init__(shape, padding_idx, weight_attr, name, dtype, initializer, file, others)
        self.mode, self.include_last_offset = mode, include_last_offset

    def forward(self, x: Any, offsets: Any = None, per_sample_weights: Any = None) -> Any:
        return Started([bags_of(self, x, offsets, per_sample_weights)]).joined()


def count_holders(model: Any) -> Counter[int]:
    """For the id of each parameter, how many layers have it."""
    layers = model.sublayers(include_self=True)
    return Counter(id(tensor) for layer in layers for tensor in layer.parameters(False))


def _converted(layer: Any) -> Embedding:
    weight = layer.weight
    is_lazy, is_half = not weight._is_initialized(), type_name(weight.dtype) in HALF_TYPES
    attribute = paddle.ParamAttr(
        name=weight.name,
        initializer=weight._init_func.func.__self__ if is_lazy else None,
        learning_rate=weight.optimize_attr["learning_rate"],
        regularizer=weight.regularizer,
        trainable=not weight.stop_gradient,
        need_clip=weight.need_clip,
    )
    remote = Embedding(
        weight.shape[0],
        weight.shape[1],
        layer._padding_idx,
        weight_attr=attribute,
        dtype="float32" if is_half else weight.dtype,
        max_norm=getattr(layer, "_max_norm", None),
        scale_grad_by_freq=getattr(layer, "_scale_grad_by_freq", None),
    )
    if not is_lazy:
        remote.weight.table.assign(widened(weight.numpy()))
    remote._half_type = type_name(weight.dtype) if is_half else None
    # The same dicts, so that the script's handles still remove its hooks.
    for key in [key for key in vars(layer) if "_hooks" in key]:
        setattr(remote, key, getattr(layer, key))
    remote.training = layer.training
    load_optimizer_state([(remote.weight, take_from(weight))])
    return remote


def convert_embeddings(model: _Model) -> _Model:
    """Replaces each `Embedding` that is sparse, or was made under `paddle.LazyGuard`, by ours.

    Call it before the optimizer is made. A table keeps its values, or if lazy its initializer.
    Returns the model, or its replacement if it is such a layer itself.
    """
    holders = count_holders(model)
    done: dict[int, Any] = {}

    def convert(layer: Any, name: str) -> Any:
        if id(layer) in done:
            return done[id(layer)]
        is_table = type(layer) is paddle.nn.Embedding
        if not (is_table and (layer._sparse or not layer.weight._is_initialized())):
            for child_name, child in layer._sub_layers.items():
                if child is not None:
                    layer._sub_layers[child_name] = convert(child, f"{name}{child_name}.")
            return layer
        if holders[id(layer.weight)] > 1:
            raise BadInput(f"{name}weight is tied to another layer, so trainers must hold it")
        with paddle.utils.unique_name.guard():  # Later layers keep the names they would have had.
            return done.setdefault(id(layer), _converted(layer))

    converted: _Model = convert(model, "")
    return converted
