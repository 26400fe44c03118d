"""Greedy decoding and sampling: each branch goes its own way, one token at a time."""

import math
from dataclasses import replace

import numpy as np

from mirada.decoding.likelihoods import Likelihood
from mirada.decoding.options import Options
from mirada.decoding.rules import only_bans
from mirada.decoding.search import Branch, Feed, Search
from mirada.decoding.shaping import shape
from mirada.ops.cpu import select


class Sampling(Search):
    def __init__(self, start: Branch, options: Options, limit: int, seed: int) -> None:
        super().__init__(start, options, limit, seed)
        self.top: int | None = None  # if set, branches note each token's likelihood, with this many of the likeliest
        self.guesses: list[int] = []  # at a lone branch's next tokens, for the coming step to check
        self.quotable = np.empty(0, np.int64)  # other text that guesses may copy from

    def feeds(self) -> list[Feed]:
        if not self.guesses:
            return super().feeds()
        (branch,) = self.live
        return [Feed(branch.state, np.append(branch.ids[branch.state.length :], self.guesses), 1 + len(self.guesses))]

    def advance(self, logits: np.ndarray, normalisers: np.ndarray) -> None:
        rows = list(zip(logits, normalisers.tolist(), strict=True))
        if not self.results:  # the prompt was read once, and all samples start from it
            first = self.live[0]
            self.live += [replace(first, state=first.state.fork(), likelihoods=[]) for _ in range(self.width - 1)]
            self.results = list(self.live)
            rows *= self.width
        guesses, self.guesses = self.guesses, []
        for number, branch in enumerate(self.live):  # only a lone branch has guesses
            for row, guess in zip(rows[number:], [*guesses, None], strict=False):
                if self._extend(branch, *row) != guess or branch.finish_reason:
                    break
            if guesses:
                branch.state.truncate(len(branch.ids) - 1)
            if branch.finish_reason:
                if self.on_finish:
                    self.on_finish(branch)
                branch.state.release()
        self.live = [branch for branch in self.live if not branch.finish_reason]
        if not self.live:
            self.close()

    def choose(self, branch: Branch, ids: np.ndarray, logits: np.ndarray) -> tuple[int | None, float]:
        """The token after `ids`, or None if the rules ban all, and by how many logits it beat the next best."""
        scores = logits if only_bans(self.options) else logits.copy()
        self.apply_rules(scores, ids)
        if not self.options.do_sample:
            best = select.best(scores, 2).tolist()
            return best[0] if best else None, float(scores[best[0]] - scores[best[1]]) if len(best) > 1 else math.inf
        # A race: the token with the highest weight / noise wins, with a probability in proportion to its weight.
        tokens, weights = shape(scores, self.options)
        speeds = weights / select.noise(tokens, self.seed, self.results.index(branch), len(ids))
        best = select.best(speeds, 2).tolist()
        margin = math.log(speeds[best[0]] / speeds[best[1]]) * self.options.temperature if len(best) > 1 else math.inf
        return int(tokens[best[0]]) if best else None, margin

    def _extend(self, branch: Branch, logits: np.ndarray, normaliser: float) -> int | None:
        token, _ = self.choose(branch, branch.ids, logits if self.top is None else logits.copy())
        if token is None:
            branch.finish_reason = self._dead_end(branch.ids)
            return None
        if self.top is not None:
            branch.likelihoods.append(Likelihood.of(token, logits, normaliser, self.top, len(branch.text.text)))
        branch.ids, branch.text = np.concatenate((branch.ids, [token])), branch.text.push(token)
        branch.score += float(logits[token]) - normaliser
        branch.finish_reason = self._finish_reason(token, branch.text, len(branch.ids))
        return token
