"""How likely the model found each token of a text, and which tokens it found likeliest."""

from typing import NamedTuple

import numpy as np

from mirada.ops.cpu import select


class Likelihood(NamedTuple):
    """Log-probabilities under the model itself, before any option has acted."""

    token: int
    log_probability: float
    likeliest: list[tuple[int, float]]
    offset: int  # the characters of whole text before the token

    @classmethod
    def of(cls, token: int, logits: np.ndarray, normaliser: float, top: int, offset: int) -> "Likelihood":
        likeliest = [(other, float(logits[other]) - normaliser) for other in select.best(logits, top).tolist()]
        return cls(token, float(logits[token]) - normaliser, likeliest, offset)
