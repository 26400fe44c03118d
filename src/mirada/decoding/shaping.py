"""The distribution that sampling draws from: temperature, then top-k, top-p and min-p."""

import numpy as np

from mirada.decoding.options import Options
from mirada.ops.cpu import select

FEW = 256  # up to here, keeping the best in order beats partitioning


def shape(scores: np.ndarray, options: Options, at_least: int = 1) -> tuple[np.ndarray, np.ndarray]:
    """The tokens that may be drawn, and their weights, which are 1 for the likeliest. Ties stay in together."""
    if 0 < options.top_k < len(scores):
        tokens = np.flatnonzero(scores >= _kth_highest(scores, max(options.top_k, at_least)))
        scores = scores[tokens]
    else:
        tokens = np.arange(len(scores))
    coldness = np.float32(min(max(1 / options.temperature, 1e-30), 1e30))
    with np.errstate(over="ignore", under="ignore"):
        weights = np.exp((scores - scores.max()) * coldness)
    floor = max(options.min_p, select.nucleus_floor(weights, options.top_p) if options.top_p < 1 else 0.0)
    if floor and at_least > 1:
        floor = min(floor, _kth_highest(weights, at_least))
    kept = np.flatnonzero(weights >= max(floor, 1e-37))
    return tokens[kept], weights[kept]


def _kth_highest(values: np.ndarray, k: int) -> float:
    k = min(k, len(values))
    return float(values[select.best(values, k)[-1]] if k <= FEW else np.partition(values, -k)[-k])
