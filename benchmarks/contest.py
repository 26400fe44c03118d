"""One row at one precision: load every engine, check it, warm it, then time them in turn."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from statistics import median
from typing import Any

from benchmarks.bound import least_seconds
from benchmarks.contenders import Contender, Settings
from benchmarks.hardware import Hardware, Limits
from benchmarks.inputs import Inputs
from benchmarks.remote import Remote, Unavailable
from benchmarks.rows import Row
from benchmarks.sanity import Check, repeated_share

WARM_UP_SEED = 1_000_000


@dataclass
class Entry:
    contender: Contender
    settings: Settings
    remote: Remote | None = None
    problem: str | None = None
    agreement: float | None = None
    rates: list[float] = field(default_factory=list)
    outputs: list[list[Any]] = field(default_factory=list)

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """A failure takes this engine out of the row, and the others go on."""
        try:
            yield
        except Unavailable as error:
            self.problem, self.rates = str(error), []


@dataclass
class Contest:
    inputs: Inputs
    hardware: Hardware
    threads: int
    rounds: int

    def run(self, row: Row, precision: str, contenders: list[Contender]) -> dict[str, Any]:
        """The row's result, as plain data."""
        chosen = [(each, each.settings(row, precision, self.threads)) for each in contenders]
        entries = [Entry(contender, settings) for contender, settings in chosen if settings]
        limits = self._race(row, precision, entries)
        result = {"row": row.name, "title": row.title, "precision": precision, "unit": row.unit}
        result["limits"] = [asdict(each) for each in limits]
        result["engines"] = {
            each.contender.name: {key: getattr(each, key) for key in ("settings", "problem", "agreement", "rates")}
            for each in entries
        }
        return result | self._comparison(row, precision, entries, limits)

    def tune(self, row: Row, precision: str, contender: Contender) -> None:
        """Race a peer's settings against each other, on less work, and keep the fastest for later runs."""
        entries = [Entry(contender, each) for each in contender.candidates(row, precision == "float32", self.threads)]
        if len(entries) < 2 or not contender.installed:
            return
        shorter = {"count": row.count // 4} if row.count >= 64 else {"new_tokens": min(row.new_tokens, 32)}
        self._race(replace(row, **shorter), precision, entries)
        for entry in entries:
            outcome = entry.problem or f"{max(entry.rates):,.1f} {row.unit}"
            print(f"  {contender.name} {entry.settings}: {outcome}", file=sys.stderr)
        if finished := [entry for entry in entries if entry.rates]:
            contender.remember(row, precision, self.threads, max(finished, key=lambda each: max(each.rates)).settings)

    def _race(self, row: Row, precision: str, entries: list[Entry]) -> list[Limits]:
        try:
            self._prepare(row, precision, entries)
            limits = []
            for seed in range(self.rounds):
                inputs = self.inputs.draw(row, seed)
                limits.append(self.hardware.measure())
                for entry in _standing(entries if seed % 2 else entries[::-1]):  # so that drift favours nobody
                    with entry.attempt():
                        seconds, outputs = entry.remote.run(row, inputs, seed)
                        entry.rates.append(row.units / seconds)
                        entry.outputs.append(outputs)
            return limits
        finally:
            for entry in entries:
                if entry.remote:
                    entry.remote.close()

    def _prepare(self, row: Row, precision: str, entries: list[Entry]) -> None:
        check = Check(row, self.inputs, self.threads)
        for entry in entries:
            if entry.contender.installed:
                entry.remote = Remote(entry.contender, row, self.threads, entry.settings)
            else:
                entry.problem = "not installed; run `make -C benchmarks`"
        for entry in _standing(entries):
            with entry.attempt():
                entry.remote.wait()
        for entry in _standing(entries):
            with entry.attempt():
                entry.agreement = check.agreement(entry.remote)
                if entry.agreement is not None and not entry.agreement >= check.least(precision):
                    raise Unavailable(f"wrong output: its agreement with transformers is {entry.agreement:.4f}")
                entry.remote.run(row, self.inputs.draw(row, WARM_UP_SEED), WARM_UP_SEED)

    def _comparison(self, row: Row, precision: str, entries: list[Entry], limits: list[Limits]) -> dict[str, Any]:
        ours = next((each for each in entries if each.contender.name == "mirada" and each.rates), None)
        peers = [each for each in entries if each.contender.is_peer and each.rates]
        fastest = max(peers, key=lambda each: median(each.rates), default=None)
        found: dict[str, Any] = {"fastest_peer": fastest and fastest.contender.name, "ratios": [], "shares": []}
        if not ours:
            return found
        if fastest:
            found["ratios"] = [rate / theirs for rate, theirs in zip(ours.rates, fastest.rates, strict=True)]
        for seed, rate in enumerate(ours.rates):
            seconds = least_seconds(row, precision, self.inputs.draw(row, seed), ours.outputs[seed], limits[seed])
            found["shares"].append(rate * seconds / row.units)
        if row.task not in ("embed", "classify") and not row.prompt_only:
            found["repeated"] = repeated_share([output for outputs in ours.outputs for output in outputs])
        return found


def _standing(entries: list[Entry]) -> list[Entry]:
    return [entry for entry in entries if not entry.problem]
