"""Decoding steps as CUDA graphs. A small model's step is hundreds of tiny launches; a graph makes them one."""

import os
import threading
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mirada.backends.batch import CROSS, Batch
from mirada.backends.paged_attention import KEY_ALIGNMENT, PagedAttention, Rectangle, Tiling, padded
from mirada.efficient_attention import Mask

# Records a function of no arguments. What it returns repeats the same work on the same memory.
Capture = Callable[[Callable[[], Any], torch.device], Callable[[], Any]]
FEWEST_KEYS = 128
MOST_GRAPHS = 32

_capturing = threading.Lock()  # PyTorch allows one capture at a time in a process


def graphs_enabled() -> bool:
    """Off unless asked for, since their tests have yet to pass on a GPU."""
    return os.environ.get("MIRADA_CUDA_GRAPHS") == "1"


def capture_on_cuda(step: Callable[[], Any], device: torch.device) -> Callable[[], Any]:
    with _capturing, torch.cuda.device(device):
        # PyTorch's own stream for captures belongs to whichever device captured first.
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):  # libraries set themselves up on a first run, which a graph can't hold
            step()
        torch.cuda.current_stream().wait_stream(stream)
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            output = step()

    def replay() -> Any:
        with torch.cuda.device(device):
            graph.replay()
        return output

    return replay


class CudaGraphs:
    def __init__(self, device: torch.device, capture: Capture = capture_on_cuda) -> None:
        self._device, self._capture = device, capture
        self._captured: dict[Hashable, tuple[StepTable, Callable[[], Any]]] = {}
        self._cache_version: object = None

    @staticmethod
    def suit(batch: Batch) -> bool:
        if batch.starts is None or batch.output_rows is None or batch.recurrent:
            return False
        return batch.rows == len(batch.lengths) == len(batch.output_rows)

    def run(self, forward: Callable[..., list[Tensor]], batch: Batch, ids: np.ndarray) -> list[Tensor]:
        # A graph holds the cache's address.
        if batch.cache_version != self._cache_version or len(self._captured) >= MOST_GRAPHS:
            self._captured, self._cache_version = {}, batch.cache_version
        key = (forward, *_step_shape(batch).items())
        table, replay = self._captured.get(key) or (StepTable(batch, self._device), None)
        table.load(batch, ids)
        replay = replay or self._capture(lambda: forward(StepAttention(batch, table), table.ids), self._device)
        self._captured[key] = table, replay
        return [output[: batch.rows].clone() for output in replay()]


class StepTable:
    """All that differs between steps of one shape, in one tensor, so that nothing waits for the host.

    Each sequence has a row: its token and position, and for each cache its newest slot, its count and its slots.
    """

    def __init__(self, like: Batch, device: torch.device) -> None:
        self._widths = _step_shape(like)
        rows = self._widths.pop("rows")
        widths = [1, 1, *(width for keys in self._widths.values() for width in (1, 1, keys))]
        self._table = torch.zeros(rows, sum(widths), dtype=torch.int64, device=device)
        ids, self.positions, *columns = self._table.split(widths, dim=1)
        self.ids, self.caches = ids[:, 0], {kind: columns[3 * n : 3 * n + 3] for n, kind in enumerate(self._widths)}

    def load(self, batch: Batch, ids: np.ndarray) -> None:
        """Spare rows repeat real ones, and so write the same values to the same slots."""
        columns = [ids, batch.positions]
        for kind, width in self._widths.items():
            paged = batch.paged[kind]
            columns += [paged.newest(batch.lengths), np.array(list(map(len, paged.slots))), padded(paged.slots, width)]
        table = np.column_stack(columns)
        self._table.copy_(torch.from_numpy(table[np.arange(len(self._table)) % len(table)]))


class StepAttention(PagedAttention):
    """For one token in each sequence. It reads the table, and of the batch only its pools."""

    def __init__(self, batch: Batch, table: StepTable) -> None:
        super().__init__(batch, table.ids.device)
        self._table, self._positions = table, table.positions[:, 0]
        self._newest = {kind: newest[:, 0].contiguous() for kind, (newest, _, _) in table.caches.items()}

    def select(self, x: Tensor) -> Tensor:
        return x

    def _tiling(self, kind: Hashable, mask: Mask) -> Tiling:
        _, counts, slots = self._table.caches[kind]
        rows, keys = (torch.arange(count, device=slots.device) for count in slots.shape)
        return Tiling([(rows[:, None], Rectangle(self._table.positions, keys, slots, counts))], rows)


def _step_shape(batch: Batch) -> dict[Hashable, int]:
    """The sequences, and the keys of each cache, rounded up to powers of two so that few shapes occur."""
    counts: dict[Hashable, int] = {"rows": len(batch.lengths)}
    for kind, paged in batch.paged.items():
        counts[kind] = max(KEY_ALIGNMENT if kind == CROSS else FEWEST_KEYS, *map(len, paged.slots))
    return {name: 1 << (count - 1).bit_length() for name, count in counts.items()}
