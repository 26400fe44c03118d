"""The distribution that sampling draws from: temperature, then top-k, top-p and min-p."""

import numpy as np

from mirada.decoding.options import Options
from mirada.ops.cpu import select

FEW = 256  # up to here, keeping the best in order beats partitioning


def shape(scores: np.ndarray, options: Options, at_least: int = 1) -> tuple[np.ndarray, np.ndarray]:
    """The tokens that may be drawn, and their weights, which are 1 for the likeliest. Ties stay in together."""
    limited = 0 < options.top_k < len(scores)
    tokens = _highest(scores, max(options.top_k, at_least)) if limited else np.arange(len(scores))
    weights = select.weights(scores[tokens] if limited else scores, options.temperature)
    floor = max(options.min_p, select.nucleus_floor(weights, options.top_p) if options.top_p < 1 else 0.0)
    if floor and at_least > 1:
        floor = min(floor, float(weights[_highest(weights, at_least)].min()))
    kept = np.flatnonzero(weights >= max(floor, 1e-37))
    return tokens[kept], weights[kept]


def _highest(values: np.ndarray, k: int) -> np.ndarray:
    """The places of the k highest values, and of any that tie with the last."""
    if k > FEW:
        return np.flatnonzero(values >= np.partition(values, -min(k, len(values)))[-min(k, len(values))])
    best = select.best(values, k + 1)
    return (
        np.flatnonzero(values >= values[best[k]])
        if len(best) > k and values[best[k]] == values[best[k - 1]]
        else best[:k]
    )
