"""Checkpoints of a run: a folder for each, which appears whole or not at all.

Each process writes its own rows as safetensors, and reads whichever rows it needs, so a run resumes on any number of
processes. torch.distributed.checkpoint does the same, but keeps its index in a pickle, which could run code.
"""

import json
import os
import shutil
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from mirada.checkpoints.tensors import write_safetensors
from mirada.errors import CheckpointError, first_line
from mirada.storage import parse_settings
from mirada.training.cluster import Cluster, local

FORMAT = 1


class Snapshots:
    def __init__(self, folder: Path, cluster: Cluster) -> None:
        self._folder, self._cluster = folder, cluster

    def latest(self) -> Path | None:
        return max(self._folder.glob("checkpoint-*"), default=None)

    def save(self, tensors: dict[str, Tensor], position: dict[str, Any]) -> None:
        """The one before is removed only once this one is whole, and on the disk."""
        cluster, partial = self._cluster, self._folder / "partial"
        shards = cluster.size if cluster.sharded else 1

        def start() -> None:
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)

        def finish() -> None:
            (partial / "state.json").write_text(json.dumps({"format": FORMAT, "shards": shards, "position": position}))
            _flush(partial / "state.json")
            number = int(latest.name.rpartition("-")[2]) + 1 if (latest := self.latest()) else 1
            final = partial.rename(self._folder / f"checkpoint-{number:012}")
            for other in set(self._folder.iterdir()) - {final}:
                shutil.rmtree(other, ignore_errors=True)

        cluster.once(start)
        if cluster.rank < shards:
            file = partial / f"shard-{cluster.rank}.safetensors"
            try:
                write_safetensors(file, {name: local(each).cpu() for name, each in tensors.items()})
                _flush(file)
            except OSError as error:
                shutil.rmtree(partial, ignore_errors=True)
                raise OSError(first_line(error)) from None
        cluster.gather([0])  # waits for every shard
        cluster.once(finish)

    def load(self, tensors: dict[str, Tensor], position: dict[str, Any]) -> None:
        """Fill both from the latest checkpoint, if there is one."""
        if (folder := self.latest()) is None:
            return
        try:
            state = parse_settings((folder / "state.json").read_bytes(), str(folder / "state.json"))
            if state.get("format") != FORMAT:
                raise CheckpointError(f"{folder} has format {state.get('format')}, and this Mirada reads {FORMAT}")
            position.update({name: type(old)(state["position"][name]) for name, old in position.items()})
            if wrong := [name for name, value in position.items() if not 0 <= value < 2**63]:
                raise ValueError(f"its {wrong[0]} is out of range")
            starts = dict.fromkeys(tensors, 0)
            for shard in range(state["shards"]):
                with safe_open(folder / f"shard-{shard}.safetensors", "pt") as file:
                    for name, tensor in tensors.items():
                        starts[name] += self._copy(file.get_slice(name), starts[name], tensor)
            if wrong := [name for name, tensor in tensors.items() if starts[name] != len(tensor)]:
                raise ValueError(f"{wrong[0]} has another size")
        except (OSError, SafetensorError, KeyError, TypeError, ValueError, OverflowError) as error:
            advice = "start again with --overwrite"
            raise CheckpointError(f"The checkpoint {folder} is damaged ({first_line(error)}); {advice}") from None

    def _copy(self, stored: Any, start: int, tensor: Tensor) -> int:
        """Those of this process's rows that lie in a shard which begins at row `start`. Returns the shard's rows."""
        (count, *others), own = stored.get_shape(), self._cluster.rows(len(tensor))
        if tuple(others) != tensor.shape[1:]:
            raise ValueError("a tensor has another shape")
        first, last = max(start, own.start), min(start + count, own.stop)
        if first < last:
            local(tensor)[first - own.start : last - own.start].copy_(stored[first - start : last - start])
        return count


def _flush(file: Path) -> None:
    with file.open("r+b") as opened:
        os.fsync(opened.fileno())
