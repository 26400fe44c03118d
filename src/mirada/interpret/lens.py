"""The logit lens: any layer's hidden states, read through the model's last norm and its output layer."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from mirada import nn
from mirada.engine.scoring import SCORED_ROWS
from mirada.errors import InputError
from mirada.inputs.pieces import readable
from mirada.interpret.trace_input import spelt
from mirada.kernels import select
from mirada.machine import require_memory
from mirada.tasks.loaded import LoadedModel
from mirada.tasks.results import Label

NO_OBJECT = "∅"


class Lens:
    def __init__(self, model: LoadedModel) -> None:
        self._model, network = model, model.network
        self._norm = None if model.recurrent else (getattr(network, "decoder", None) or network.encoder).norm
        self._head: Any
        if model.has_source or isinstance(network, nn.GPT):
            self.predicts, self._head = "next", network.head
        else:
            self.predicts, self._head = next(iter(model.heads.items()), ("", None))
        self.pools = bool(getattr(self._head, "pooling", None))

    @property
    def names_outputs(self) -> bool:
        """Whether its outputs are a choice among tokens or labels."""
        labelled = self.predicts in ("sequence", "tokens", "objects")
        return (
            len(self._model.labels) > 1 or self.predicts == "objects"
            if labelled
            else self.predicts in ("next", "words")
        )

    def logits(self, hidden: np.ndarray) -> np.ndarray:
        """[token, width] -> [token, output], or [1, output] if the head scores the whole input."""
        if self._head is None:
            raise InputError(f"{self._model.name} has no output layer, so it predicts nothing; see hidden_states")
        runner, scale = self._model.runner, np.float32(getattr(self._model.network, "head_scale", 1))
        hidden = runner.apply(self._norm, hidden) if self._norm else hidden
        hidden = self._head.pool(torch.from_numpy(hidden)).numpy()[None] if self.pools else hidden * scale
        parts = [runner.apply(self._head, hidden[:SCORED_ROWS])]
        if len(hidden) > SCORED_ROWS:
            require_memory(8 * len(hidden) * parts[0].shape[1], "An array of all logits", "use a shorter text")
        parts += [
            runner.apply(self._head, hidden[at:][:SCORED_ROWS]) for at in range(SCORED_ROWS, len(hidden), SCORED_ROWS)
        ]
        return np.concatenate(parts)

    def best(self, logits: np.ndarray, top: int) -> list[Label]:
        outputs = select.best(logits, min(top, len(logits))).tolist()
        return list(map(Label, self._names(outputs), probabilities(logits, outputs)))

    def _names(self, outputs: Sequence[int]) -> list[str]:
        if not self.names_outputs:
            raise InputError(f"The outputs of {self._model.name} are no choice among tokens or labels; see logits")
        if self.predicts in ("next", "words"):
            return [readable([piece])[0] for piece in spelt(self._model, outputs, self._model.has_source)]
        return [[*self._model.labels, NO_OBJECT][output] for output in outputs]


def probabilities(logits: np.ndarray, outputs: Any) -> list[float]:
    return np.exp(logits[outputs] - select.log_sum_exp(logits)).tolist()
