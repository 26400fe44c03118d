"""Keeps activations of one pass. It is made of the same hooks that users have, so it sees what the model computes."""

from collections.abc import Collection, Iterable, Mapping
from functools import partial

import numpy as np
from torch import Tensor

from mirada.engine.hooks import hooked
from mirada.engine.runner import EncoderInput
from mirada.tasks.loaded import LoadedModel


def record_activations(
    model: LoadedModel, sequence: EncoderInput, points: Iterable[str], off: Mapping[str, Collection[int]]
) -> dict[str, np.ndarray]:
    """The rows [token, width] at each hook point. `off` has the heads to zero, by the path of their attention."""
    seen: dict[str, np.ndarray] = {}

    def keep(point: str, x: Tensor) -> None:
        seen[point] = x.float().cpu().numpy()

    def switch_off(path: str, x: Tensor) -> None:
        x.unflatten(1, (model.network.get_submodule(path).config.heads, -1))[:, list(off[path])] = 0

    functions = {point: partial(keep, point) for point in points} | {path: partial(switch_off, path) for path in off}
    with hooked(model.weights, dict(functions)):
        next(model.scheduler.encode([sequence]))
    return seen
