"""Results as pages and pictures. A view takes only data, never a network.

Each call here returns a `View`, which shows itself in a notebook and saves as HTML, PNG or SVG.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mirada.views.view import View

if TYPE_CHECKING:
    from mirada.views.attention_view import attention
    from mirada.views.heatmap_view import heatmap
    from mirada.views.positions_view import positions
    from mirada.views.tokens_view import tokens

__all__ = ["View", "attention", "heatmap", "positions", "tokens"]


def __getattr__(name: str) -> Any:
    """Some views need PyTorch, and the others shouldn't wait for it."""
    if name not in __all__:
        raise AttributeError(f"module 'mirada.views' has no attribute {name!r}")
    return getattr(import_module(f"mirada.views.{name}_view"), name)


def __dir__() -> list[str]:
    return __all__
