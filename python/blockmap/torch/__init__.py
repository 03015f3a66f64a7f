"""Trains a PyTorch model on pservers. docs/frameworks.md is the manual."""

from .. import _job  # noqa: F401  # First, since it refuses a Python that is too old.
from . import _version  # noqa: F401  # Likewise for PyTorch.
from ._collection import EmbeddingBagCollection, EmbeddingCollection, prefetch
from ._embedding import Embedding, EmbeddingBag, convert_embeddings
from ._export import connect, load_export
from ._optimizer import DistributedOptimizer
from ._plain import restore_embeddings

__all__ = [
    "DistributedOptimizer",
    "Embedding",
    "EmbeddingBag",
    "EmbeddingBagCollection",
    "EmbeddingCollection",
    "connect",
    "convert_embeddings",
    "load_export",
    "prefetch",
    "restore_embeddings",
]
