"""Results as pages and pictures. A view takes only data, never a network.

Each call here returns a `View`, which shows itself in a notebook and saves as HTML, PNG or SVG.
"""

from mirada.views.attention_view import attention
from mirada.views.heatmap_view import heatmap
from mirada.views.positions_view import positions
from mirada.views.tokens_view import tokens
from mirada.views.view import View

__all__ = ["View", "attention", "heatmap", "positions", "tokens"]
