"""The tour runs from top to bottom in a real kernel. Its cells assert the answers that its text gives."""

from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError

from mirada.checkpoints.hub import UnreachableError

TOUR = Path(__file__).parent.parent / "docs" / "tour.ipynb"


def test_the_tour_runs_and_shows_its_views(tmp_path):
    notebook = nbformat.read(TOUR, as_version=4)
    try:
        NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    except CellExecutionError as error:
        if error.ename == UnreachableError.__name__:
            pytest.skip(error.evalue)
        raise
    pages = [
        output.get("data", {}).get("text/html", "") for cell in notebook.cells for output in cell.get("outputs", [])
    ]
    assert sum(page.startswith("<iframe") for page in pages) == 9
