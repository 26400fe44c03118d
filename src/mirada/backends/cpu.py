"""Runs graphs on the CPU kernels. Matrices are packed as they load, and their parameters are left without values."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from mirada.backends.executable import Segment
from mirada.backends.lowering import ProgramBuilder
from mirada.backends.pytorch import evaluating
from mirada.compiler.graph import Node, evaluate
from mirada.kernels.formats import FORMATS, FloatMatrix, Int8Matrix, Matrix, Packer
from mirada.kernels.precompile import precompile
from mirada.kernels.target import TARGET
from mirada.kernels.thread_pool import thread_pool

FEWEST_QUANTISED_OUTPUTS = 16  # a classifier's last layer costs nothing, and decides the result


class CpuBackend:
    description = f"CPU kernels, {TARGET.name}"
    like = torch.empty(0, dtype=torch.float32, device="cpu")

    def __init__(self, modules: Iterable[nn.Module], precision: str, threads: int, reload: Any = None) -> None:
        """A quantised matrix's exact values stay in its parameter, unless `reload` can give them again."""
        precompile()
        self._format, self._threads, self._reload = FORMATS[precision], threads, reload
        modules = list(modules)
        self._linear_weights = {module.weight for module in modules if isinstance(module, nn.Linear)}
        self._tables = {module.weight for module in modules if isinstance(module, nn.Embedding)}
        self._packer = Packer(threads)
        self._matrices: dict[Tensor, Matrix] = {}
        self._values: dict[Tensor, Tensor] = {}
        self._draft: dict[Tensor, Matrix] = {}

    @property
    def can_draft(self) -> bool:
        """Whether an 8-bit copy would be quicker than the weights themselves."""
        return self._format is FloatMatrix

    @property
    def has_draft(self) -> bool:
        return bool(self._draft)

    def hold(self, parameter: nn.Parameter, value: Tensor) -> None:
        keeps_values = parameter not in self._linear_weights
        if not keeps_values:
            kind = self._format if len(value) >= FEWEST_QUANTISED_OUTPUTS else FloatMatrix
            self._matrices[parameter] = kind.pack(value, self._packer)
            keeps_values = kind is not FloatMatrix and (
                parameter in self._tables or not self._reload
            )  # look-ups stay exact
        if keeps_values:
            parameter.data = self._values[parameter] = value.clone(memory_format=torch.contiguous_format)
        else:
            parameter.data = torch.tensor(torch.nan).expand(value.shape)

    def value(self, parameter: Tensor) -> Tensor:
        """Exactly as it was given to `hold`."""
        held = self._table(parameter)
        return held.unpack() if isinstance(held, FloatMatrix) else held

    def constant(self, tensor: Tensor) -> Tensor:
        held = tensor in self._matrices or tensor in self._values
        return self.value(tensor).float() if held else tensor

    def tensor(self, value: Any) -> Tensor:
        return torch.as_tensor(value)

    def in_python(self) -> AbstractContextManager[None]:
        return evaluating(self._threads)

    def segment(self, nodes: list[Node], inputs: list[Node], outputs: list[Node], cached: bool, draft: bool) -> Segment:
        builder = ProgramBuilder(self._draft_matrix if draft else self._matrix, self._table, cached)
        buffers = evaluate(nodes, {node: builder.input(n, node.width) for n, node in enumerate(inputs)}, builder)
        program = builder.finish([buffers[node] for node in outputs])
        return lambda batch, values: program.run(thread_pool(self._threads), values, batch, batch.cache_version)

    def _table(self, tensor: Tensor) -> FloatMatrix | Tensor:
        matrix = self._matrices.get(tensor)
        if isinstance(matrix, FloatMatrix):
            return matrix
        if tensor in self._values:
            return self._values[tensor]
        return self._reload(tensor) if matrix else tensor.detach()

    def _matrix(self, weight: Tensor) -> Matrix:
        """One that a module computes from its parameters is packed as the graph is compiled."""
        return self._matrices.get(weight) or FloatMatrix.pack(self.value(weight), self._packer)

    def _draft_matrix(self, weight: Tensor) -> Matrix:
        if weight not in self._draft:
            exact = self._matrix(weight)
            assert isinstance(exact, FloatMatrix)
            self._draft[weight] = Int8Matrix.of_floats(exact, self._packer)
        return self._draft[weight]
