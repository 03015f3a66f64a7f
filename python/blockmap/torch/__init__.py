"""Trains a PyTorch model on pservers. docs/frameworks.md is the manual."""

from .. import _job  # noqa: F401  # First, since it refuses a Python that is too old.
from ._embedding import Embedding, EmbeddingBag, convert_embeddings
from ._export import load_export
from ._optimizer import DistributedOptimizer

__all__ = ["DistributedOptimizer", "Embedding", "EmbeddingBag", "convert_embeddings", "load_export"]
