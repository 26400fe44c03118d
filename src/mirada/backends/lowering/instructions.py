"""A program under construction, and the checks that its operands pass."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mirada.errors import InputError
from mirada.kernels import rowwise
from mirada.kernels.formats import Matrix
from mirada.kernels.kernel import Kernel
from mirada.kernels.program import Buffer, Call, Instruction, Program, Variable


class Instructions:
    """`matrix` gives a linear layer's packed weights, and `table` an embedding's, which may exist only as panels.

    With `cached`, self-attention adds its keys and values to the batch's caches, and sees all that they hold.
    `quantised` says that activations are rounded anyway, so the caches are float16, and an encoder's attention may
    round its products.
    """

    def __init__(
        self,
        matrix: Callable[[Tensor], Matrix],
        table: Callable[[Tensor], Matrix | Tensor],
        cached: bool,
        quantised: bool = False,
        threads: int = 1,
    ) -> None:
        self._threads = threads
        self._matrix, self._table, self._cached, self._quantised = matrix, table, cached, quantised
        self._cache_dtype = torch.float16 if quantised else torch.float32
        self._instructions: list[Instruction] = []
        self._scratch_bytes = 0
        self._written_in: dict[Hashable, int] = {}
        self._shared: dict[Hashable, Any] = {}
        self._all_rows = Variable(lambda call: call.batch.rows)
        self._positions = Buffer(self._all_rows, 0, Variable(lambda call: call.batch.positions))
        chosen = Variable(lambda call: call.batch.output_rows)
        self._output_rows = within(chosen, self._all_rows, "A wanted row is outside the batch of {:,}")
        self._output_count = Variable(lambda call: len(self._output_rows(call)))

    def input(self, number: int, width: int) -> Buffer:
        """Floats [row, width], or with a width of 0, ids [row]."""
        tail, dtype = ((width,), np.float32) if width else ((), np.int64)

        def checked(call: Call) -> np.ndarray:
            require(call.inputs[number].shape == (call.batch.rows, *tail), "an input")
            return np.ascontiguousarray(call.inputs[number], dtype)

        return Buffer(self._all_rows, width, Variable(checked))

    def finish(self, outputs: list[Buffer]) -> Program:
        return Program(sorted(self._instructions, key=lambda each: each.phase), outputs, self._scratch_bytes)

    def positions(self) -> Buffer:
        return self._positions

    def _add(self, kernel: Kernel, y: Any, reads: Any = None, **arguments: Any) -> Any:
        """An instruction that writes y, in the phase after the last one that writes its operands.

        `reads` are the panels of a matrix, which idle threads prefetch.
        """
        read = (value for value in arguments.values() if isinstance(value, Buffer | Variable))
        phase = self._written_in[y] = 1 + max((self._written_in.get(value, 0) for value in read), default=0)
        defaults = {"y": y, "rows": getattr(y, "rows", self._all_rows), "block": rowwise.BLOCK_ROWS, "parts": 1}
        self._instructions.append(Instruction(kernel, defaults | arguments, phase, reads))
        return y

    def _need_scratch(self, *sizes: int) -> None:
        self._scratch_bytes = max(self._scratch_bytes, *sizes)

    def _once(self, key: Hashable, make: Callable[[], Any]) -> Any:
        """Share between layers what is the same for all of them."""
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]


def require(fits: bool, what: str) -> None:
    if not fits:
        raise InputError(f"The shapes of {what} don't fit together")


def alike(buffer: Buffer, other: Buffer | None) -> bool:
    return other is None or (other.rows is buffer.rows and other.width == buffer.width)


def vector(values: Tensor | None, length: int) -> Tensor | None:
    if values is None:
        return None
    require(values.shape == (length,), "a layer's parameters")
    return values.detach().to("cpu", torch.float32).contiguous()


def within(indices: Variable, limit: Callable[[Call], int], complaint: str) -> Variable:
    def checked(call: Call) -> np.ndarray:
        values = np.ascontiguousarray(indices(call), np.int64)
        # Between two decoding steps, Python is the quicker for a few numbers. Unsigned, negative ones are too large.
        few = values.tolist() if len(values) < 32 else [int(np.maximum.reduce(values.view(np.uint64)))]
        if few and not 0 <= min(few) <= max(few) < limit(call):
            raise InputError(complaint.format(limit(call)))
        return values

    return Variable(checked)
