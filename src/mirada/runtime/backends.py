"""The two places where weights can live and a forward pass can run."""

import os
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mirada.nn import Embedding, Linear
from mirada.ops.batch import Batch
from mirada.ops.batched import BatchOps
from mirada.ops.cpu.packing import Packed, Packer, Quantised
from mirada.ops.cpu.precompile import precompile
from mirada.ops.cpu.program import Program
from mirada.ops.cpu.recording import Recording
from mirada.ops.cpu.target import TARGET
from mirada.ops.cpu.team import team
from mirada.runtime.graphs import Graphs

# A method of the network. It takes a tensor for each input, and `ops`, and returns a tensor, a tuple of them, or None.
Forward = Callable[..., Any]
Reload = Callable[[nn.Parameter], Tensor]
FEWEST_QUANTISED_OUTPUTS = 16  # a classifier's last layer costs nothing, and decides the result

# A forked child has none of the threads of PyTorch's OpenMP, and would wait for them for ever.
_FIRST_PROCESS = os.getpid()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))


class Kernels:
    """Matrices are packed, and their parameters are left as stand-ins. Each forward pass is recorded once."""

    def __init__(self, network: nn.Module, threads: int, int8: bool, reload: Reload | None) -> None:
        """8 bits lose a matrix's exact values, so its parameter keeps them unless they can be reloaded."""
        precompile()
        self.threads, self.int8, self._reload = threads, int8, reload
        self.description = f"CPU kernels, {TARGET.name}"
        self._matrices = {module.weight for module in network.modules() if isinstance(module, Linear)}
        self._tables = {module.weight for module in network.modules() if isinstance(module, Embedding)}
        self._packer = Packer(threads)
        self._packed: dict[Tensor, Packed] = {}
        self._quantised: dict[Tensor, Quantised] = {}  # the weights of an int8 model, or the draft of a float32 one
        self._programs: dict[Hashable, Program] = {}

    @property
    def has_draft(self) -> bool:
        return bool(self._quantised) and not self.int8

    def hold(self, parameter: nn.Parameter, value: Tensor) -> None:
        keeps_values = parameter not in self._matrices
        if not keeps_values:
            if self.int8 and len(value) >= FEWEST_QUANTISED_OUTPUTS:
                self._quantised[parameter] = self._packer.quantise(self._packer.pack(value, passing=True))
                keeps_values = parameter in self._tables or not self._reload  # look-ups stay exact
            else:
                self._packed[parameter] = self._packer.pack(value)
        if keeps_values:
            parameter.data = value.clone(memory_format=torch.contiguous_format)
        else:
            parameter.data = torch.tensor(torch.nan).expand(value.shape)

    def value(self, parameter: nn.Parameter) -> Tensor:
        if parameter in self._packed:
            return self._packed[parameter].unpack()
        lost = parameter in self._quantised and parameter not in self._tables
        return self._reload(parameter) if lost and self._reload else parameter.data

    def run(self, forward: Forward, batch: Batch, *inputs: np.ndarray, draft: bool = False) -> list[np.ndarray]:
        key = (forward, batch.past is None, batch.wanted is None, len(inputs), draft)
        if key not in self._programs:
            ops = Recording(self._packed, self._draft_matrix if draft else self._matrix, batch)
            outputs = forward(*(ops.input(number, example) for number, example in enumerate(inputs)), ops=ops)
            self._programs[key] = ops.finish(_listed(outputs))
        return self._programs[key].run(team(self.threads), batch, inputs)

    def _matrix(self, weight: Tensor) -> Packed | Quantised:
        return self._packed.get(weight) or self._quantised[weight]

    def _draft_matrix(self, weight: Tensor) -> Quantised:
        if weight not in self._quantised:
            self._quantised[weight] = self._packer.quantise(self._packed[weight])
        return self._quantised[weight]


class Plain:
    """The parameters hold the weights, and may be edited at any time."""

    def __init__(self, network: nn.Module, threads: int, device: torch.device, dtype: torch.dtype) -> None:
        self.threads = threads
        self.description = f"PyTorch, {device}"
        self.graphs: Graphs | None = None  # only while nobody can edit the network
        self._network, self._device, self._dtype = network, device, dtype
        layers = (layer for layer in network.modules() if isinstance(layer, Linear) and layer.overflows_float16)
        self._wide = {parameter for layer in layers for parameter in layer.parameters() if dtype == torch.float16}
        for buffer in network.buffers():
            buffer.data = buffer.data.to(device, dtype)

    def hold(self, parameter: nn.Parameter, value: Tensor) -> None:
        dtype = torch.float32 if parameter in self._wide else self._dtype
        parameter.data = value.to(self._device, dtype, copy=True, memory_format=torch.contiguous_format)

    def value(self, parameter: nn.Parameter) -> Tensor:
        return parameter.data.cpu()

    def run(self, forward: Forward, batch: Batch, *inputs: np.ndarray, draft: bool = False) -> list[np.ndarray]:
        if self.graphs and self.graphs.suit(batch):
            with torch.no_grad():
                return [_array(self.graphs.run(forward, batch, *inputs))]
        like = next(self._network.parameters())  # the user may have moved the network
        tensors = [torch.tensor(x).to(like.device, like.dtype if x.dtype.kind == "f" else None) for x in inputs]
        with torch_threads(self.threads), torch.no_grad():
            return [_array(output) for output in _listed(forward(*tensors, ops=BatchOps(batch)))]


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """PyTorch's thread count is the whole process's, so the user's own is put back."""
    before = torch.get_num_threads()
    torch.set_num_threads(count if os.getpid() == _FIRST_PROCESS else 1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _array(x: Tensor) -> np.ndarray:
    """A GPU copies several times as fast into pinned memory, which PyTorch also reuses."""
    return (torch.empty(x.shape, pin_memory=True).copy_(x.float()) if x.is_cuda else x.float().cpu()).numpy()


def _listed(outputs: Any) -> list[Any]:
    return [] if outputs is None else list(outputs) if isinstance(outputs, tuple) else [outputs]
