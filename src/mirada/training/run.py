"""`train`: from a task, its data and a folder to a model."""

import os
import shutil
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from mirada.errors import InputError, ResourceError, first_line
from mirada.machine import reusing_memory
from mirada.storage import as_path
from mirada.tables.rows import tell
from mirada.training.cluster import Cluster
from mirada.training.folder import RunFolder, fingerprint, resumed_settings
from mirada.training.learner import Learner
from mirada.training.loop import Loop
from mirada.training.objectives import OBJECTIVES
from mirada.training.objectives.base import Objective
from mirada.training.plan import Plan
from mirada.training.report import plot
from mirada.training.settings import Settings


@dataclass
class Trained:
    folder: Path  # for `mirada.load`
    steps: int
    seconds: float
    best_step: int  # whose weights were kept
    scores: dict[str, Any]  # theirs, on the validation data

    def __fspath__(self) -> str:
        return str(self.folder)


def train(
    task: str,
    data: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    model: str | os.PathLike[str] | None = None,
    resume: bool = False,
    overwrite: bool = False,
    **options: Any,
) -> Trained:
    """Train a new model on `data`, or fine-tune `model`, and leave the best one in the folder `out`.

    The options are the flags of `mirada train`, such as valid, steps, epochs, max_seconds, preset and lora.
    """
    settings = Settings({**options, "task": task, "data": data, "model": model})
    folder, cluster = RunFolder(as_path(out)), Cluster(settings.hardware)
    _check_places(settings, folder.path)
    loop = None
    try:
        with cluster.joined(), ExitStack() as stack:
            cluster.once(lambda: stack.enter_context(folder.locked()))
            earlier = cluster.once(lambda: folder.earlier_run(resume, overwrite))
            settings = resumed_settings(settings, earlier) if earlier else settings
            if earlier and earlier["finished"]:
                tell(f"The run in {folder.path} has ended already; to train its model on, use --from.")
                return _result(folder.path, earlier)
            cluster = Cluster(settings.hardware)
            stack.enter_context(cluster.joined())  # now with the earlier run's threads and device
            loop = _prepared(settings, folder, cluster, earlier)
            with reusing_memory():
                loop.run()
            return cluster.once(lambda: _finish(folder, loop))
    except BrokenPipeError:
        raise
    except OSError as error:
        left = f". {loop.what_is_left()}; make room, and add --resume" if loop else ""
        raise ResourceError(f"Can't use {error.filename or folder.path}: {first_line(error)}{left}") from None
    except RuntimeError as error:
        if not isinstance(error, torch.OutOfMemoryError) and "can't allocate memory" not in str(error):
            raise
        advice = "try --accumulate, --activation-checkpointing, --lora or a shorter --context"
        raise ResourceError(f"{cluster.device} is out of memory; {advice}") from None


def check_data(settings: Settings) -> None:
    for path in filter(None, (settings.path, settings.data.valid)):
        if not path.exists():
            raise InputError(f"Can't read {path}: there is no such file or folder")
        if not (path.is_file() or path.is_dir()):
            raise InputError(f"{path} is a pipe or a device; training reads its data again, so save it as a file")


def _check_places(settings: Settings, out: Path) -> None:
    check_data(settings)
    for path in filter(None, (settings.path, settings.data.valid)):
        if out.resolve().is_relative_to(path.resolve()):
            raise InputError(f"--out can't lie inside the data, {path}")
    if settings.model and as_path(settings.model).resolve() == out.resolve():
        raise InputError("--out must differ from --from, whose model is needed until the run ends")


def _prepared(settings: Settings, folder: RunFolder, cluster: Cluster, earlier: dict[str, Any] | None) -> Loop:
    objective = cluster.in_turn(lambda: OBJECTIVES[settings.task](settings))
    data = cluster.once(lambda: fingerprint(objective.files))
    if earlier and earlier["data"] != data:
        raise InputError("The data has changed since the run began; restore it, or start again with --overwrite")
    cache = folder.cache(settings, data)
    if not earlier:
        cluster.once(lambda: shutil.rmtree(cache, ignore_errors=True))
    cluster.in_turn(lambda: objective.prepare(cache))
    plan = Plan(objective)
    learner = Learner(objective, plan, cluster)
    cluster.once(lambda: folder.begin(settings, data, resumed=bool(earlier)))
    loop = Loop(objective, plan, learner, cluster, folder)
    tell(_summary(objective, plan, learner) + (f" Resuming at step {loop.at.step:,}." if earlier else ""))
    return loop


def _summary(objective: Objective, plan: Plan, learner: Learner) -> str:
    model = f"Training {objective.model.name}" if objective.from_scratch else f"Fine-tuning {objective.model.name}"
    share = f", {learner.learning_size:,} of them learning" if objective.settings.lora_rank else ""
    limits = [f"{plan.steps:,} steps"] if plan.steps else []
    length = " or ".join(limits + ([f"{plan.seconds:g} seconds"] if plan.seconds else []))
    return (
        f"{model} ({learner.size:,} parameters{share}) on {objective.train.tokens:,} tokens, for {length}. "
        f"An epoch is {plan.epoch_steps:,} steps of {plan.batch:,} examples; the learning rate is {plan.rate:.2g}."
    )


def _finish(folder: RunFolder, loop: Loop) -> Trained:
    plot(folder.log, folder.path / "loss.png")
    folder.note(finished={"steps": loop.at.step, "seconds": round(loop.at.seconds, 2)})
    return _result(folder.path, folder.record())


def _result(path: Path, record: dict[str, Any]) -> Trained:
    scores = dict(record["best"])
    return Trained(path, record["finished"]["steps"], record["finished"]["seconds"], scores.pop("step"), scores)
