"""Mirada: one readable Transformer that runs Hugging Face checkpoints fast on a CPU."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mirada.errors import CheckpointError, ContextLengthError, InputError, MiradaError, ResourceError, TrainingError

if TYPE_CHECKING:
    from mirada import nn, views
    from mirada.comparing.result import Comparison
    from mirada.comparing.run import compare
    from mirada.model import Model, load
    from mirada.retrieval.indexing import index
    from mirada.retrieval.searching import Hit, Index, SourcedAnswer
    from mirada.tasks.results import Answer, Box, Entity, Generation, Label, Ranked, Reply, ToolCall
    from mirada.training.run import Trained, train

__version__ = "0.3.0"
__all__ = [
    "Answer",
    "Box",
    "CheckpointError",
    "Comparison",
    "ContextLengthError",
    "Entity",
    "Generation",
    "Hit",
    "Index",
    "InputError",
    "Label",
    "MiradaError",
    "Model",
    "Ranked",
    "Reply",
    "ResourceError",
    "SourcedAnswer",
    "ToolCall",
    "Trained",
    "TrainingError",
    "compare",
    "index",
    "load",
    "nn",
    "train",
    "views",
]


def __getattr__(name: str) -> Any:
    """PyTorch takes over a second to import, so it waits until something needs it."""
    if name in ("nn", "views"):
        return import_module(f"mirada.{name}")
    if name in ("train", "Trained"):
        return getattr(import_module("mirada.training.run"), name)
    if name in ("compare", "Comparison"):
        return getattr(import_module("mirada.comparing.run"), name)
    if name in ("index", "Index", "Hit", "SourcedAnswer"):
        return getattr(import_module("mirada.retrieval." + ("indexing" if name == "index" else "searching")), name)
    if name in __all__:
        return getattr(import_module("mirada.model" if name in ("Model", "load") else "mirada.tasks.results"), name)
    raise AttributeError(f"module 'mirada' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
