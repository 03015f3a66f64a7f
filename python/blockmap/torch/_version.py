"""Refuses a PyTorch that is too old."""

import torch

if torch.__version__ < "2.3":
    raise ImportError(f"blockmap needs PyTorch 2.3 or later, and this is {torch.__version__}")
