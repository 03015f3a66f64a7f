"""TorchRec's collections, with their tables on pservers. Only the script imports TorchRec."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator
from typing import Any

import torch

from .._errors import BadInput
from ._lookup import Request, needs_no_call, start

_MODULES = "torchrec.modules.embedding_modules"
# For each optimizer that a table can have as its own: our names for its arguments.
_OWN_OPTIMIZERS = {
    "SGD": ("sgd", {}),
    "Adagrad": ("adagrad", {"eps": "epsilon", "initial_accumulator_value": "initial_accumulator"}),
    "Adam": ("adam", {"eps": "epsilon"}),
}
_FBGEMM_DEFAULTS = {"lr": 0.01, "eps": 1e-8, "betas": (0.9, 0.999)}
_NO_EFFECT = ("lr", "betas", "foreach", "fused", "capturable", "differentiable")


def _torchrec(name: str) -> Any:
    return getattr(sys.modules[_MODULES], name)


def _by_feature(features: Any) -> tuple[Any, Any]:
    """TorchRec also takes a TensorDict."""
    features = _torchrec("maybe_td_to_kjt")(features, None)
    return features, features.to_dict()


def _pool(self: Any, features: Any) -> Any:
    if not all(map(needs_no_call, self.embedding_bags.values())):
        return type(self).__base__.forward(self, features)  # type: ignore[union-attr]
    features, jagged = _by_feature(features)
    requests, names = [], []
    for bag, config in zip(self.embedding_bags.values(), self.embedding_bag_configs(), strict=True):
        for name in config.feature_names:
            weights = jagged[name].weights() if self.is_weighted() else None
            requests.append(Request(bag, jagged[name].values(), jagged[name].offsets(), weights))
            names.append(name)
    if (inverse := features.inverse_indices_or_none()) is None:
        values = start(requests).joined()
    else:  # Each feature has its own distinct bags, and these say which one a sample has.
        picks = dict(zip(*inverse, strict=True))
        pairs = zip(names, start(requests).results(), strict=True)
        values = torch.cat([bags.float().index_select(0, picks[name]) for name, bags in pairs], 1)
    return _torchrec("KeyedTensor")(
        self._embedding_names, self._lengths_per_embedding, values.float()
    )


def _look_up(self: Any, features: Any) -> Any:
    if not all(map(needs_no_call, self.embeddings.values())):
        return type(self).__base__.forward(self, features)  # type: ignore[union-attr]
    jagged = _by_feature(features)[1]
    tables = zip(self.embeddings.values(), self.embedding_configs(), strict=True)
    wanted = [(table, jagged[name]) for table, config in tables for name in config.feature_names]
    rows = start([Request(table, each.values()) for table, each in wanted]).results()
    names = [name for of_table in self.embedding_names_by_table() for name in of_table]
    return {
        name: _torchrec("JaggedTensor")(
            values.float(), each.values() if self.need_indices() else None, each.lengths()
        )
        for name, values, (_, each) in zip(names, rows, wanted, strict=True)
    }


def _reduce(self: Any, _protocol: int) -> Any:
    """Pickle cannot find the class by its name."""
    return _blank, (type(self).__base__,), self.__getstate__()


def _blank(base: type) -> Any:
    return object.__new__(_converted_class(base))


@functools.cache
def _converted_class(base: type) -> type:
    forward = _pool if issubclass(base, _torchrec("EmbeddingBagCollection")) else _look_up
    return type(base.__name__, (base,), {"forward": forward, "__reduce_ex__": _reduce})


def find_collections(model: torch.nn.Module) -> list[Any]:
    if _MODULES not in sys.modules:
        return []
    kinds = _torchrec("EmbeddingBagCollection"), _torchrec("EmbeddingCollection")
    return [each for each in model.modules() if isinstance(each, kinds)]


def tables_of(collection: Any) -> Iterator[tuple[Any, Any]]:
    """Each module with its configuration."""
    if isinstance(collection, _torchrec("EmbeddingBagCollection")):
        return zip(
            collection.embedding_bags.values(), collection.embedding_bag_configs(), strict=True
        )
    return zip(collection.embeddings.values(), collection.embedding_configs(), strict=True)


def take_over_lookups(collection: Any) -> None:
    """A subclass with a `forward` of its own goes on calling each table."""
    kinds = _torchrec("EmbeddingBagCollection"), _torchrec("EmbeddingCollection")
    if any(type(collection).forward is kind.forward for kind in kinds):
        collection.__class__ = _converted_class(collection.__class__)
    if collection.device is not None and torch.device(collection.device).type == "meta":
        collection._device = torch.device("cpu")


def take_optimizer_in_backward(name: str, weight: Any) -> dict[str, Any]:
    """The settings of a table's own optimizer, for what `apply_optimizer_in_backward` gave it."""
    optimizers = vars(weight).get("_in_backward_optimizers", [])
    if not optimizers:
        return {}
    kind = type(optimizers[0]).__name__
    if groups := vars(optimizers[0]).get("param_groups"):
        options = groups[0]
    else:  # TorchRec's own classes only hold arguments for FBGEMM.
        options = _FBGEMM_DEFAULTS | weight._optimizer_kwargs[0]
    ours, names = _OWN_OPTIMIZERS.get(kind, (None, {}))
    unused = {"params", *names, *_NO_EFFECT, *(["eps"] if ours == "sgd" else [])}
    others = [key for key in options.keys() - unused if options[key]]
    if ours is None or others or len(optimizers) > 1:
        shown = f"{kind} with {min(others)}" if ours and others else kind
        raise BadInput(
            f"the pservers cannot run the {shown} that {name!r} has in its backward pass; use a "
            "plain SGD, Adagrad or Adam there, or give the table to the optimizer that you wrap"
        )
    settings = {"optimizer": ours, "learning_rate": float(options["lr"])}
    settings |= {own: options[theirs] for theirs, own in names.items() if theirs in options}
    if ours == "adam":
        settings["beta1"], settings["beta2"] = options["betas"]
    handles = sys.modules["torch.distributed.optim.apply_optimizer_in_backward"]
    for handle in handles.param_to_optim_hook_handle_map.pop(weight, []):
        handle.remove()
    del weight._in_backward_optimizers
    return settings
