"""The steps between a block's products, each in one pass and with no temporary: rotation, RMS norm and the gate."""

import math
from typing import Any

from numba import types
from numba.extending import intrinsic
from torch import Tensor

from mirada.kernels import rowwise
from mirada.kernels.functions import ACTIVATIONS, GELU, SILU, SQRT_8_OVER_PI, activate, exp, normal_cdf, sigmoid
from mirada.kernels.jit import inlined
from mirada.kernels.kernel import Kernel
from mirada.kernels.memory import fields, floats, record_at
from mirada.kernels.target import LANES
from mirada.kernels.training.launch import empty, launch, require_floats
from mirada.kernels.vectors import FLOATS, INTS, Vector, load, multiply_add, splat, store, total, vector

GATE_ACTIVATIONS = ("silu", "gelu", "gelu_tanh")
NORM_GRADIENT = fields("x weight dy dx width", floats="eps")
GATING = fields("gate up hidden kept width activation")


def rotated(x: Tensor, turns: Tensor) -> Tensor:
    """x is [row, head, size], and `turns` has each row's cosines and then its sines."""
    (rows, heads, size), y = x.shape, empty(*x.shape)
    require_floats(x, turns, fitting=len(turns) == rows and turns.shape[1] <= size)
    _by_rows(rowwise.ROTATE, rows, x=x, turns=turns, y=y, half=turns.shape[1] // 2, size=size, heads=heads)
    return y


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    require_floats(x, weight, fitting=x.shape[1:] == weight.shape)
    _by_rows(rowwise.NORM, len(x), x=x, weight=weight, y=(y := empty(*x.shape)), width=len(weight), runs=1, eps=eps)
    return y


def rms_norm_gradient(x: Tensor, weight: Tensor, eps: float, dy: Tensor) -> Tensor:
    """That of x."""
    require_floats(x, weight, dy, fitting=x.shape == dy.shape == (len(x), *weight.shape))
    _by_rows(NORM_BACKWARD, len(x), x=x, weight=weight, dy=dy, dx=(dx := empty(*x.shape)), width=len(weight), eps=eps)
    return dx


def gated(gate: Tensor, up: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    """activation(gate) × up, and what `gated_gradient` needs: both in bfloat16, as the halves of one word."""
    require_floats(gate, up, fitting=gate.shape == up.shape)
    hidden, kept = empty(*gate.shape), empty(*gate.shape)
    tensors = {"gate": gate, "up": up, "hidden": hidden, "kept": kept}
    _by_rows(GATE, len(gate), width=gate.shape[1], activation=ACTIVATIONS[activation], **tensors)
    return hidden, kept


def gated_gradient(kept: Tensor, hidden: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    """The gradients of gate and up. `hidden` comes with the product's gradient, and is left with the product."""
    require_floats(kept, hidden, fitting=kept.shape == hidden.shape)
    gate, up = empty(*kept.shape), empty(*kept.shape)
    tensors = {"gate": gate, "up": up, "hidden": hidden, "kept": kept}
    _by_rows(GATE_BACKWARD, len(kept), width=kept.shape[1], activation=ACTIVATIONS[activation], **tensors)
    return gate, up


def _by_rows(kernel: Kernel, rows: int, **arguments: Any) -> None:
    launch(kernel, rows=rows, block=rowwise.BLOCK_ROWS, **arguments)


def _norm_backward(address: int, first: int, last: int, _: int, scratch: int) -> None:
    op = record_at(address, NORM_GRADIENT)
    width, weight = op.width, floats(op.weight)
    for row in range(first, last):
        x, dy, dx = floats(op.x) + row * width, floats(op.dy) + row * width, floats(op.dx) + row * width
        squares, along = splat(0.0), splat(0.0)
        for i in range(0, width, LANES):
            own, g = load(x + i, width - i), load(dy + i, width - i) * load(weight + i, width - i)
            squares, along = multiply_add(own, own, squares), multiply_add(own, g, along)
        variance = total(squares) / width + op.eps
        scale, share = splat(1 / math.sqrt(variance)), splat(total(along) / width / variance)
        for i in range(0, width, LANES):
            g = load(dy + i, width - i) * load(weight + i, width - i)
            store(dx + i, (g - load(x + i, width - i) * share) * scale, width - i)


@intrinsic
def _paired(_: Any, high: Any, low: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        high, low = (builder.add(builder.bitcast(x, INTS), INTS(0x8000)) for x in args)  # rounds to the nearest
        return builder.bitcast(builder.or_(builder.and_(high, INTS(-0x10000)), builder.lshr(low, INTS(16))), FLOATS)

    return vector(vector, vector), emit


@intrinsic
def _unpaired(_: Any, words: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        words = builder.bitcast(args[0], INTS)
        halves = builder.and_(words, INTS(-0x10000)), builder.shl(words, INTS(16))
        return context.make_tuple(builder, signature.return_type, [builder.bitcast(each, FLOATS) for each in halves])

    return types.UniTuple(vector, 2)(vector), emit


@inlined
def _share_and_slope(x: Vector, activation: int) -> tuple[Vector, Vector]:
    """Each of GATE_ACTIVATIONS is x times a share of it."""
    if activation == GELU:
        return normal_cdf(x), exp(x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
    linear, cubic = (1.0, 0.0) if activation == SILU else (SQRT_8_OVER_PI, 0.044715 * SQRT_8_OVER_PI)
    share = sigmoid(x * multiply_add(x * x, cubic, linear))
    return share, share * (1.0 - share) * multiply_add(x * x, 3 * cubic, linear)


def _gate(address: int, first: int, last: int, _: int, scratch: int) -> None:
    op = record_at(address, GATING)
    gates, ups, hidden, kept = floats(op.gate), floats(op.up), floats(op.hidden), floats(op.kept)
    end, activation = last * op.width, op.activation
    for i in range(first * op.width, end, LANES):
        gate, up = load(gates + i, end - i), load(ups + i, end - i)
        store(hidden + i, activate(gate, activation) * up, end - i)
        store(kept + i, _paired(gate, up), end - i)


def _gate_backward(address: int, first: int, last: int, _: int, scratch: int) -> None:
    op = record_at(address, GATING)
    gates, ups, hidden, kept = floats(op.gate), floats(op.up), floats(op.hidden), floats(op.kept)
    end, activation = last * op.width, op.activation
    for i in range(first * op.width, end, LANES):
        (gate, up), g = _unpaired(load(kept + i, end - i)), load(hidden + i, end - i)
        share, slope = _share_and_slope(gate, activation)
        store(gates + i, g * up * multiply_add(gate, slope, share), end - i)
        store(ups + i, g * (gate * share), end - i)
        store(hidden + i, up * (gate * share), end - i)


NORM_BACKWARD = Kernel(_norm_backward, NORM_GRADIENT)
GATE, GATE_BACKWARD = Kernel(_gate, GATING), Kernel(_gate_backward, GATING)
