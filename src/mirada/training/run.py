"""`train`: from a task, its data and a folder to a model."""

import os
import shutil
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from mirada.errors import InputError, ResourceError, first_line
from mirada.evaluation.in_memory import Data, blaming_the_rows, is_in_memory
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

FEWEST_NEW_STEPS, FEWEST_TUNING_STEPS = 50, 20  # a shorter run ends with a warning


@dataclass
class Trained:
    folder: Path  # for `mirada.load`
    steps: int
    seconds: float
    best_step: int  # whose weights were kept
    scores: dict[str, Any]  # theirs, on the validation data

    def __fspath__(self) -> str:
        return str(self.folder)

    __str__ = __fspath__  # so that a model that is loaded from it has the folder as its name


def train(
    task: str,
    data: Data,
    out: str | os.PathLike[str],
    *,
    model: str | os.PathLike[str] | None = None,
    resume: bool = False,
    overwrite: bool = False,
    **options: Any,
) -> Trained:
    """Train a new model on `data`, or fine-tune `model`, and leave the best one in the folder `out`.

    `data` and `valid` are paths, DataFrames, Datasets or lists of dicts. The options are the flags of `mirada train`,
    such as valid, steps, epochs, max_seconds, preset and lora.
    """
    folder, given = RunFolder(as_path(out)), {**options, "task": task, "data": data, "model": model}
    in_memory = [name for name in ("data", "valid") if is_in_memory(given.get(name))]
    settings = Settings(given | dict.fromkeys(in_memory, folder.rows))  # until the folder is ours, to copy them there
    cluster = Cluster(settings.hardware)
    _check_places(settings, folder)
    loop = None
    try:
        with cluster.joined(), ExitStack() as stack:
            cluster.once(lambda: stack.enter_context(folder.locked()))
            earlier = cluster.once(lambda: folder.earlier_run(resume, overwrite))
            for name in in_memory:
                given[name] = cluster.once(partial(folder.keep_rows, given[name], name))
                stack.enter_context(blaming_the_rows(given[name], name))
            settings = Settings(given)
            settings = resumed_settings(settings, earlier) if earlier else settings
            if earlier and earlier["finished"]:
                tell(f"The run in {folder.path} has ended already; to train its model on, use --from.")
                return _result(folder.path, earlier)
            cluster = Cluster(settings.hardware)
            stack.enter_context(cluster.joined())  # now with the earlier run's threads and device
            objective, plan, loop = _prepared(settings, folder, cluster, earlier)
            with reusing_memory():
                loop.run()
            if note := _too_short(objective, plan, loop.at.step):
                tell(note)
            return cluster.once(lambda: _finish(folder, loop))
    except BrokenPipeError:
        raise
    except OSError as error:
        left = f". {loop.what_is_left()}; make room, and add --resume" if loop else ""
        raise ResourceError(f"Can't use {error.filename or folder.path}: {first_line(error)}{left}") from None
    except (RuntimeError, MemoryError) as error:  # the kernels' tensors come from NumPy
        if not isinstance(error, torch.OutOfMemoryError | MemoryError) and "can't allocate memory" not in str(error):
            raise
        advice = "try --accumulate, --activation-checkpointing, --lora or a shorter --context"
        raise ResourceError(f"{cluster.device} is out of memory; {advice}") from None


def check_data(settings: Settings, unwritten: Path | None = None) -> None:
    for path in (path for path in (settings.path, settings.data.valid) if path and path != unwritten):
        if not path.exists():
            raise InputError(f"Can't read {path}: there is no such file or folder")
        if not (path.is_file() or path.is_dir()):
            raise InputError(f"{path} is a pipe or a device; training reads its data again, so save it as a file")


def _check_places(settings: Settings, folder: RunFolder) -> None:
    check_data(settings, folder.rows)
    out = folder.path
    for path in filter(None, (settings.path, settings.data.valid)):
        if out.resolve().is_relative_to(path.resolve()):
            raise InputError(f"--out can't lie inside the data, {path}")
    if settings.model and as_path(settings.model).resolve() == out.resolve():
        raise InputError("--out must differ from --from, whose model is needed until the run ends")


def _prepared(
    settings: Settings, folder: RunFolder, cluster: Cluster, earlier: dict[str, Any] | None
) -> tuple[Objective, Plan, Loop]:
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
    return objective, plan, loop


def _summary(objective: Objective, plan: Plan, learner: Learner) -> str:
    model = f"Training {objective.model.name}" if objective.from_scratch else f"Fine-tuning {objective.model.name}"
    share = f", {learner.learning_size:,} of them learning" if objective.settings.lora_rank else ""
    limits = [_counted(plan.steps, "step")] if plan.steps else []
    length = " or ".join(limits + ([f"{plan.seconds:g} seconds"] if plan.seconds else []))
    return (
        f"{model} ({learner.size:,} parameters{share}) on {objective.train.tokens:,} tokens, for {length}. "
        f"An epoch is {_counted(plan.epoch_steps, 'step')} of {_counted(plan.batch, 'example')}; "
        f"the learning rate is {plan.rate:.2g}."
    )


def _too_short(objective: Objective, plan: Plan, steps: int) -> str | None:
    """A warning, with the cure for whatever ended the run."""
    fewest = FEWEST_NEW_STEPS if objective.from_scratch else FEWEST_TUNING_STEPS
    if steps >= fewest:
        return None
    if steps != plan.steps:
        cure = "Raise --max-seconds, or ask for --steps; other work on the machine may have slowed it"
    elif objective.settings.recipe.steps:
        cure = "Raise --steps"
    else:
        cure = "Give it more data, more --epochs or a smaller --batch-size"
    who = "a new model" if objective.from_scratch else "fine-tuning"
    return (
        f"The run made only {_counted(steps, 'step')}, so the model has probably learnt little: "
        f"{who} needs {fewest} at the very least. {cure}."
    )


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _finish(folder: RunFolder, loop: Loop) -> Trained:
    plot(folder.log, folder.path / "loss.png")
    folder.note(finished={"steps": loop.at.step, "seconds": round(loop.at.seconds, 2)})
    return _result(folder.path, folder.record())


def _result(path: Path, record: dict[str, Any]) -> Trained:
    scores = dict(record["best"])
    return Trained(path, record["finished"]["steps"], record["finished"]["seconds"], scores.pop("step"), scores)
