"""Runs graphs on the CPU kernels. Matrices are packed as they load, and their parameters are left without values."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from mirada.backends.batch import Batch
from mirada.backends.executable import Segment
from mirada.backends.lowering import ProgramBuilder
from mirada.backends.pytorch import evaluating
from mirada.backends.widths import matrix_bits
from mirada.compiler.graph import Node, evaluate
from mirada.kernels.formats import FloatMatrix, GroupedMatrix, Int8Matrix, Matrix, Packer
from mirada.kernels.formats.blocks import BlockMatrix, Blocks
from mirada.kernels.formats.error_feedback import InputStatistics
from mirada.kernels.precompile import precompile
from mirada.kernels.target import TARGET
from mirada.kernels.thread_pool import thread_pool


class CpuBackend:
    description = f"CPU kernels, {TARGET.name}"
    like = torch.empty(0, dtype=torch.float32, device="cpu")

    def __init__(self, modules: Iterable[nn.Module], precision: str, threads: int, reload: Any = None) -> None:
        """A quantised matrix's exact values stay in its parameter, unless `reload` can give them again."""
        precompile(precision)
        self.precision, self._threads, self._reload = precision, threads, reload
        modules = list(modules)
        self.bits = matrix_bits(modules, precision)
        self._tables = {module.weight for module in modules if isinstance(module, nn.Embedding)}
        self._packer = Packer(threads)
        self._matrices: dict[Tensor, Matrix] = {}
        self._values: dict[Tensor, Tensor] = {}
        self._draft: dict[Tensor, Matrix] = {}
        self.quantised: dict[Tensor, BlockMatrix] = {}  # those that came so, and stay so in any precision

    @property
    def can_draft(self) -> bool:
        """Whether an 8-bit copy would be quicker than the weights themselves."""
        return self.precision == "float32" and not self.quantised

    @property
    def has_draft(self) -> bool:
        return bool(self._draft)

    @property
    def weight_bytes(self) -> int:
        """All that it holds, with scales and tables."""
        parts = (part for matrix in self._matrices.values() for part in vars(matrix).values())
        return sum(getattr(part, "nbytes", 0) for part in [*parts, *self._values.values()])

    def pack(self, weight: Tensor, value: Tensor, inputs: InputStatistics | None = None) -> None:
        """Only the first call for a weight counts. Its parameter stays as it is, until `hold`."""
        if weight in self._matrices:
            return
        if (bits := self.bits[weight]) < 8:
            self._matrices[weight] = GroupedMatrix.pack(value, self._packer, bits, inputs)
        elif bits == 8:
            self._matrices[weight] = Int8Matrix.pack(value, self._packer, inputs)
        else:
            self._matrices[weight] = FloatMatrix.pack(value, self._packer)

    def multiply(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """One linear layer, outside any graph. x is [row, input]."""
        builder = ProgramBuilder(self._matrix, self._table, cached=False)
        program = builder.finish([builder.linear(builder.input(0, x.shape[1]), weight, bias)])
        return torch.from_numpy(program.run(thread_pool(self._threads), [x.numpy()], Batch([len(x)]))[0])

    def hold(self, parameter: nn.Parameter, value: Tensor | Blocks | BlockMatrix) -> None:
        if isinstance(value, Blocks):
            is_matrix = parameter in self.bits or parameter in self._tables
            value = BlockMatrix.pack(value, self._packer) if is_matrix else value.widen()
        if isinstance(value, BlockMatrix):
            self._matrices[parameter] = self.quantised[parameter] = value
            parameter.data = torch.tensor(torch.nan).expand(value.outputs, value.inputs)
            return
        keeps_values = parameter not in self.bits
        if not keeps_values:
            self.pack(parameter, value)
            exact_look_ups = parameter in self._tables and self.bits[parameter] == 8
            keeps_values = exact_look_ups or not (self._reload or isinstance(self._matrices[parameter], FloatMatrix))
        if keeps_values:
            parameter.data = self._values[parameter] = value.clone(memory_format=torch.contiguous_format)
        else:
            parameter.data = torch.tensor(torch.nan).expand(value.shape)

    def held(self, parameter: Tensor) -> tuple[Matrix | None, Tensor | None]:
        """What `hold` has made of it."""
        return self._matrices.get(parameter), self._values.get(parameter)

    def adopt(self, held: dict[Tensor, tuple[Matrix | None, Tensor | None]]) -> None:
        """Takes what `held` once gave, in the place of all that it holds."""
        self._matrices = {parameter: matrix for parameter, (matrix, _) in held.items() if matrix is not None}
        self._values = {parameter: value for parameter, (_, value) in held.items() if value is not None}
        self.quantised = {key: each for key, each in self._matrices.items() if isinstance(each, BlockMatrix)}
        self._packer, nothing = Packer(self._threads), torch.tensor(torch.nan)
        for parameter, (_, value) in held.items():
            parameter.data = nothing.expand(parameter.shape) if value is None else value

    def adopt_draft(self, matrices: dict[Tensor, Matrix]) -> None:
        """For drafting steps to use, in the place of a copy in 8 bits."""
        self._draft = matrices

    def value(self, parameter: Tensor) -> Tensor:
        """Exactly as it was given to `hold`."""
        if isinstance(matrix := self._matrices.get(parameter), FloatMatrix):
            return matrix.unpack()
        if isinstance(matrix, BlockMatrix):
            return matrix.unpack(self._threads)
        if parameter in self._values:
            return self._values[parameter]
        return self._reload(parameter) if matrix else parameter.detach()

    def constant(self, tensor: Tensor) -> Tensor:
        held = tensor in self._matrices or tensor in self._values
        return self.value(tensor).float() if held else tensor

    def tensor(self, value: Any) -> Tensor:
        return torch.as_tensor(value)

    def in_python(self) -> AbstractContextManager[None]:
        return evaluating(self._threads)

    def segment(self, nodes: list[Node], inputs: list[Node], outputs: list[Node], cached: bool, draft: bool) -> Segment:
        matrix = self._draft_matrix if draft else self._matrix
        builder = ProgramBuilder(matrix, self._table, cached, self.precision != "float32", self._threads)
        buffers = evaluate(nodes, {node: builder.input(n, node.width) for n, node in enumerate(inputs)}, builder)
        program = builder.finish([buffers[node] for node in outputs])
        return lambda batch, values: program.run(thread_pool(self._threads), values, batch, batch.cache_version)

    def _table(self, tensor: Tensor) -> Matrix | Tensor:
        matrix = self._matrices.get(tensor)
        return self.value(tensor) if matrix is None or isinstance(matrix, Int8Matrix) else matrix

    def _matrix(self, weight: Tensor) -> Matrix:
        """One that a module computes from its parameters is packed as the graph is compiled."""
        return self._matrices.get(weight) or FloatMatrix.pack(self.value(weight), self._packer)

    def _draft_matrix(self, weight: Tensor) -> Matrix:
        if weight not in self._draft:
            exact = self._matrix(weight)
            assert isinstance(exact, FloatMatrix)
            self._draft[weight] = Int8Matrix.of_floats(exact, self._packer)
        return self._draft[weight]
