"""TorchRec's collections, with their tables on pservers. Only the script imports TorchRec."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator
from typing import Any

import torch

from ._lookup import Request, needs_no_call, start

_MODULES = "torchrec.modules.embedding_modules"


def _torchrec(name: str) -> Any:
    return getattr(sys.modules[_MODULES], name)


def _by_feature(features: Any) -> tuple[Any, Any]:
    """TorchRec also takes a TensorDict."""
    features = _torchrec("maybe_td_to_kjt")(features, None)
    return features, features.to_dict()


def _pool(self: Any, features: Any) -> Any:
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


def _forward(collection: Any, features: Any) -> Any:
    if isinstance(features, torch.fx.Proxy):  # TorchRec's pipelines trace the model.
        path = features.tracer.path_of_module(collection)
        return features.tracer.create_proxy("call_module", path, (features,), {})
    is_pooled = isinstance(collection, _torchrec("EmbeddingBagCollection"))
    if not all(needs_no_call(table) for table, _ in tables_of(collection)):
        return type(collection).forward(collection, features)
    return _pool(collection, features) if is_pooled else _look_up(collection, features)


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
        # It keeps its class, by which TorchRec's quantization finds it.
        collection.forward = functools.partial(_forward, collection)
    if collection.device is not None and torch.device(collection.device).type == "meta":
        collection._device = torch.device("cpu")


def give_lookups_back(collection: Any) -> None:
    if getattr(vars(collection).get("forward"), "func", None) is _forward:
        del collection.forward
