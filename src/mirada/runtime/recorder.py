"""The operations that keep what passes through them: an `Ops` for the same forward pass that does every task."""

from collections.abc import Collection, Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from mirada.nn import Block
from mirada.ops import Heads, PlainOps, ScoreBias
from mirada.ops.plain import split_heads
from mirada.runtime.backends import Plain, torch_threads
from mirada.runtime.engine import Engine, Inputs, Reading


class Attended(NamedTuple):
    bias: ScoreBias | None
    q: np.ndarray  # [head, token, size]
    k: np.ndarray
    v: np.ndarray


class Recorder(PlainOps):
    """Reads one sequence. A packed matrix is unpacked for one product and dropped, so the model stays as it is.

    It keeps what goes into each attention layer of `watched`, and what goes into and comes out of each block of it.
    `off` has, for an attention layer, the heads whose output becomes zeros.
    """

    def __init__(self, engine: Engine, watched: Collection[nn.Module], off: Mapping[Any, Collection[int]]) -> None:
        super().__init__()
        self.attended: dict[Hashable, Attended] = {}
        self.states: dict[nn.Module, tuple[np.ndarray, np.ndarray]] = {}
        self._engine, self._watched, self._off = engine, watched, off
        self._memory: dict[Hashable, tuple[Tensor, Tensor]] = {}

    def read(self, reading: Reading) -> None:
        network = self._engine.network
        with self._engine.lock, torch.no_grad(), self._watching(), torch_threads(self._engine.threads):
            if reading.source:
                network.remember(*self._tensors(reading.source), ops=self)
            (getattr(network, "hidden", None) or network.decoder)(*self._tensors(reading.inputs), ops=self)

    def embed(self, ids: Tensor, table: Tensor, *, offset: int = 0, **options: Any) -> Tensor:
        rows = self._stored(table)[ids + offset]
        return super().embed(torch.arange(len(rows), device=rows.device), self._widened(rows), **options)

    def norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, centre: bool) -> Tensor:
        return super().norm(x, weight, self._widened(bias), eps, centre)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None, **options: Any) -> Tensor:
        return super().linear(x, self._widened(self._stored(weight)), self._widened(bias), **options)

    def attend(
        self,
        layer: Hashable,
        heads: Heads,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        cross: bool = False,
        bias: ScoreBias | None = None,
        dropout: float = 0.0,
    ) -> Tensor:
        if cross:
            k, v = self._memory.pop(layer)
        if layer in self._watched:
            kept = bias and replace(bias, table=bias.table.detach().to("cpu", torch.float32, copy=True))
            self.attended[layer] = Attended(kept, *(_array(split_heads(x, heads)) for x in (q, k, v)))
        mixed = super().attend(layer, heads, q, k, v, cross=cross, bias=bias).contiguous()
        mixed.unflatten(-1, (heads.count, -1))[:, list(self._off.get(layer, ()))] = 0
        return mixed

    def remember(self, layer: Hashable, heads: Heads, k: Tensor, v: Tensor) -> None:
        self._memory[layer] = k, v

    def dropout(self, x: Tensor, rate: float) -> Tensor:
        return x

    @contextmanager
    def _watching(self) -> Iterator[None]:
        def keep(block: nn.Module, inputs: tuple[Tensor, ...], options: dict[str, Any], output: Tensor) -> None:
            if options.get("ops") is self:
                self.states[block] = _array(inputs[0]), _array(output)

        with ExitStack() as hooks:
            for block in (module for module in self._watched if isinstance(module, Block)):
                hooks.enter_context(block.register_forward_hook(keep, with_kwargs=True))
            yield

    @property
    def _on_pytorch(self) -> bool:
        return isinstance(self._engine.backend, Plain)

    def _stored(self, parameter: Any) -> Tensor:
        return parameter if self._on_pytorch else self._engine.backend.value(parameter)

    def _widened(self, tensor: Any) -> Any:
        """The kernels keep 16-bit weights as they were stored, and compute in float32."""
        return tensor if tensor is None or self._on_pytorch else tensor.float()

    def _tensors(self, inputs: Inputs) -> list[Tensor]:
        like = next(self._engine.network.parameters()) if self._on_pytorch else torch.empty(0)
        return [torch.tensor(x).to(like.device, like.dtype if x.dtype.kind == "f" else None) for x in inputs]


def _array(x: Tensor) -> np.ndarray:
    return x.float().cpu().contiguous().numpy()
