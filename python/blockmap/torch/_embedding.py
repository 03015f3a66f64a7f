"""Embedding modules whose tables only the pservers hold."""

from __future__ import annotations

import dataclasses
import os
from collections import Counter
from copy import deepcopy
from typing import Any, TypeVar

import torch

from .._errors import BadInput
from .._job.exported_state import KEYS, state_in, take_from
from .._job.replica import load_optimizer_state
from .._job.served import Rows
from .._job.table import check_is_whole
from . import _torchrec
from ._lookup import Request, start
from ._placeholder import with_memory
from ._references import find_views, take_over
from ._table import TorchTable
from ._tensors import served_type, to_array
from ._torchrec_optimizers import take_optimizer_in_backward
from ._weight_placeholder import TableWeight

_Model = TypeVar("_Model", bound=torch.nn.Module)
_OPTIONS = ("max_norm", "norm_type", "scale_grad_by_freq")


class TableModule(torch.nn.Module):
    """Its subclasses are PyTorch's own modules too, whose constructors would allocate it all."""

    weight: TableWeight
    max_norm, norm_type, scale_grad_by_freq, sparse = None, 2.0, False, True

    def _make_table(
        self,
        shape: tuple[int | None, int],
        padding_idx: int | None,
        dtype: torch.dtype | None,
        initializer: tuple[Any, ...],
        file: str | os.PathLike[str] | None,
        others: dict[str, Any],
    ) -> None:
        dtype = dtype or torch.get_default_dtype()
        self.table = TorchTable(shape, served_type(dtype), padding_idx, initializer, file, others)
        self.table.is_sparse = bool(others.get("sparse"))
        device = torch.empty(0, device=others.get("device")).device
        device = torch.device("cpu") if device.type == "meta" else device
        self._parameters["weight"] = TableWeight.of(self.table, dtype, device, requires_grad=True)
        self.num_embeddings, self.embedding_dim = shape
        self.padding_idx = self.table.padding_idx

    def register_parameter(self, name: str, param: Any) -> None:
        if name == "weight" and name in self._parameters and param is not self.weight:
            raise BadInput(
                "a table on pservers keeps its weight; give it values with weight.copy_()"
            )
        super().register_parameter(name, param)

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        """The rows stay on the pservers, and lookups give them the new type."""
        weight = self.weight
        moved = fn(torch.empty(0, dtype=weight.dtype, device=weight.device))
        if moved.dtype != weight.dtype:
            if self.table.replica is not None:
                raise BadInput("give the model its types before the optimizer is wrapped")
            self.table.value = dataclasses.replace(self.table.value, dtype=served_type(moved.dtype))
        weight.move(moved.dtype, weight.device if moved.is_meta else moved.device)
        if (gradient := self.table.script_gradient.rows) is not None:
            gradient.move_to(weight.device)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        name = prefix + "weight"
        if self.table.is_hashed:
            destination[name + KEYS], destination[name] = map(
                torch.from_numpy, self.table.read_keyed()
            )
        else:
            destination[name] = self.table.lend_values(self.weight.device)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *others: Any) -> None:
        for hook in self._load_state_dict_pre_hooks.values():
            hook(state_dict, prefix, *others)
        name, missing_keys = prefix + "weight", others[2]
        check_is_whole(state_dict, "what is loaded")
        if name not in state_dict:
            missing_keys.append(name)
            return
        values = to_array(with_memory(state_dict[name]))
        has_keys = self.table.is_hashed and name + KEYS in state_dict
        self.table.assign(
            Rows(to_array(state_dict[name + KEYS]), values) if has_keys else values, is_lent=True
        )
        load_optimizer_state([(self.weight, state_in(state_dict, name, to_array))])

    def add_rows(self, keys: torch.Tensor, rows: torch.Tensor) -> None:
        """Gives these keys of a hashed table these rows, and leaves its other keys as they are.

        Once the optimizer is wrapped, all trainers must call it.
        """
        self.table.add_rows(to_array(torch.as_tensor(keys)), to_array(torch.as_tensor(rows)))

    def __getstate__(self) -> Any:
        if self.table.replica is not None:
            raise BadInput("the pservers hold this module's table; copy or save its state_dict()")
        return super().__getstate__()

    def __deepcopy__(self, memo: Any) -> Any:
        """Once the pservers hold the table, the copy is PyTorch's own module with its values."""
        kind: Any = type(self)
        if self.table.replica is not None and kind in (Embedding, EmbeddingBag):
            kind = torch.nn.Embedding if kind is Embedding else torch.nn.EmbeddingBag
            state = super().__getstate__() | {name: getattr(self, name) for name in _OPTIONS}
            state["sparse"] = state.get("mode") != "max"  # PyTorch has no sparse gradient of it.
            del state["table"]
        else:
            state = self.__getstate__()
        made = memo[id(self)] = kind.__new__(kind)
        made.__setstate__(deepcopy(state, memo))
        return made

    def extra_repr(self) -> str:
        return f"{self.num_embeddings or 'hashed'}, {self.embedding_dim}, on pservers"


class Embedding(TableModule, torch.nn.Embedding):
    """A `torch.nn.Embedding` whose table is never allocated on a trainer.

    Pservers fill it by `initializer`: ("normal", mean, std), ("truncated_normal", mean, std),
    ("uniform", min, max) or ("constant", value). A `file`, .npy or safetensors, replaces that.
    With `num_embeddings=None` it is hashed, and any int64 is a key. Other arguments are the
    settings of docs/tables.md, such as `optimizer` and `evict_after`.
    """

    def __init__(
        self,
        num_embeddings: int | None,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        dtype: torch.dtype | None = None,
        initializer: tuple[Any, ...] = ("normal", 0, 1),
        file: str | os.PathLike[str] | None = None,
        **others: Any,
    ) -> None:
        torch.nn.Module.__init__(self)
        shape = num_embeddings, embedding_dim
        self._make_table(shape, padding_idx, dtype, initializer, file, others)

    @classmethod
    def from_pretrained(cls, embeddings: torch.Tensor, freeze: bool = True, **others: Any) -> Any:
        return _holding(
            cls(*embeddings.shape, dtype=embeddings.dtype, **others), embeddings, freeze
        )

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return start([Request(self, input)]).joined()


class EmbeddingBag(TableModule, torch.nn.EmbeddingBag):
    """A `torch.nn.EmbeddingBag` with a table like that of `Embedding`."""

    def __init__(
        self,
        num_embeddings: int | None,
        embedding_dim: int,
        *,
        mode: str = "mean",
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        dtype: torch.dtype | None = None,
        initializer: tuple[Any, ...] = ("normal", 0, 1),
        file: str | os.PathLike[str] | None = None,
        **others: Any,
    ) -> None:
        torch.nn.Module.__init__(self)
        shape = num_embeddings, embedding_dim
        self._make_table(shape, padding_idx, dtype, initializer, file, others)
        self.mode, self.include_last_offset = mode, include_last_offset

    @classmethod
    def from_pretrained(cls, embeddings: torch.Tensor, freeze: bool = True, **others: Any) -> Any:
        return _holding(
            cls(*embeddings.shape, dtype=embeddings.dtype, **others), embeddings, freeze
        )

    def forward(
        self,
        input: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        return start([Request(self, input, offsets, per_sample_weights)]).joined()


def _holding(module: TableModule, values: torch.Tensor, is_frozen: bool) -> TableModule:
    module.weight.requires_grad_(not is_frozen)
    if not values.is_meta:
        module.weight.move(module.weight.dtype, values.device)
        module.table.assign(to_array(values), is_lent=True)
    return module


def _convert(module: Any, initializer: tuple[Any, ...], views: list[torch.Tensor]) -> None:
    """In place, so that it keeps its hooks and attributes, and whoever holds it gets the table."""
    weight, kind = module.weight, Embedding if type(module) is torch.nn.Embedding else EmbeddingBag
    options = {name: getattr(module, name) for name in ("max_norm", "scale_grad_by_freq", "sparse")}
    options["device"] = weight.device
    TableModule._make_table(
        module, tuple(weight.shape), module.padding_idx, weight.dtype, initializer, None, options
    )
    module.__class__, module.table.is_converted = kind, True
    _holding(module, weight, not weight.requires_grad)
    # The same dicts, so that the handles of the hooks still remove them.
    gradient = module.table.script_gradient
    gradient.hooks = weight._backward_hooks or gradient.hooks
    gradient.hooks_after = weight._post_accumulate_grad_hooks or gradient.hooks_after
    state = take_from(weight)
    module._parameters["weight"] = take_over(weight, module.weight, views)
    load_optimizer_state([(module.weight, state)])


def count_holders(model: torch.nn.Module) -> Counter[int]:
    """For the id of each parameter, how many modules have it."""
    return Counter(id(p) for each in model.modules() for p in each.parameters(recurse=False))


def convert_embeddings(model: _Model, initializer: tuple[Any, ...] = ("normal", 0, 1)) -> _Model:
    """Makes each `Embedding` and `EmbeddingBag` that is sparse or on the meta device one of ours.

    Call it before the optimizer is made. A table keeps its values, or on the meta device gets those
    of `initializer`. So do all tables of TorchRec's `EmbeddingBagCollection` and
    `EmbeddingCollection`, which on the meta device get the values that their configuration names.
    Returns the model.
    """
    holders = count_holders(model)
    collections = _torchrec.find_collections(model)
    configs = {
        module: config for each in collections for module, config in _torchrec.tables_of(each)
    }
    chosen = {
        f"{name}.weight".lstrip("."): module
        for name, module in model.named_modules()
        if type(module) in (torch.nn.Embedding, torch.nn.EmbeddingBag)
        and (module.sparse or module.weight.is_meta or module in configs)
    }
    for shown, module in chosen.items():
        if holders[id(module.weight)] > 1:
            raise BadInput(f"{shown} is tied to another module, so trainers must hold it")
        if module._parameters.keys() != {"weight"} or module._buffers:
            raise BadInput(f"{shown} is pruned or computed from others, so trainers must hold it")
    views = find_views({shown: module.weight for shown, module in chosen.items()})
    for shown, module in chosen.items():
        is_blank = module.weight.is_meta
        settings = take_optimizer_in_backward(shown, module.weight)
        _convert(module, initializer, views[shown])
        module.table.settings |= settings
        module.table.expects_one_pass = bool(settings)
        if is_blank and module in configs:
            with torch.no_grad():
                configs[module].init_fn(module.weight)
    for each in collections:
        _torchrec.take_over_lookups(each)
    return model
