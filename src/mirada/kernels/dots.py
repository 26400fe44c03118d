"""The 8-bit dot product: each of 16 lanes adds products of bytes, four from each word, to a 32-bit sum.

AVX2 has no instruction for it, only one that adds two products into 16 bits. Widening costs as much as multiplying, so
there a dot takes four words and widens once. `int8` keeps each of these "short sums" of eight products in range.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from mirada.kernels.memory import I8, I32, I64, call
from mirada.kernels.target import LANES, TARGET
from mirada.kernels.vectors import INTS

SHORTS = ir.VectorType(ir.IntType(16), 16)
SHORT_SUMS = TARGET.dot == "AVX2"
# x86 multiplies unsigned bytes by signed ones, so there the weights are stored with this added.
WEIGHT_OFFSET = 128 if SHORT_SUMS or TARGET.dot.startswith("VNNI") else 0
# The words of weights and of x in one dot. The fifth takes the weights' offset back out of the short sums.
WEIGHT_WORDS, X_WORDS = (4, 5) if SHORT_SUMS else (1, 1)


def x_words(inputs: int) -> int:
    return inputs // 4 // WEIGHT_WORDS * X_WORDS


def emit_dot(builder: Any, x: list[Any], weights: list[Any], sums: Any) -> Any:
    """All are vectors of 32-bit lanes, and x is the same in every lane."""
    lanes, emit = FORMS[TARGET.dot]
    parts = [
        emit(
            builder,
            _part(builder, sums, at, lanes),
            *(_part(builder, each, at, lanes) for each in weights),
            *(_part(builder, each, 0, lanes) for each in x),
        )
        for at in range(0, LANES, lanes)
    ]
    while len(parts) > 1:
        both = _numbers(range(2 * parts[0].type.count))
        parts = [builder.shuffle_vector(low, high, both) for low, high in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


@intrinsic
def store_x(_: Any, pointer: Any, words: Any) -> Any:
    """Write 16 words of bytes as `emit_dot` takes them."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        def put(place: int, value: Any) -> None:
            builder.store(value, builder.bitcast(builder.gep(args[0], [I64(place)]), value.type.as_pointer()), align=4)

        words = builder.bitcast(args[1], INTS)
        if not SHORT_SUMS:
            return put(0, words)
        for half in (0, 1):
            eight = _part(builder, words, 8 * half, 8)
            excess = _pairs(builder, eight.type(-0x7F7F7F80), eight)  # every byte is WEIGHT_OFFSET
            for bit in (2, 4):
                partners = ir.VectorType(I32, 16)([lane ^ bit for lane in range(16)])
                excess = builder.add(excess, builder.shuffle_vector(excess, excess, partners))
            corrections = builder.bitcast(builder.sub(SHORTS(0), excess), eight.type)
            for dot in (0, 1):
                put(X_WORDS * (2 * half + dot), _part(builder, eight, 4 * dot, 4))
                put(X_WORDS * (2 * half + dot) + 4, builder.extract_element(corrections, I32(4 * dot)))

    return types.void(pointer, words), emit


def _part(builder: Any, vector: Any, start: int, lanes: int) -> Any:
    return builder.shuffle_vector(vector, vector, _numbers(range(start, start + lanes)))


def _numbers(values: range) -> Any:
    return ir.VectorType(I32, len(values))(list(values))


def _as_bytes(builder: Any, vector: Any) -> Any:
    return builder.bitcast(vector, ir.VectorType(I8, 4 * vector.type.count))


def _vnni(builder: Any, sums: Any, weights: Any, x: Any) -> Any:
    return call(builder, f"llvm.x86.avx512.vpdpbusd.{32 * sums.type.count}", sums.type, sums, weights, x)


def _pairs(builder: Any, unsigned: Any, signed: Any) -> Any:
    return call(builder, "llvm.x86.avx2.pmadd.ub.sw", SHORTS, _as_bytes(builder, unsigned), _as_bytes(builder, signed))


def _avx2(builder: Any, sums: Any, *words: Any) -> Any:
    """The short sums may wrap around on the way, since they end in range."""
    weights, (*x, correction) = words[:WEIGHT_WORDS], words[WEIGHT_WORDS:]
    products = (_pairs(builder, *pair) for pair in zip(weights, x, strict=True))
    short = reduce(builder.add, products, builder.bitcast(correction, SHORTS))
    return builder.add(sums, call(builder, "llvm.x86.avx2.pmadd.wd", sums.type, short, SHORTS(1)))


def _neon(builder: Any, sums: Any, weights: Any, x: Any) -> Any:
    operands = _as_bytes(builder, weights), _as_bytes(builder, x)
    return call(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", sums.type, sums, *operands)


def _portable(builder: Any, sums: Any, weights: Any, x: Any) -> Any:
    for shift in (0, 8, 16, 24):
        a, b = (builder.ashr(builder.shl(vector, INTS(shift)), INTS(24)) for vector in (x, weights))
        sums = builder.add(sums, builder.mul(a, b))
    return sums


FORMS: dict[str, tuple[int, Callable[..., Any]]] = {  # with the lanes that one instruction takes
    "VNNI": (16, _vnni),
    "VNNI-256": (8, _vnni),
    "AVX2": (8, _avx2),
    "NEON": (4, _neon),
    "portable": (16, _portable),
}
