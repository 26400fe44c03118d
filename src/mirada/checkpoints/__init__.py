"""Hugging Face folders to networks, and back."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mirada.checkpoints.checkpoint import Checkpoint

__all__ = ["Checkpoint"]


def __getattr__(name: str) -> Any:
    """So that `hub` can find a tokenizer without PyTorch."""
    if name not in __all__:
        raise AttributeError(f"module 'mirada.checkpoints' has no attribute {name!r}")
    return import_module("mirada.checkpoints.checkpoint").Checkpoint
