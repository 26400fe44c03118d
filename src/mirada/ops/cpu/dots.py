"""The 8-bit dot product: each of 16 lanes adds four products of bytes to a 32-bit sum. It is exact on every target."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir

from mirada.ops.cpu.memory import I8, I32, call
from mirada.ops.cpu.target import LANES, TARGET
from mirada.ops.cpu.vectors import INTS

I16 = ir.IntType(16)
# VNNI multiplies unsigned bytes by signed ones, so there the weights are stored with this added.
WEIGHT_OFFSET = 128 if TARGET.dot.startswith("VNNI") else 0


def emit_dot(builder: Any, x: Any, weights: Any, sums: Any) -> Any:
    """All three are vectors of 32-bit lanes. No byte of x or of the true weights is -128."""
    lanes, emit = FORMS[TARGET.dot]

    def part(vector: Any, start: int) -> Any:
        return builder.shuffle_vector(vector, vector, _numbers(range(start, start + lanes)))

    parts = [emit(builder, part(x, 0), part(weights, at), part(sums, at)) for at in range(0, LANES, lanes)]
    while len(parts) > 1:
        both = _numbers(range(2 * parts[0].type.count))
        parts = [builder.shuffle_vector(low, high, both) for low, high in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


def _numbers(values: range) -> Any:
    return ir.VectorType(I32, len(values))(list(values))


def _as_bytes(builder: Any, vector: Any) -> Any:
    return builder.bitcast(vector, ir.VectorType(I8, 4 * vector.type.count))


def _vnni(builder: Any, x: Any, weights: Any, sums: Any) -> Any:
    return call(builder, f"llvm.x86.avx512.vpdpbusd.{32 * sums.type.count}", sums.type, sums, weights, x)


def _avx2(builder: Any, x: Any, weights: Any, sums: Any) -> Any:
    """Moving x's sign to the weights leaves an unsigned factor under 128, so pairs of products fit in 16 bits."""
    x, weights, words = _as_bytes(builder, x), _as_bytes(builder, weights), ir.VectorType(I16, 16)
    size = call(builder, "llvm.abs.v32i8", x.type, x, ir.IntType(1)(0))
    signed = call(builder, "llvm.x86.avx2.psign.b", x.type, weights, x)
    pairs = call(builder, "llvm.x86.avx2.pmadd.ub.sw", words, size, signed)
    return builder.add(sums, call(builder, "llvm.x86.avx2.pmadd.wd", sums.type, pairs, words(1)))


def _neon(builder: Any, x: Any, weights: Any, sums: Any) -> Any:
    operands = _as_bytes(builder, weights), _as_bytes(builder, x)
    return call(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", sums.type, sums, *operands)


def _portable(builder: Any, x: Any, weights: Any, sums: Any) -> Any:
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
