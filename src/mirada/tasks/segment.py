"""A label for each pixel of a picture, from a head that scores each of its patches."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mirada.machine import require_memory
from mirada.tasks import pictures
from mirada.tasks.loaded import LoadedModel


def segment(model: LoadedModel, sources: list[Any]) -> list[np.ndarray]:
    return [_labelled(model, *pictures.prepared(model, source)) for source in sources]


def stretched(scores: Tensor, pixels: Any, patch: int, size: tuple[int, ...]) -> Tensor:
    """The scores [token, label] of a picture [channel, y, x] -> [label, y, x], of any `size`."""
    grid = scores[1:].T.unflatten(1, [side // patch for side in pixels.shape[1:]])
    return F.interpolate(grid[None], size, mode="bilinear")[0]


def _labelled(model: LoadedModel, pixels: Tensor, size: tuple[int, int]) -> np.ndarray:
    width, height = size
    require_memory(4 * width * height * (len(model.labels) + 3), "The picture's scores", "make it smaller")
    scores = model.runner.apply(model.heads["patches"], next(pictures.hidden_states(model, [pixels])))
    return stretched(torch.from_numpy(scores), pixels, model.embedding.patch, (height, width)).max(0).indices.numpy()
