"""The operations that need no cache: look-ups, norms, linear layers and rotation."""

from typing import Any

from torch import Tensor

from mirada.backends.lowering.instructions import Instructions, alike, require, vector, within
from mirada.kernels import linear, rowwise
from mirada.kernels.formats import Matrix
from mirada.kernels.formats.floats import STORAGE
from mirada.kernels.functions import ACTIVATIONS
from mirada.kernels.kernel import Kernel
from mirada.kernels.program import Buffer, Call, Variable
from mirada.nn import RotaryPositions
from mirada.nn.positions import StretchingRotary


class RowOperations(Instructions):
    def embed(self, ids: Buffer, table: Tensor, scale: float = 1.0, plus: Buffer | None = None) -> Buffer:
        held, y = self._table(table), Buffer(ids.rows, table.shape[-1])
        if isinstance(held, Matrix):
            shape, (kernel, arguments) = (held.outputs, held.inputs), held.look_up()
        else:
            require(held.is_cpu and held.dtype in STORAGE, "an embedding")
            shape, kernel = (len(held), held.shape[-1]), rowwise.embed_kernel(STORAGE[held.dtype])
            arguments = {"table": held.contiguous(), "width": y.width, "plane": 0}
        require(table.shape == shape and alike(y, plus), "an embedding")
        assert ids.home and not ids.width
        checked = within(ids.home, lambda _: shape[0], "An id or position is outside the model's table of {:,}")
        return self._add(kernel, y, ids=checked, scale=scale, plus=plus, **arguments)

    def select(self, x: Buffer) -> Buffer:
        """A look-up in x, as in an embedding table."""
        require(x.rows is self._all_rows, "a choice of rows")
        kernel, y = rowwise.embed_kernel("float32"), Buffer(self._output_count, x.width)
        return self._add(kernel, y, ids=self._output_rows, table=x, width=x.width, plane=0, scale=1.0, plus=None)

    def norm(self, x: Buffer, weight: Tensor, eps: float, centre: bool, bias: Tensor | None = None) -> Buffer:
        width = len(weight)
        require(x.width % width == 0, "a norm")
        vectors = {"weight": vector(weight, width), "bias": vector(bias, width)}
        y = Buffer(x.rows, x.width)
        return self._add(rowwise.NORM, y, x=x, width=width, runs=x.width // width, centre=centre, eps=eps, **vectors)

    def linear(self, x: Buffer, weight: Tensor, bias: Tensor | None = None, **epilogue: Any) -> Buffer:
        matrix = self._matrix(weight)
        y = Buffer(x.rows, matrix.outputs)
        require(x.width == matrix.inputs, "a linear layer")
        if step := matrix.input_step():
            self._need_scratch(step.scratch_bytes)
            x = self._add(step.kernel, Buffer(x.rows, step.width), x=x, **step.arguments)
        self._need_scratch(linear.SCRATCH_BYTES)
        kernel, arguments = product_call(matrix, x, x.width, bias)
        return self._add(kernel, y, matrix.panels, **arguments, **_epilogue(y, **epilogue))

    def elementwise(self, x: Buffer, scale: float = 1.0, factors: Buffer | None = None, **epilogue: Any) -> Buffer:
        return self.columns(x, 0, x.width, scale, factors, **epilogue)

    def columns(
        self, x: Buffer, start: int, count: int, scale: float = 1.0, factors: Buffer | None = None, **epilogue: Any
    ) -> Buffer:
        require(alike(Buffer(x.rows, 1), factors) and 0 <= start <= x.width - count, "a product")
        y, scales = Buffer(x.rows, count), {"scale": scale, "factors": factors}
        source = {"x": x, "x_stride": x.width, "x_start": start}
        return self._add(rowwise.ELEMENTWISE, y, width=count, **source, **scales, **_epilogue(y, **epilogue))

    def neighbours(self, x: Buffer, size: int) -> Buffer:
        require(x.rows is self._all_rows and not self._cached, "a convolution")
        y, rows = Buffer(x.rows, x.width * size), {"positions": self._positions, "count": x.rows}
        return self._add(rowwise.NEIGHBOURS, y, x=x, width=x.width, size=size, **rows)

    def rotate(self, x: Buffer, rotary: RotaryPositions) -> Buffer:
        half, size = len(rotary.frequencies), rotary.head_size
        require(x.width % size == 0 and 2 * half <= size and x.rows is self._all_rows, "a rotation")
        turns, y = self._once(rotary, lambda: self._turns(rotary)), Buffer(x.rows, x.width)
        return self._add(rowwise.ROTATE, y, x=x, turns=turns, half=half, size=size, heads=x.width // size)

    def _turns(self, rotary: RotaryPositions) -> Buffer:
        def by_row(call: Call) -> Any:
            return vector(rotary.frequencies_for(call.batch.text_lengths).flatten(), call.batch.rows * half)

        half, stretches = len(rotary.frequencies), isinstance(rotary, StretchingRotary)
        frequencies = Variable(by_row) if stretches else vector(rotary.frequencies, half)
        angles = {"positions": self._positions, "frequencies": frequencies, "frequency_stride": half * stretches}
        return self._add(
            rowwise.TURNS, Buffer(self._all_rows, 2 * half), half=half, magnitude=rotary.magnitude, **angles
        )


def product_call(matrix: Matrix, x: Buffer, x_stride: int, bias: Tensor | None) -> tuple[Kernel, dict[str, Any]]:
    """The linear kernel, with all its arguments but y and the epilogue."""
    return linear.linear_kernel(matrix.inner_product), {
        "block": linear.BLOCK_ROWS,
        "parts": matrix.panels.shape[1],
        "plane": matrix.panels[0].nbytes,
        "x": x,
        "weight": matrix.panels,
        "x_stride": x_stride,
        "steps": matrix.steps,
        "tail": matrix.tail,
        "outputs": matrix.outputs,
        "bias": vector(bias, matrix.outputs),
    }


def _epilogue(
    y: Buffer, activation: str | None = None, times: Any = None, plus: Buffer | None = None
) -> dict[str, Any]:
    gate = times if isinstance(times, Buffer) else None
    require(alike(y, gate) and alike(y, plus), "a gate or a residual")
    gating = {"times": gate or vector(times, y.width), "times_stride": y.width if gate else 0}
    return {"activation": ACTIVATIONS[activation], "plus": plus, **gating}
