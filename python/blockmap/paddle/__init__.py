"""Trains a Paddle model on pservers. docs/paddle.md is the manual."""

from ._collection import EmbeddingBagCollection, EmbeddingCollection, prefetch
from ._embedding import Embedding, EmbeddingBag, convert_embeddings
from ._executor import DistributedExecutor
from ._export import connect, load_export
from ._optimizer import DistributedOptimizer

__all__ = [
    "DistributedExecutor",
    "DistributedOptimizer",
    "Embedding",
    "EmbeddingBag",
    "EmbeddingBagCollection",
    "EmbeddingCollection",
    "connect",
    "convert_embeddings",
    "load_export",
    "prefetch",
]
