"""Packs each matrix when a sample of input first reaches it, so that its rounding suits the inputs that it gets.

The network's own code runs once, on PyTorch, and fetches each parameter only for the call that uses it. So nothing here
knows any family, and the checkpoint is never in memory. A packed matrix does its own multiplying, which is quick, and
gives later layers the inputs that they will really get.
"""

import weakref
from collections.abc import Callable
from contextlib import closing
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from mirada.backends.cpu import CpuBackend
from mirada.backends.pytorch import evaluating
from mirada.compiler.graph import DESCRIBE_ONLY, map_tensors
from mirada.compiler.tracing import without_hooks
from mirada.engine.progress import FittingProgress
from mirada.kernels.formats.error_feedback import InputStatistics
from mirada.machine import return_freed_memory

LARGE_MATRIX = 2**22


def calibrate(
    backend: CpuBackend, network: nn.Module, value: Callable[..., Tensor], read_sample: Callable[[], None]
) -> None:
    """`read_sample` calls the network. Hooks stay out of it, and no parameter is changed."""
    calibration = _Calibration(backend, value)
    # PyTorch's sums depend on its number of threads, and the packed weights must not.
    with evaluating(1), without_hooks(network), closing(calibration.progress):
        with calibration:
            read_sample()
        for weight in list(calibration.waiting):  # tables, experts that no token chose, and the like
            calibration.pack(weight, None)
    return_freed_memory()


class _Calibration(TorchFunctionMode):
    def __init__(self, backend: CpuBackend, value: Callable[..., Tensor]) -> None:
        super().__init__()
        self._backend, self._value = backend, value
        self.waiting = {weight: None for weight, bits in backend.bits.items() if bits <= 8}
        self.progress = FittingProgress(backend.precision, sum(weight.numel() for weight in self.waiting))
        self._measured: tuple[Callable[[], Tensor | None], InputStatistics | None] = (lambda: None, None)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and not kwargs and args[1] in self._backend.bits:
            return self._linear(*args)
        if func is F.embedding and isinstance(args[1], nn.Parameter):
            return self._value(args[1])[args[0]].float()
        if func not in DESCRIBE_ONLY:
            args, kwargs = map_tensors(self._with_values, (args, kwargs))
        return func(*args, **kwargs or {})

    def pack(self, weight: Tensor, inputs: InputStatistics | None) -> None:
        self._backend.pack(weight, self._value(weight), inputs)
        del self.waiting[weight]
        self.progress.advance(weight.numel())
        if weight.numel() >= LARGE_MATRIX:
            return_freed_memory()

    def _with_values(self, tensor: Tensor) -> Tensor:
        return self._value(tensor).float() if isinstance(tensor, nn.Parameter) else tensor

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]).float()
        if weight in self.waiting:
            if self._measured[0]() is not x:  # queries, keys and values share theirs
                self._measured = weakref.ref(x), InputStatistics.of(rows, self._backend.precision == "int4")
            self.pack(weight, self._measured[1])
        elif self._backend.bits[weight] > 8:
            self._backend.pack(weight, self._value(weight))
        if isinstance(x, LastInput):
            return x.new_zeros(len(weight))
        y = self._backend.multiply(rows, weight, None if bias is None else self._with_values(bias))
        return y.view(*x.shape[:-1], len(weight))


class LastInput(Tensor):
    """The input of an output layer, whose logits are not wanted: they would take more memory than all the rest."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
