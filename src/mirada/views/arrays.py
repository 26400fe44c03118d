"""Arrays on their way into a view: checked, and packed small for a page."""

import base64
from dataclasses import dataclass
from typing import Any

import numpy as np

from mirada.errors import InputError, first_line


def checked_array(value: Any, name: str, dimensions: range, axes: str) -> np.ndarray:
    """float32, from a list, an array or a tensor. Leading axes of length 1, such as a batch of one, are dropped."""
    try:
        with np.errstate(over="ignore"):
            array = np.array(value.detach().float().cpu().numpy() if hasattr(value, "detach") else value, np.float32)
    except (TypeError, ValueError, OverflowError, RuntimeError) as error:
        raise InputError(f"{name} must be a rectangular array of numbers: {first_line(error)}") from None
    while array.ndim > dimensions[-1] and len(array) == 1:
        array = array[0]
    if array.ndim not in dimensions or not array.size:
        raise InputError(f"{name} must have the shape {axes}, not {list(array.shape)}")
    return array


def checked_labels(labels: Any, count: int, name: str) -> list[str]:
    """Numbers by default. A text is split at its spaces."""
    if labels is None:
        return list(map(str, range(count)))
    if not np.iterable(labels):
        raise InputError(f"The labels of the {name} must be a list of texts")
    labels = labels.split() if isinstance(labels, str) else list(map(str, labels))
    if len(labels) != count:
        raise InputError(f"There are {count:,} {name}, but {len(labels):,} labels for them")
    return labels


@dataclass(frozen=True)
class Rounded:
    """low + step × levels. Each column has its own range, since a few channels of a key are often far the largest."""

    levels: np.ndarray  # [..., row, column]
    low: np.ndarray  # [..., 1, column]
    step: np.ndarray

    @classmethod
    def of(cls, array: np.ndarray, bits: int) -> "Rounded":
        low = array.min(-2, keepdims=True)
        step = (array.max(-2, keepdims=True) - low) / np.float32(2**bits - 1)
        levels = ((array - low) / np.where(step > 0, step, 1)).round().clip(0, 2**bits - 1)
        return cls(levels.astype(f"<u{bits // 8}"), low, step)

    def values(self) -> np.ndarray:
        return self.low + self.step * self.levels


def packed(array: np.ndarray, bits: int = 32) -> dict[str, Any]:
    """What `unpack` in heads.js reads."""
    if bits == 32:
        return {"shape": array.shape, "bits": 32, "data": _text(array.astype("<f4"))}
    rounded = Rounded.of(array, bits)
    ranges = {"low": packed(rounded.low), "step": packed(rounded.step)}
    return {"shape": array.shape, "bits": bits, "data": _text(rounded.levels), **ranges}


def _text(array: np.ndarray) -> str:
    return base64.b64encode(array.tobytes()).decode()
