"""The processes that train together. Alone, or under torchrun, the code above this is the same."""

import io
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from mirada.backends.pytorch import torch_threads
from mirada.engine.placement import Placement
from mirada.errors import MiradaError
from mirada.machine import usable_cores
from mirada.training.settings import Hardware

PATIENCE = timedelta(hours=12)  # the others wait while the first process tokenises a corpus, or validates
Result = TypeVar("Result")


def is_first_process() -> bool:
    return (dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", 0))) == 0


class Cluster:
    def __init__(self, hardware: Hardware) -> None:
        self._launched = "RANK" in os.environ and "WORLD_SIZE" in os.environ
        self.rank, self.size = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE")) if self._launched else (0, 1)
        self.neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", 1))  # processes on this machine
        device = hardware.device or ("cpu" if hardware.rounded else "auto")
        if self._launched and (device == "cuda" or (device == "auto" and torch.cuda.is_available())):
            device = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
        threads = hardware.threads or max(1, usable_cores() // self.neighbours)
        self.placement = Placement.choose(hardware.rounded or "float32", device, threads)
        self.device, self.first = self.placement.device, self.rank == 0
        self.sharded = self.size > 1 and hardware.parallel == "fsdp"

    @contextmanager
    def joined(self) -> Iterator[None]:
        """Leaves the process as it was found, with its threads and its random numbers."""
        with ExitStack() as stack:
            stack.enter_context(torch_threads(self.placement.threads))
            stack.callback(torch.set_rng_state, torch.get_rng_state())
            if self.device.type == "cuda" and self.device.index is not None:
                stack.enter_context(torch.cuda.device(self.device))
            if self.size > 1 and not dist.is_initialized():
                dist.init_process_group(dist.get_default_backend_for_device(self.device), timeout=PATIENCE)
                stack.callback(dist.destroy_process_group)
            if not self.first:  # it would only repeat the first one's notes
                stack.enter_context(redirect_stderr(io.StringIO()))
            yield

    def gather(self, numbers: Sequence[float]) -> list[tuple[float, ...]]:
        """For each of the numbers, its value in every process. It waits for them all."""
        if self.size == 1:
            return [(number,) for number in numbers]
        own = torch.tensor(numbers, dtype=torch.float64, device=self.device)
        everyone = [torch.empty_like(own) for _ in range(self.size)]
        dist.all_gather(everyone, own)
        return list(zip(*(each.tolist() for each in everyone), strict=True))

    def once(self, work: Callable[[], Result]) -> Result:
        """The first process does it, and all get its result or its error."""
        outcome: list[Any] = [None]
        if self.first:
            try:
                outcome = [work()]
            except (MiradaError, OSError) as error:
                outcome = [error]
        if self.size > 1:
            dist.broadcast_object_list(outcome, device=self.device)
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        return outcome[0]

    def in_turn(self, work: Callable[[], Result]) -> Result:
        """The first process does it before the others, which then find its files in place."""
        results: list[Result] = []
        self.once(lambda: results.append(work()))
        return results[0] if self.first else work()

    def shard(self, module: nn.Module) -> None:
        """With FSDP2, each process keeps a run of each parameter's rows, and the rest only while the module runs."""
        if self.sharded:
            from torch.distributed.device_mesh import init_device_mesh
            from torch.distributed.fsdp import fully_shard

            warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")  # none is changed in place
            unsharded = list(module.parameters())
            fully_shard(module, mesh=init_device_mesh(self.device.type, (self.size,)), reshard_after_forward=True)
            for parameter in set(unsharded) - set(module.parameters()):  # the checkpoint still knows them, so free them
                parameter.data = torch.empty(0, device=self.device)

    def replicated(self, module: nn.Module) -> nn.Module:
        """With DDP, each process has the whole model, and gradients are averaged while they are computed."""
        if self.size == 1 or self.sharded:
            return module
        # Each has made the same weights, and a rounded base has no values that could be sent.
        return nn.parallel.DistributedDataParallel(module, gradient_as_bucket_view=True, init_sync=False)

    def rows(self, count: int) -> slice:
        """The rows of a parameter that this process keeps."""
        each = -(-count // self.size)
        return (
            slice(min(count, self.rank * each), min(count, (self.rank + 1) * each)) if self.sharded else slice(0, count)
        )


def local(tensor: Any) -> Tensor:
    """This process's rows of a tensor that may be sharded."""
    tensor = tensor.detach()
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def whole(tensor: Any) -> Tensor:
    """All its rows. Every process has to ask."""
    tensor = tensor.detach()
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
