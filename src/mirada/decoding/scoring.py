"""Scoring a given text in the decoding loop: a search that has no choice of token."""

import numpy as np

from mirada.decoding.likelihoods import Likelihood
from mirada.decoding.options import Options
from mirada.decoding.search import Branch, Feed, Search

SCORED_ROWS = 128  # logits held at a time


class Scoring(Search):
    """Its one result has a `Likelihood` for every token of `ids` but the first, which `start` holds."""

    def __init__(self, start: Branch, ids: np.ndarray, top: int) -> None:
        super().__init__(start, Options(), len(ids), seed=0)
        self.prompt_length, self._ids, self._top = len(ids), ids, top

    @property
    def written(self) -> int:
        return 0

    def feeds(self) -> list[Feed]:
        (branch,) = self.live
        wanted = min(SCORED_ROWS, self.limit - len(branch.ids))
        return [Feed(branch.state, self._ids[branch.state.length : len(branch.ids) - 1 + wanted], wanted)]

    def advance(self, logits: np.ndarray, normalisers: np.ndarray) -> None:
        (branch,) = self.live
        tokens = self._ids[len(branch.ids) : len(branch.ids) + len(logits)].tolist()
        for token, row, normaliser in zip(tokens, logits, normalisers.tolist(), strict=True):
            branch.likelihoods.append(Likelihood.of(token, row, normaliser, self._top, len(branch.text.text)))
            branch.text = branch.text.push(token)
        branch.ids = self._ids[: len(branch.ids) + len(tokens)]
        if len(branch.ids) == self.limit:
            branch.finish_reason, self.results = "length", [branch]
            if self.on_finish:
                self.on_finish(branch)
            self.close()
