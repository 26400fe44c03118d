"""Decoding steps as CUDA graphs. A small model's step is hundreds of tiny launches; a graph makes them one."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mirada.ops.batch import Batch
from mirada.ops.steps import StepOps, StepTable, step_shape

# Records a function of no arguments. What it returns repeats the same work on the same memory.
Capture = Callable[[Callable[[], Tensor], torch.device], Callable[[], Tensor]]
MOST_GRAPHS = 32


def capture_on_cuda(step: Callable[[], Tensor], device: torch.device) -> Callable[[], Tensor]:
    with torch.cuda.device(device):
        graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):  # libraries set themselves up on a first run, which a graph can't hold
            step()
        torch.cuda.current_stream().wait_stream(side)
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            output = step()

    def replay() -> Tensor:
        graph.replay()
        return output

    return replay


class Graphs:
    def __init__(self, device: torch.device, capture: Capture = capture_on_cuda) -> None:
        self._device, self._capture = device, capture
        self._recorded: dict[Hashable, tuple[StepTable, Callable[[], Tensor]]] = {}
        self._cache_versions: object = None

    @staticmethod
    def suit(batch: Batch) -> bool:
        return (
            batch.past is not None
            and batch.wanted is not None
            and batch.rows == len(batch.lengths) == len(batch.wanted)
        )

    def run(self, forward: Callable[..., Any], batch: Batch, ids: np.ndarray) -> Tensor:
        assert batch.past and batch.memory
        versions = batch.past.cache.version, batch.memory.cache.version
        if versions != self._cache_versions or len(self._recorded) >= MOST_GRAPHS:  # graphs hold the cache's address
            self._recorded, self._cache_versions = {}, versions
        key = (forward, step_shape(batch))
        table, replay = self._recorded.get(key) or (StepTable(batch, self._device), None)
        table.load(batch, ids)
        replay = replay or self._capture(lambda: forward(table.ids, ops=StepOps(table)), self._device)
        self._recorded[key] = table, replay
        return replay()[: batch.rows]
