"""Decoding steps as CUDA graphs. A small model's step is hundreds of tiny launches; a graph makes them one."""

import os
import threading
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

_capturing = threading.Lock()  # PyTorch allows one capture at a time in a process


def graphs_enabled() -> bool:
    """Off unless asked for, since their tests have yet to pass on a GPU."""
    return os.environ.get("MIRADA_CUDA_GRAPHS") == "1"


def capture_on_cuda(step: Callable[[], Tensor], device: torch.device) -> Callable[[], Tensor]:
    with _capturing, torch.cuda.device(device):
        # PyTorch's own stream for captures belongs to whichever device captured first.
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):  # libraries set themselves up on a first run, which a graph can't hold
            step()
        torch.cuda.current_stream().wait_stream(stream)
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            output = step()

    def replay() -> Tensor:
        with torch.cuda.device(device):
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
