"""Any matrix as a heat map."""

from typing import TYPE_CHECKING, Any

from mirada.errors import InputError
from mirada.views.arrays import checked_array, checked_labels, packed
from mirada.views.view import View

if TYPE_CHECKING:
    from mirada.views.plots import Plot

MOST_CELLS = 2048 * 2048


class Heatmap(View):
    tabs = ("heatmap",)

    def __init__(self, matrix: Any, labels: Any, columns: Any, title: str) -> None:
        self.matrix, self.title = checked_array(matrix, "The matrix", range(2, 3), "[row, column]"), str(title)
        if self.matrix.size > MOST_CELLS:
            raise InputError(f"A heat map has at most {MOST_CELLS:,} cells, and this has {self.matrix.size:,}")
        height, width = self.matrix.shape
        self.rows = checked_labels(labels, height, "rows")
        self.columns = self.rows if columns is None and height == width else checked_labels(columns, width, "columns")

    def sections(self) -> dict[str, Any]:
        return {"heatmap": {"values": packed(self.matrix), "rows": self.rows, "columns": self.columns}}

    def draw(self, plot: "Plot") -> None:
        plot.heatmap(self.matrix, self.rows, self.columns, title=self.title)


def heatmap(matrix: Any, labels: Any = None, columns: Any = None, *, title: str = "") -> Heatmap:
    """`labels` name the rows, and the columns too if the matrix is square. Cells that aren't finite stay blank."""
    return Heatmap(matrix, labels, columns, title)
