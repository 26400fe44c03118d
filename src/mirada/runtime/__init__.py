"""A network with its weights in place: on the CPU kernels, or on PyTorch."""

from mirada.runtime.engine import Engine

__all__ = ["Engine"]
