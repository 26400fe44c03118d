"""The choices that make a run: batch, length, rates and schedule. The user's win over those made from the data."""

import math
from functools import lru_cache

import numpy as np

from mirada import nn
from mirada.tasks.loaded import LoadedModel
from mirada.training.initial import Role
from mirada.training.objectives.base import Objective
from mirada.training.optimiser import Rule

TUNING_TOKENS = 512  # in a step of fine-tuning
TUNING_STEPS, NEW_STEPS, MOST_EPOCHS = 600, 2000, 20  # what a run aims for, if nothing says how long it is
MOST_UNCHECKED_EPOCHS = 3  # a language model then learns by heart, and only validation could keep the best weights
TUNING_RATE, TUNING_WIDTH = 6e-5, 768  # wider models want less
FAMILY_PACE = {"t5": 3.0, "mt5": 3.0, "dinov2": 0.15}
GATED_DECODER_PACE = 0.5  # LLaMA and its relatives
LORA_PACE, NEW_HEAD_RATE = 8.0, 1e-3
NEW_WIDTH, ADAMW_RATE = 64, 0.2  # rates fall with the root of the width; AdamW's is a share of each parameter's size


class Plan:
    def __init__(self, objective: Objective) -> None:
        self._recipe = recipe = objective.settings.recipe
        self._seed, self._new, data = objective.settings.seed, objective.from_scratch, objective.train
        width, self._format, self._table_pace = objective.width, objective.settings.format, objective.table_pace
        tokens = objective.step_tokens(width) if self._new else TUNING_TOKENS
        batch = 2 ** round(math.log2(max(1, tokens * data.count / data.tokens)))
        batch = batch if self._new else int(np.clip(batch, *objective.tuning_batches))
        self.examples, self.batch = data.count, min(data.count, recipe.batch_size or batch)
        self.epoch_steps = math.ceil(data.count / self.batch)

        self.steps, self.seconds = recipe.steps, recipe.max_seconds
        if recipe.epochs or not (self.steps or self.seconds):
            aim = objective.tuning_steps if self._format > 1 else None
            enough = round((NEW_STEPS if self._new else aim or TUNING_STEPS) / self.epoch_steps)
            unchecked = isinstance(objective.network, nn.GPT) and not objective.valid
            most = MOST_UNCHECKED_EPOCHS if unchecked and self._format > 1 else MOST_EPOCHS
            epochs = recipe.epochs or max(objective.least_epochs, min(enough, most))
            self.steps = math.ceil(epochs * self.epoch_steps)

        self._muon = (recipe.optimizer or ("muon" if self._new else "adamw")) == "muon"
        if self._new:
            usual = objective.muon_rate * (NEW_WIDTH / width) ** 0.5 if self._muon else 0.3 / width
        else:
            usual = TUNING_RATE * TUNING_WIDTH / width * _pace(objective.model)
            usual *= (LORA_PACE if objective.settings.lora_rank else 1) * (width**0.5 / 5 if self._muon else 1)
        self.rate = recipe.learning_rate or usual
        self._haste, self._width = self.rate / usual, width

        # A forward pass costs a third of a step on as many tokens.
        valid_tokens = objective.valid.tokens * objective.validation_effort if objective.valid else 0
        self.validation_steps = valid_tokens / 3 / (self.batch * data.tokens / data.count)

    def rule(self, role: Role, new: bool) -> Rule:
        """How one parameter learns. `new` ones have no pretrained value."""
        matrix, decay = role.kind == "matrix", self._recipe.weight_decay
        if self._new:
            betas = (0.8, 0.95)
            if not matrix:
                own = self._table_pace if role.kind == "table" else role.pace
                pace = self._haste * (own if self._format > 1 else 1)
                return Rule(ADAMW_RATE * role.size * pace * (NEW_WIDTH / self._width) ** 0.5, betas=betas)
            # Weights forget in about an epoch, so the more often data is repeated, the more they are held back.
            usual = min(0.2, 1 / (self.rate * self.epoch_steps))
            return Rule(self.rate * role.pace, usual if decay is None else decay, self._muon, betas)
        if matrix:
            return Rule(self.rate, 0.01 if decay is None else decay, self._muon)
        rate = self.rate * 5 / self._width**0.5 if self._muon else self.rate
        return Rule(max(rate, NEW_HEAD_RATE * min(1, self._haste)) if new else rate)

    def progress(self, step: int, seconds: float, last_validation: float) -> float:
        """From 0 to 1, by steps or by time, whichever ends first. The time leaves room for the last validation."""
        by_time = seconds / max(self.seconds - last_validation, 0.75 * self.seconds) if self.seconds and step else 0
        return min(1.0, max(step / self.steps if self.steps else 0, by_time))

    def share(self, step: int, progress: float) -> float:
        """Of the peak rate: it rises briefly, stays level for a new model, and falls in a line to nothing."""
        warm_up, fall = (0.02, 0.7) if self._new else (0.08, 0.92)
        rising = max(progress / warm_up, (step + 1) / max(1, warm_up * (self.steps or 1000)))
        return min(1.0, rising, (1 - progress) / fall)

    def validation_is_due(self, step: int, progress: float, last_step: int, last_progress: float) -> bool:
        """At most ten times, and seldom enough to take a twentieth of the time, or a fifth for once an epoch."""
        if self._recipe.validate_every:
            return step - last_step >= self._recipe.validate_every
        least = min(20 * self.validation_steps, max(self.epoch_steps, 5 * self.validation_steps))
        since = progress - last_progress
        return step - last_step >= least and since >= 0.1 - 1e-9 and 1 - progress >= since / 2

    def batch_at(self, step: int) -> tuple[int, np.ndarray]:
        """The epoch and the examples of a step. They follow from its number, so resuming needs no more than that."""
        epoch, place = divmod(step, self.epoch_steps)
        order = _order(self.examples, self._seed, epoch)
        if self._recipe.batch_size:
            return epoch, order[place * self.batch : (place + 1) * self.batch]
        ends = [self.examples * at // self.epoch_steps for at in (place, place + 1)]  # no last step is a stub
        return epoch, order[slice(*ends)]


@lru_cache(maxsize=1)
def _order(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)


def _pace(model: LoadedModel) -> float:
    is_decoder = isinstance(model.network, nn.GPT) or model.checkpoint.spec.from_decoder
    if is_decoder and any(isinstance(module, nn.GatedFeedForward) for module in model.network.modules()):
        return GATED_DECODER_PACE
    return FAMILY_PACE.get(model.model_type, 1)
