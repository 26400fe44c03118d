"""Only a model that can't be reached skips a test. Any other fault in a download fails it."""

from contextlib import contextmanager

import pytest

from mirada.checkpoints.hub import UnreachableError


@contextmanager
def skip_if_unreachable(name):
    try:
        yield
    except UnreachableError as error:
        pytest.skip(f"{name} can't be reached: {error}")
