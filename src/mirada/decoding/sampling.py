"""Greedy decoding and sampling: each branch goes its own way, one token at a time."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from mirada.decoding.search import Branch, Search
from mirada.decoding.shaping import shape
from mirada.ops.cpu import select


class Sampling(Search):
    on_finish: Callable[[Branch], None] | None = None  # sees a branch while it still has its state

    def advance(self, logits: np.ndarray) -> None:
        if not self.results:  # the prompt was read once, and all samples start from it
            first = self.live[0]
            self.live += [replace(first, state=first.state.fork()) for _ in range(self.width - 1)]
            self.results = list(self.live)
            logits = np.broadcast_to(logits, (self.width, logits.shape[1]))
        for branch, row in zip(self.live, logits, strict=True):
            self._extend(branch, row)
            if branch.finish_reason:
                if self.on_finish:
                    self.on_finish(branch)
                branch.state.release()
        self.live = [branch for branch in self.live if not branch.finish_reason]

    def _extend(self, branch: Branch, logits: np.ndarray) -> None:
        normaliser = self._normaliser(logits)
        token = self._choose(branch, logits.copy())
        if token is None:
            branch.finish_reason = "length"
            return
        branch.ids, branch.text = np.append(branch.ids, token), branch.text.push(token)
        branch.score += float(logits[token]) - normaliser
        branch.finish_reason = self._finish_reason(token, branch.text, len(branch.ids))

    def _choose(self, branch: Branch, scores: np.ndarray) -> int | None:
        """None if the rules ban every token."""
        self._apply_rules(scores, branch)
        token = int(scores.argmax())
        if scores[token] == -np.inf:
            return None
        if not self.options.do_sample:
            return token
        # A race: the token with the highest weight / noise wins, with a probability in proportion to its weight.
        tokens, weights = shape(scores, self.options)
        noise = select.noise(tokens, self.seed, self.results.index(branch), len(branch.ids))
        return int(tokens[(weights / noise).argmax()])
