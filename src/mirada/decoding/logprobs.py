"""The logprob of each token of a text, with the top logprobs at its position."""

from typing import NamedTuple

import numpy as np

from mirada.kernels import select


class Logprob(NamedTuple):
    """Under the model itself, before any option has acted."""

    token: int
    logprob: float
    top_logprobs: list[tuple[int, float]]
    offset: int  # the characters of whole text before the token

    @classmethod
    def of(cls, token: int, logits: np.ndarray, normaliser: float, top: int, offset: int) -> "Logprob":
        best = [(other, float(logits[other]) - normaliser) for other in select.best(logits, top).tolist()]
        return cls(token, float(logits[token]) - normaliser, best, offset)
