"""Beam search: keep the likeliest few continuations at each step, and return the best that finished."""

from functools import reduce

import numpy as np

from mirada.decoding.search import Branch, Search
from mirada.decoding.shaping import shape
from mirada.decoding.text import TextStream
from mirada.ops.cpu import select


class BeamSearch(Search):
    def advance(self, logits: np.ndarray) -> None:
        beams, length = self.options.num_beams, len(self.live[0].ids) + 1
        survivors: list[Branch] = []
        for rank, (score, parent, token) in enumerate(self.candidates(logits)):
            if len(survivors) == beams:
                break
            # Text is followed as it comes only when a stop text could end the beam.
            text = parent.text.push(token) if self.options.stop else parent.text
            reason = self._finish_reason(token, text, length)
            if reason is None or rank < beams:
                child = Branch(np.append(parent.ids, token), text, parent.state, score, reason)
                (survivors if reason is None else self.results).append(child)
                if reason:
                    child.score = self._penalised(score, length)
        self.results = sorted(self.results, key=lambda result: -result.score)[:beams]

        if not survivors and not self.results:  # the rules banned every token
            self.results = [
                Branch(old.ids, old.text, old.state, self._penalised(old.score, length - 1), "length")
                for old in self.live
            ]
        if survivors and self._could_improve(survivors[0]):
            self._hand_down_states(survivors)
            return
        self.close()
        del self.results[self.options.num_return_sequences :]
        if not self.options.stop:
            for result in self.results:
                result.text = reduce(TextStream.push, result.ids[self.prompt_length :].tolist(), result.text)

    def candidates(self, logits: np.ndarray) -> list[tuple[float, Branch, int]]:
        """The best continuations of all beams, best first, and enough that `num_beams` of them aren't end tokens."""
        options = self.options
        per_beam = max(2, 1 + len(options.eos_token_id))
        count = per_beam * options.num_beams
        found: list[tuple[float, float, Branch, int]] = []
        for number, (branch, scores) in enumerate(zip(self.live, logits, strict=True)):
            scores -= np.float32(self._normaliser(scores))
            self._apply_rules(scores, branch.ids)
            tokens, gains, luck = (
                self._draw(scores, number, count, per_beam) if options.do_sample else self._top(scores, count)
            )
            totals = gains + np.float32(branch.score)
            found += zip(
                (totals + luck).tolist(), totals.tolist(), [branch] * len(tokens), tokens.tolist(), strict=True
            )
        found = sorted(found, key=lambda candidate: -candidate[0])[:count]
        return sorted((candidate[1:] for candidate in found), key=lambda candidate: -candidate[0])

    def _top(self, scores: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray | float]:
        tokens = select.best(scores, count)
        shift = select.log_sum_exp(scores) if self.options.renormalize_logits and len(tokens) else 0.0
        return tokens, scores[tokens] - np.float32(shift), 0.0

    def _draw(
        self, scores: np.ndarray, beam: int, count: int, at_least: int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray | float]:
        """Taking the best after adding Gumbel noise is drawing without replacement."""
        if scores.max() == -np.inf:
            return self._top(scores, count)
        tokens, _ = shape(scores, self.options, at_least)
        gains = scores[tokens] / np.float32(max(self.options.temperature, 1e-20))
        if self.options.renormalize_logits:
            gains -= np.float32(select.log_sum_exp(gains))
        luck = -np.log(select.noise(tokens, self.seed, beam, len(self.live[0].ids)))
        drawn = select.best(gains + luck, count)
        return tokens[drawn], gains[drawn], luck[drawn]

    def _penalised(self, score: float, length: int) -> float:
        return float(score / max(1, length - self.prompt_length) ** self.options.length_penalty)

    def _could_improve(self, best: Branch) -> bool:
        options = self.options
        if len(self.results) < options.num_beams:
            return True
        if options.early_stopping and options.early_stopping != "never":
            return False
        length = self.limit if options.early_stopping == "never" and options.length_penalty > 0 else len(best.ids)
        return self._penalised(best.score, length) > self.results[-1].score

    def _hand_down_states(self, children: list[Branch]) -> None:
        """A beam's first child takes its state, and its other children fork it."""
        unclaimed = {id(parent.state): parent.state for parent in self.live}
        for child in children:
            if unclaimed.pop(id(child.state), None) is None:
                child.state = child.state.fork()
        for state in unclaimed.values():
            state.release()
        self.live = children
