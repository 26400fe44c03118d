"""`compare`: run an experiment by its name, and keep its table and its plot."""

import inspect
import os
from importlib import import_module
from pathlib import Path
from typing import Any

from mirada.comparing.result import Comparison, free_paths
from mirada.errors import InputError
from mirada.training.settings import flag

EXPERIMENTS = ("cost", "quality")  # each is a module, with a function of its own name


def compare(
    experiment: str,
    data: str | os.PathLike[str] | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    **options: Any,
) -> Comparison:
    """Measure the `cost` of each kind of attention, or the `quality` of translation with and without it.

    The options are the flags of `mirada compare`. The result prints as tables, and `out` is a folder to save it in.
    """
    if experiment not in EXPERIMENTS:
        raise InputError(f"There is no experiment {experiment!r}; choose from {', '.join(EXPERIMENTS)}")
    if out is not None:
        free_paths(Path(out).expanduser(), experiment, overwrite)
    function = getattr(import_module(f"mirada.comparing.{experiment}"), experiment)
    given = {name: value for name, value in {"data": data, **options}.items() if value is not None}
    known = inspect.signature(function).parameters
    if "options" not in known and (strange := given.keys() - known):
        raise InputError(f"The experiment {experiment} takes no {flag(min(strange))}")
    result = function(**given)
    if out is not None:
        result.save(out, overwrite=overwrite)
    return result
