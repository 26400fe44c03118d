"""The one training loop. It knows the task only as a loss and a score, and the network not at all."""

import math
import shutil
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from mirada.errors import TrainingError
from mirada.tables.rows import tell
from mirada.training.busy_machine import giving_way
from mirada.training.cluster import Cluster
from mirada.training.folder import RunFolder
from mirada.training.learner import Learner
from mirada.training.objectives.base import Objective
from mirada.training.plan import Plan
from mirada.training.report import Report
from mirada.training.snapshots import Snapshots

LEAST_SAVING_GAP, SAVING_SHARE, DISK_BYTES_PER_SECOND = 15.0, 0.02, 3e8


@dataclass
class Position:
    """How far a run has come. With the weights and the optimiser's state, this is all that a checkpoint holds."""

    step: int = 0
    seconds: float = 0.0
    validated_step: int = 0
    validated_progress: float = 0.0
    validation_seconds: float = 0.0
    log_bytes: int = 0


class Loop:
    def __init__(self, objective: Objective, plan: Plan, learner: Learner, cluster: Cluster, folder: RunFolder) -> None:
        self._objective, self._plan, self._learner = objective, plan, learner
        self._cluster, self._folder = cluster, folder
        self._snapshots = Snapshots(folder.checkpoints, cluster)
        self._report = Report(folder.log if cluster.first else None)
        self.at = Position()
        self._snapshots.load(learner.optimiser.state(), vars(self.at))
        self._saved_step, self._saved_at = self.at.step, self.at.seconds
        self._saving_seconds = 12 * learner.learning_size / DISK_BYTES_PER_SECOND
        self._asked_to_stop, self._origin = False, 0.0

    def run(self) -> None:
        at, plan, learner = self.at, self._plan, self._learner
        self._origin = time.monotonic() - at.seconds
        threads = self._cluster.placement.threads
        with self._report.opened(at.log_bytes), self._deferring_interruptions(), giving_way(threads):
            while (progress := self._progress()) < 1:
                if self._objective.valid and plan.validation_is_due(at.step, progress, *self._last_validation):
                    self._validate(progress)
                loss = learner.gradient(at.step)
                loss, norm = sum(self._cluster.gather([loss])[0]), learner.optimiser.gradient_norm()
                self._require_finite(loss, norm)
                # Checkpoints are made here, where the weights have just been seen to give a finite gradient.
                self._pause(save=self._saving_is_due())
                share = plan.share(at.step, progress)
                learner.optimiser.update(at.step, share, norm)
                at.step += 1
                when = {"step": at.step, "epoch": round(at.step / plan.epoch_steps, 4), "seconds": round(at.seconds, 2)}
                self._report.step(progress, **when, loss=loss, learning_rate=share * plan.rate, gradient_norm=norm)
            if not self._objective.valid:  # nothing else would show that the last update was sound
                self._require_finite(sum(self._cluster.gather([learner.gradient(at.step)])[0]))
            self._validate(1.0)

    def what_is_left(self) -> str:
        if self._snapshots.latest() is None:
            return "No checkpoint had been made yet"
        return f"The checkpoint of step {self._saved_step:,} is intact"

    @property
    def _last_validation(self) -> tuple[int, float]:
        return self.at.validated_step, self.at.validated_progress

    def _progress(self) -> float:
        at = self.at
        expected = at.validation_seconds or self._plan.validation_steps * at.seconds / max(1, at.step)
        return self._plan.progress(at.step, at.seconds, expected)

    def _validate(self, progress: float) -> None:
        """The model is scored as it is saved, by the same code as in `mirada evaluate`. The best one is kept."""
        at, objective, folder, scores = self.at, self._objective, self._folder, {}
        self._pause()
        started = at.seconds
        if objective.valid:
            scores["valid_loss"] = self._learner.validation_loss(self._pause)
            self._require_finite(scores["valid_loss"])
        best = self._cluster.once(lambda: folder.record()["best"])
        if objective.is_scored or objective.is_better(scores, best):
            self._learner.export(folder.candidate)

        def give_way(_: int) -> None:
            if self._asked_to_stop:
                raise InterruptedError

        def judge() -> None:
            if objective.valid:
                loss = scores["valid_loss"]
                scores.update(objective.score(folder.candidate, self._cluster.placement, loss, give_way))
            if better := objective.is_better(scores, best):
                folder.keep_candidate()
                folder.note(best={"step": at.step, **scores})
            shutil.rmtree(folder.candidate, ignore_errors=True)
            if scores:
                self._report.validation(progress, at.step, scores, better)

        try:
            self._cluster.once(judge)
        except InterruptedError:
            self._pause()  # saves and stops; the resumed run validates again
            raise
        at.validated_step, at.validated_progress = at.step, progress
        self._pause(may_stop=progress < 1)
        at.validation_seconds = at.seconds - started

    def _saving_is_due(self) -> bool:
        at, every = self.at, self._objective.settings.hardware.save_every
        if every:
            return at.step - self._saved_step >= every
        return at.seconds - self._saved_at > max(LEAST_SAVING_GAP, self._saving_seconds / SAVING_SHARE)

    def _pause(self, save: bool = False, may_stop: bool = True) -> None:
        """The processes agree on the time, and on whether to save or to stop."""
        clocks, stops = self._cluster.gather([time.monotonic() - self._origin, self._asked_to_stop])
        at, stop = self.at, may_stop and any(stops)
        at.seconds = clocks[0]
        if save or stop:
            at.log_bytes = self._report.bytes
            self._snapshots.save(self._learner.optimiser.state(), vars(at))
            self._saved_step, self._saved_at = at.step, self._cluster.gather([time.monotonic() - self._origin])[0][0]
            self._saving_seconds = self._saved_at - at.seconds
        if stop:
            tell(f"Stopped at step {at.step:,}, and saved. To go on, add --resume.")
            raise KeyboardInterrupt

    def _require_finite(self, *numbers: float) -> None:
        if not all(map(math.isfinite, numbers)):
            cause = f"The loss or its gradient became NaN or infinite at step {self.at.step + 1:,}"
            advice = f"add --resume and a --learning-rate below {self._plan.rate:.2g}"
            raise TrainingError(f"{cause}. {self.what_is_left()}; {advice}")

    @contextmanager
    def _deferring_interruptions(self) -> Iterator[None]:
        """Ctrl-C, or a scheduler's SIGTERM, waits for a checkpoint. A second Ctrl-C doesn't."""

        def note(number: int, _: Any) -> None:
            if self._asked_to_stop and number == signal.SIGINT and self._cluster.size == 1:
                raise KeyboardInterrupt
            self._asked_to_stop = True

        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, signal.SIGTERM):
                    stack.callback(signal.signal, number, signal.signal(number, note) or signal.SIG_DFL)
            yield
