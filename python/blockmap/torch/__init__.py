"""Trains a PyTorch model on pservers. docs/frameworks.md is the manual."""

from .. import _job  # noqa: F401  # First, since it refuses a Python that is too old.
from . import _version  # noqa: F401  # Likewise for PyTorch.
from ._collection import EmbeddingBagCollection, EmbeddingCollection, prefetch
from ._embedding import Embedding, EmbeddingBag, convert_embeddings
from ._export import load_export
from ._optimizer import DistributedOptimizer

__all__ = [
    "DistributedOptimizer",
    "Embedding",
    "EmbeddingBag",
    "EmbeddingBagCollection",
    "EmbeddingCollection",
    "convert_embeddings",
    "load_export",
    "prefetch",
]
