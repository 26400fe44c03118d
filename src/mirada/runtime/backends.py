"""The two places where weights can live and a forward pass can run."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mirada.nn import Linear
from mirada.ops.batch import Batch
from mirada.ops.cpu.packing import Packed, Packer
from mirada.ops.cpu.program import Program
from mirada.ops.cpu.recording import Recording
from mirada.ops.cpu.target import TARGET
from mirada.ops.cpu.team import team
from mirada.ops.plain import BatchOps

# A method of the network. It takes a tensor for each input, and `ops`, and returns a tensor, a tuple of them, or None.
Forward = Callable[..., Any]


class Kernels:
    """Matrices are packed, and their parameters are left as stand-ins. Each forward pass is recorded once."""

    def __init__(self, network: nn.Module, threads: int) -> None:
        self.threads = threads
        self.description = f"CPU kernels, {TARGET.name}"
        self._matrices = {module.weight for module in network.modules() if isinstance(module, Linear)}
        self._packer = Packer()
        self._packed: dict[Tensor, Packed] = {}
        self._programs: dict[Hashable, Program] = {}

    def hold(self, parameter: nn.Parameter, value: Tensor) -> None:
        if parameter in self._matrices:
            self._packed[parameter] = self._packer.pack(value)
            parameter.data = torch.tensor(torch.nan).expand(value.shape)
        else:
            parameter.data = value.clone(memory_format=torch.contiguous_format)

    def value(self, parameter: nn.Parameter) -> Tensor:
        return self._packed[parameter].unpack() if parameter in self._packed else parameter.data

    def run(self, forward: Forward, batch: Batch, *inputs: np.ndarray) -> list[np.ndarray]:
        key = (forward, batch.past is None, batch.wanted is None, len(inputs))
        if key not in self._programs:
            ops = Recording(self._packed, batch)
            outputs = forward(*(ops.input(number, example) for number, example in enumerate(inputs)), ops=ops)
            self._programs[key] = ops.finish(_listed(outputs))
        return self._programs[key].run(team(self.threads), batch, inputs)


class Plain:
    """The parameters hold the weights, and may be edited at any time."""

    def __init__(self, network: nn.Module, threads: int, device: torch.device, dtype: torch.dtype) -> None:
        self.threads = threads
        self.description = f"PyTorch, {device}"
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

    def run(self, forward: Forward, batch: Batch, *inputs: np.ndarray) -> list[np.ndarray]:
        like = next(self._network.parameters())  # the user may have moved the network
        tensors = [torch.tensor(x).to(like.device, like.dtype if x.dtype.kind == "f" else None) for x in inputs]
        threads_before = torch.get_num_threads()
        torch.set_num_threads(self.threads)
        try:
            with torch.no_grad():
                return [output.float().cpu().numpy() for output in _listed(forward(*tensors, ops=BatchOps(batch)))]
        finally:
            torch.set_num_threads(threads_before)


def _listed(outputs: Any) -> list[Any]:
    return [] if outputs is None else list(outputs) if isinstance(outputs, tuple) else [outputs]
