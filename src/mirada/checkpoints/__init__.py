"""Hugging Face folders to networks, and back."""

from mirada.checkpoints.checkpoint import Checkpoint

__all__ = ["Checkpoint"]
