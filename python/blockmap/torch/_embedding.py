"""Embedding modules whose tables only the pservers hold."""

from __future__ import annotations

import os
from collections import Counter
from typing import Any, TypeVar

import numpy as np
import torch
from torch.nn import functional

from .._errors import BadInput
from .._job.exported_state import KEYS, state_in, take_from
from .._job.replica import load_optimizer_state
from .._job.served import Rows
from .._job.table import Table, check_is_whole
from ._placeholder import make_weight
from ._tensors import to_array, type_name

_Model = TypeVar("_Model", bound=torch.nn.Module)


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _weight: torch.Tensor, ids: torch.Tensor, table: Table) -> Any:
        ctx.table, ctx.ids = table, np.array(to_array(ids), "int64").reshape(-1)
        rows = table.look_up(ctx.ids).reshape(*ids.shape, table.value.shape[1])
        return torch.from_numpy(rows).to(ids.device)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[None, None, None]:
        # A copy, since autograd may go on to add to the tensor.
        rows = np.array(to_array(gradient.reshape(-1, gradient.shape[-1])), order="C")
        ctx.table.add_gradient(ctx.ids, rows)
        return None, None, None


class TableModule(torch.nn.Module):
    def __init__(
        self,
        num_embeddings: int | None,
        embedding_dim: int,
        padding_idx: int | None,
        dtype: torch.dtype | None,
        initializer: tuple[Any, ...],
        file: str | os.PathLike[str] | None,
        others: dict[str, Any],
    ) -> None:
        super().__init__()
        shape = (num_embeddings, embedding_dim)
        dtype = dtype or torch.get_default_dtype()
        self.table = Table(shape, type_name(dtype), padding_idx, initializer, file, others)
        self.weight = make_weight(self.table, dtype)
        self.num_embeddings, self.embedding_dim = shape
        self.padding_idx = self.table.padding_idx

    def register_parameter(self, name: str, param: Any) -> None:
        if name == "weight" and name in self._parameters and param is not self.weight:
            raise BadInput(
                "a table on pservers keeps its weight; give it values with weight.copy_()"
            )
        super().register_parameter(name, param)

    @torch.compiler.disable
    def _rows(self, ids: torch.Tensor) -> torch.Tensor:
        if ids.dtype not in (torch.int32, torch.int64):
            raise BadInput(f"ids must be int32 or int64, not {type_name(ids.dtype)}")
        rows: torch.Tensor = _Lookup.apply(self.weight, ids, self.table)
        return rows

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        """A move to another device leaves it where it is. A change of type is followed."""
        dtype = fn(torch.empty(0, dtype=self.weight.dtype)).dtype
        if dtype != self.weight.dtype:
            if self.table.replica is not None:
                raise BadInput("give the model its types before the optimizer is wrapped")
            self.weight.change_type(dtype)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        name = prefix + "weight"
        if self.table.is_hashed:
            destination[name + KEYS], destination[name] = map(
                torch.from_numpy, self.table.read_keyed()
            )
        else:
            destination[name] = torch.from_numpy(self.table.read())

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, _: Any, __: bool, missing_keys: list[str], *___: Any
    ) -> None:
        name = prefix + "weight"
        check_is_whole(state_dict, "what is loaded")
        if name not in state_dict:
            missing_keys.append(name)
            return
        values = to_array(state_dict[name])
        has_keys = self.table.is_hashed and name + KEYS in state_dict
        self.table.assign(Rows(to_array(state_dict[name + KEYS]), values) if has_keys else values)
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

    def extra_repr(self) -> str:
        return f"{self.num_embeddings or 'hashed'}, {self.embedding_dim}, on pservers"


class Embedding(TableModule):
    """Like `torch.nn.Embedding`, but the table is never allocated on a trainer.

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
        super().__init__(
            num_embeddings, embedding_dim, padding_idx, dtype, initializer, file, others
        )

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return self._rows(input)


class EmbeddingBag(TableModule):
    """Like `torch.nn.EmbeddingBag`, with a table like that of `Embedding`."""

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
        super().__init__(
            num_embeddings, embedding_dim, padding_idx, dtype, initializer, file, others
        )
        self.mode, self.include_last_offset = mode, include_last_offset

    def forward(
        self,
        input: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        # PyTorch's own bags, over a table with a row for each id given.
        ids = input.reshape(-1)
        places = torch.arange(len(ids), dtype=input.dtype, device=input.device)
        padding = None
        if self.padding_idx is not None and (is_padding := ids == self.padding_idx).any():
            padding = int(places[is_padding][0])
            places[is_padding] = padding
        return functional.embedding_bag(
            places.reshape(input.shape),
            self._rows(ids),
            offsets,
            mode=self.mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
            padding_idx=padding,
        )


def _converted(module: Any, initializer: tuple[Any, ...]) -> TableModule:
    names = ["padding_idx", "max_norm", "scale_grad_by_freq"]
    is_bag = type(module) is torch.nn.EmbeddingBag
    if is_bag:
        names += ["mode", "include_last_offset"]
    remote = (EmbeddingBag if is_bag else Embedding)(
        module.num_embeddings,
        module.embedding_dim,
        dtype=module.weight.dtype,
        initializer=initializer,
        **{name: getattr(module, name) for name in names},
    )
    remote.weight.requires_grad_(module.weight.requires_grad)
    if not module.weight.is_meta:
        remote.table.assign(to_array(module.weight))
    load_optimizer_state([(remote.weight, take_from(module.weight))])
    return remote


def count_holders(model: torch.nn.Module) -> Counter[int]:
    """For the id of each parameter, how many modules have it."""
    return Counter(id(p) for each in model.modules() for p in each.parameters(recurse=False))


def convert_embeddings(model: _Model, initializer: tuple[Any, ...] = ("normal", 0, 1)) -> _Model:
    """Replaces each `Embedding` and `EmbeddingBag` that is sparse or on the meta device by ours.

    Call it before the optimizer is made. A table keeps its values, or on the meta device gets those
    of `initializer`. Returns the model, or its replacement if it is such a module itself.
    """
    holders = count_holders(model)
    done: dict[int, Any] = {}

    def convert(module: Any, name: str) -> Any:
        if id(module) in done:
            return done[id(module)]
        is_table = type(module) in (torch.nn.Embedding, torch.nn.EmbeddingBag)
        if not (is_table and (module.sparse or module.weight.is_meta)):
            for child_name, child in module._modules.items():
                if child is not None:
                    module._modules[child_name] = convert(child, f"{name}{child_name}.")
            return module
        if holders[id(module.weight)] > 1:
            raise BadInput(f"{name}weight is tied to another module, so trainers must hold it")
        return done.setdefault(id(module), _converted(module, initializer))

    converted: _Model = convert(model, "")
    return converted
