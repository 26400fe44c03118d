"""Pictures through a vision Transformer, and the objects that DETR finds in them."""

from collections.abc import Iterator
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from mirada.engine.runner import EncoderInput
from mirada.errors import InputError
from mirada.tasks.encoding import sigmoid, softmax
from mirada.tasks.loaded import LoadedModel
from mirada.tasks.results import Box

if TYPE_CHECKING:
    from mirada.inputs.images import Preprocessor


def preprocessor(model: LoadedModel) -> "Preprocessor":
    from mirada.inputs.images import Preprocessor

    stored = model.checkpoint.settings("preprocessor_config.json")
    return Preprocessor(stored, model.model_type, model.checkpoint.config.get("image_size"))


def prepared(model: LoadedModel, source: Any) -> tuple[torch.Tensor, tuple[int, int]]:
    """The network's input [channel, y, x], and the picture's own width and height.

    A float tensor with the channels first is taken as prepared already.
    """
    from mirada.inputs.images import MAX_SIDE, open_image

    channels = getattr(model.embedding, "channels", 3)
    if isinstance(source, torch.Tensor) and source.is_floating_point() and source.ndim == 3 and len(source) == channels:
        if source.is_meta or source.layout != torch.strided or max(source.shape) > MAX_SIDE:
            raise InputError(f"A prepared picture must be a dense tensor, of at most {MAX_SIDE:,} pixels a side")
        if not source.isfinite().all():
            raise InputError("The picture has values that are not finite")
        pixels, size = source.detach(), (source.shape[2], source.shape[1])
    else:
        image = open_image(source)
        pixels, size = torch.from_numpy(preprocessor(model)(image)), image.size
    if len(pixels) != channels or min(pixels.shape[1:]) < getattr(model.embedding, "patch", 1):
        raise InputError(f"{model.name} can't read a picture of shape {list(pixels.shape)}")
    like = next(model.network.encoder.blocks[0].attention_norm.parameters())
    return pixels.to(like.device, torch.float32), size


def picture_input(model: LoadedModel, pixels: torch.Tensor, output_rows: list[int] | None = None) -> EncoderInput:
    with torch.no_grad(), model.weights.in_use():
        if "objects" not in model.heads:
            return EncoderInput(tuple(part.cpu().numpy() for part in model.embedding.inputs(pixels)), output_rows)
        features, positions = model.network.picture_tokens(pixels[None])
        queries = model.network.queries.detach().float().cpu().numpy()
    return EncoderInput((np.zeros_like(queries), queries), source=(features[0].cpu().numpy(), positions.cpu().numpy()))


def hidden_states(model: LoadedModel, sources: list[Any], output_rows: list[int] | None = None) -> Iterator[np.ndarray]:
    return model.scheduler.encode(picture_input(model, prepared(model, source)[0], output_rows) for source in sources)


def head_logits(model: LoadedModel, sources: list[Any]) -> Iterator[np.ndarray]:
    """[1, label] for each picture."""
    head = model.heads["sequence"]
    for hidden in hidden_states(model, sources, [0] if head.pooling == "first" else None):
        yield model.runner.apply(head, head.pool(torch.from_numpy(hidden)).numpy()[None])


def object_states(model: LoadedModel, pixels: torch.Tensor) -> np.ndarray:
    """[query, width]"""
    return next(model.scheduler.encode([picture_input(model, pixels)]))


def detect(model: LoadedModel, sources: list[Any], threshold: float) -> list[list[Box]]:
    if not isinstance(threshold, Real) or not 0 <= threshold <= 1:
        raise InputError(f"threshold must be a number from 0 to 1, not {threshold!r}")
    return [_boxes(model, *prepared(model, source), threshold) for source in sources]


def _boxes(model: LoadedModel, pixels: torch.Tensor, size: tuple[int, int], threshold: float) -> list[Box]:
    states = object_states(model, pixels)
    probabilities = softmax(model.runner.apply(model.heads["objects"], states))[:, :-1]  # the last is "no object"
    centres, extents = np.split(sigmoid(model.runner.apply(model.heads["boxes"], states)), 2, axis=1)
    corners = np.hstack([centres - extents / 2, centres + extents / 2]).clip(0, 1) * (*size, *size)
    labels = [model.labels[best] for best in probabilities.argmax(-1)]
    boxes = map(Box, labels, probabilities.max(-1).tolist(), map(tuple, corners.tolist()))
    return sorted((box for box in boxes if box.score > threshold), key=lambda box: -box.score)
