"""Speculative decoding: guess several tokens cheaply, then check them all in one exact pass.

A step waits for the weights to arrive from memory, so checking a few tokens costs little more than computing one.
Guesses come from a drafter, which is a cheaper model, from what followed the same words earlier in the text, or from a
schema. A guess counts only if it is the very token that the exact model then picks, so it changes only the speed.
"""

import bisect
import statistics
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, NamedTuple, Protocol
from weakref import WeakKeyDictionary

import numpy as np

from mirada.decoding.sampling import Sampling

MOST_GUESSES = 11  # with the last real token, two register tiles
MOST_SEQUENCES, MOST_ROWS = 6, 24  # with more, a step waits for arithmetic, and no row comes cheap
EARLY_ROWS = 4  # about so many are multiplied while a step waits for memory, so later ones are timed apart
LENGTHS = (1, 2, 3, 5, 8)  # of a draft, among which the best is looked for
LONGEST_MATCH = 8
MARGINS = (0.03, 0.1, 0.3, 0.7, 1.5, 3.0)  # by how much the drafter's choice beat its second best, in logits
PLAIN_EVERY = 40  # rounds between timing a plain step
# Rounds before a drafter that didn't pay is tried again. That grows, since a relative must first read what it missed.
SHORTEST_REST, LONGEST_REST = 64, 4096
FORCED = "forced"


class Drafter(Protocol):
    agreement: tuple[float, ...]  # how often it is expected to be right: in all, and then below each of `MARGINS`

    def begin(self, cache: Any, ids: np.ndarray) -> bool:
        """Before a round of guesses at what follows `ids`. Returns whether it is ready for that."""

    def logits(self, texts: list[tuple[Any, np.ndarray]]) -> np.ndarray:
        """For the token after each text, which comes with its cache."""

    def end(self, cache: Any) -> None: ...


class Guess(NamedTuple):
    token: int
    kind: Hashable


@dataclass
class Line:
    """One request's guesses. `drafted` and `matched` hold what each source said, used or not, by position."""

    request: Sampling
    ids: np.ndarray
    match_odds: "Odds"
    chance: float = 1.0  # that all its guesses so far are right
    drafts: bool = False
    drafted: dict[int, Guess] = field(default_factory=dict)
    matched: dict[int, Guess] = field(default_factory=dict)

    @property
    def cache(self) -> Any:
        return self.request.live[0].cache

    def add(self, token: int, odds: float) -> None:
        self.request.guesses.append(token)
        self.ids, self.chance = np.append(self.ids, token), self.chance * odds

    def has_room(self, most: int) -> bool:
        request = self.request
        ended = self.ids[-1] in request.options.eos_token_id
        return len(request.guesses) < most and len(self.ids) + 1 < request.limit and not ended


class Odds:
    """How often each kind of guess has been right lately."""

    def __init__(self, priors: dict[Hashable, float]) -> None:
        self._counts = {kind: [4 * chance, 4.0] for kind, chance in priors.items()}

    def __getitem__(self, kind: Hashable) -> float:
        right, tried = self._counts[kind]
        return right / tried

    def note(self, kind: Hashable, was_right: bool) -> None:
        right, tried = self._counts[kind]
        self._counts[kind] = [0.99 * right + was_right, 0.99 * tried + 1]


@dataclass
class Rest:
    """Of a drafter that doesn't pay."""

    rounds: int = 0
    length: int = SHORTEST_REST

    def is_over(self) -> bool:
        """Counts one more round."""
        self.rounds = (self.rounds + 1) % self.length
        if not self.rounds:
            self.length = min(4 * self.length, LONGEST_REST)
        return not self.rounds


class Speculation:
    """Guesses for as long as that pays, by the times and odds that it has seen on this model and machine."""

    def __init__(self) -> None:
        self._seconds: dict[Hashable, deque[float]] = defaultdict(lambda: deque(maxlen=9))
        self._drafter: type | None = None  # the kind that the times and odds are of
        self._draft_odds = Odds({"any": 1.0})
        self._match_odds: WeakKeyDictionary[Sampling, Odds] = WeakKeyDictionary()  # as some texts repeat far more
        self._rounds, self._sequences = 0, 1
        self._rests: dict[int, Rest] = defaultdict(Rest)  # by the number of sequences

    @contextmanager
    def round(
        self, requests: list[Sampling], choose_drafter: Callable[[int], Drafter | None], may_guess: bool = True
    ) -> Iterator[None]:
        """Gives lone sequences their guesses. Inside, the caller runs one pass over their feeds, and advances them.

        `choose_drafter` takes the most tokens that are left to write. It is called only when a drafter may pay.
        """
        self._rounds, self._sequences = self._rounds + 1, len(requests)
        lines = [Line(each, each.live[0].ids, self._odds_of(each)) for each in requests]
        sequences, known = [each.live[0] for each in requests], [len(line.ids) for line in lines]
        try:
            if may_guess and len(self._timed("plain")) >= 3 and self._rounds % PLAIN_EVERY:
                self._guess(lines, choose_drafter)
            for line, length in zip(lines, known, strict=True):
                # After a wrong guess, a recurrent state goes back to here, and is then fed the right ones again.
                line.cache.snapshot_at = length if line.request.guesses else None
            more_rows, started = sum(len(line.ids) - line.cache.length - 1 for line in lines), perf_counter()
            yield
        finally:
            for request, sequence in zip(requests, sequences, strict=True):
                request.guesses, sequence.cache.snapshot_at = [], None

        self._note_time(perf_counter() - started, more_rows)
        for line, sequence, length in zip(lines, sequences, known, strict=True):
            for position, token in enumerate(sequence.ids[length:].tolist(), length):
                if guess := line.drafted.get(position):
                    self._draft_odds.note(guess.kind, guess.token == token)
                    self._draft_odds.note("any", guess.token == token)
                if guess := line.matched.get(position):
                    line.match_odds.note(guess.kind, guess.token == token)

    def _note_time(self, seconds: float, more_rows: int) -> None:
        early = min(more_rows, max(EARLY_ROWS - self._sequences, 0))
        if late := more_rows - early:
            self._timed("late row").append((seconds - self._time("plain") - early * self._row_times()[0]) / late)
        elif early:
            self._timed("row").append((seconds - self._time("plain")) / early)
        else:
            self._timed("plain").append(seconds)

    def _row_times(self) -> tuple[float, float]:
        """What an early row adds to a step, and what a late one does."""
        early = max(self._time("row"), 0.02 * self._time("plain"))
        return early, max(early, statistics.median_low([early, *self._timed("late row")]))

    def _guess(self, lines: list[Line], choose_drafter: Callable[[int], Drafter | None]) -> None:
        count, step = len(lines), self._time("plain")
        draft, agreement = self._time("draft"), self._draft_odds["any"]
        (early, late), spare = self._row_times(), max(EARLY_ROWS - count, 0)

        def token_time(length: int) -> float:
            seconds = step + length * (draft + count * early) + max(length * count - spare, 0) * (late - early)
            return seconds / sum(agreement**i for i in range(length + 1))

        # What a token costs at the best length of draft is what a right guess saves.
        timed = len(self._timed("draft")) >= 4
        best = min(map(token_time, LENGTHS)) if timed else step
        if pays := best < 0.95 * step:
            self._rests.pop(count, None)
        trying = not timed or (not pays and self._rests[count].is_over())
        left = max(line.request.limit - len(line.ids) for line in lines)
        if drafter := choose_drafter(left) if trying or pays else None:
            self._adopt(drafter)
        worth, most = (best if drafter and pays else step) / count, min(MOST_GUESSES, MOST_ROWS // count - 1)

        def draft_gain(line: Line, row: float) -> float:
            """In seconds, if the pass that drafts is shared by all."""
            if trying:
                return 2 - len(line.request.guesses)
            return line.chance * agreement * worth - row - draft / count

        try:
            for line in lines:
                line.drafts = drafter is not None and drafter.begin(line.cache, line.ids)
            going = lines
            while going := [line for line in going if line.has_room(most)]:
                row = early if sum(len(line.request.guesses) for line in lines) < spare else late
                gains = [max(draft_gain(line, row), 0) if line.drafts else 0 for line in going]
                matched = [self._match(line, worth, row + gain) for line, gain in zip(going, gains, strict=True)]
                wanting = [line for line, done, gain in zip(going, matched, gains, strict=True) if gain and not done]
                drafted = self._draft(drafter, wanting, 0 if trying else row / worth) if drafter and wanting else []
                going = [line for line, done in zip(going, matched, strict=True) if done] + drafted
        finally:
            for line in lines:
                if drafter and line.drafts:
                    drafter.end(line.cache)

    def _match(self, line: Line, worth: float, cost: float) -> bool:
        """Guess from the schema or from the text itself, if that is likely to save more than `cost`."""
        forced = line.request.forced_token(line.ids)
        guess = (
            _continuation(np.concatenate([line.request.quotable, line.ids]))
            if forced is None
            else Guess(forced, FORCED)
        )
        if guess is None:
            return False
        line.matched[len(line.ids)], odds = guess, line.match_odds[guess.kind]
        if pays := line.chance * odds * worth > cost:
            line.add(guess.token, odds)
        return pays

    def _draft(self, drafter: Drafter, lines: list[Line], least_chance: float) -> list[Line]:
        """Returns those that got a guess which is worth checking."""
        started, guessed = perf_counter(), []
        for line, logits in zip(lines, drafter.logits([(line.cache, line.ids) for line in lines]), strict=True):
            token, margin = line.request.choose(line.request.live[0], line.ids, logits)
            if token is not None:
                guess = line.drafted[len(line.ids)] = Guess(token, bisect.bisect(MARGINS, margin))
                if line.chance * self._draft_odds[guess.kind] > least_chance:
                    line.add(token, self._draft_odds[guess.kind])
                    guessed.append(line)
        self._timed("draft").append(perf_counter() - started)
        return guessed

    def _adopt(self, drafter: Drafter) -> None:
        if self._drafter is not type(drafter):
            in_all, *by_margin = drafter.agreement
            self._drafter, self._draft_odds = type(drafter), Odds({"any": in_all, **dict(enumerate(by_margin))})
            for count in range(1, MOST_SEQUENCES + 1):
                self._seconds["draft", count].clear()

    def _odds_of(self, request: Sampling) -> Odds:
        if request not in self._match_odds:
            by_length: dict[Hashable, float] = {n: n / (n + 5) for n in range(1, LONGEST_MATCH + 1)}
            self._match_odds[request] = Odds(by_length | {FORCED: 0.95})
        return self._match_odds[request]

    def _timed(self, what: str) -> deque[float]:
        """The latest times of a "plain" step, a "row", a "late row" or a "draft", with this many sequences."""
        return self._seconds[what, self._sequences]

    def _time(self, what: str) -> float:
        return statistics.median_low(self._timed(what) or [0.0])


def _continuation(ids: np.ndarray) -> Guess | None:
    """The token that came after the longest, latest earlier copy of the text's end. Its kind is that copy's length."""
    ends, length = np.flatnonzero(ids[:-1] == ids[-1]), 1
    if not len(ends):
        return None
    while length < LONGEST_MATCH:
        longer = ends[ends >= length]
        if not len(longer) or not len(longer := longer[ids[longer - length] == ids[-1 - length]]):
            break
        ends, length = longer, length + 1
    return Guess(int(ids[ends[-1] + 1]), length)
