"""What this machine can do at best: read memory, multiply-add in float32, and take int8 dot products."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numba
import numpy as np
from llvmlite import binding, ir
from numba.core import cgutils
from numba.extending import intrinsic

FEATURES = {name for name, present in binding.get_host_cpu_features().items() if present}
LANES = 16 if "avx512bw" in FEATURES else 8 if "avx2" in FEATURES else 4  # of 32 bits
CHAINS = 12  # independent sums: enough to hide the latency, few enough to stay in 16 registers
STEPS = 4_000_000
BUFFER_BYTES = 1 << 30  # far beyond any cache
STREAMS = 4  # one core reads faster from several places at once

I8, I16, I32, I64 = map(ir.IntType, (8, 16, 32, 64))
FLOATS, INTS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(I32, LANES)
BYTES, SHORTS = ir.VectorType(I8, 4 * LANES), ir.VectorType(I16, 2 * LANES)


@dataclass(frozen=True)
class Limits:
    """Bytes and operations a second. A multiply-add is two operations."""

    bandwidth: float
    float32: float
    int8: float


def _call(builder: Any, name: str, result: Any, *operands: Any) -> Any:
    signature = ir.FunctionType(result, [each.type for each in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), operands)


def _multiply_add(builder: Any, total: Any, x: Any) -> Any:
    floats = [builder.bitcast(each, FLOATS) for each in (x, x, total)]
    return builder.bitcast(_call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, *floats), INTS)


def _dot(builder: Any, total: Any, x: Any) -> Any:
    """Add four byte products to each lane, by the best means that the CPU has."""
    packed = builder.bitcast(x, BYTES)
    if FEATURES & {"avx512vnni", "avxvnni"}:
        return _call(builder, f"llvm.x86.avx512.vpdpbusd.{32 * LANES}", INTS, total, packed, packed)
    if "dotprod" in FEATURES:
        return _call(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", INTS, total, packed, packed)
    # These add separately, so the product takes the sum as an operand, or all chains would share one.
    other = builder.bitcast(total, BYTES)
    if "avx2" in FEATURES:
        name = "llvm.x86.avx512.pmaddubs.w.512" if LANES == 16 else "llvm.x86.avx2.pmadd.ub.sw"
        pairs = _call(builder, name, SHORTS, packed, other)  # a real kernel must also widen these, now and then
        return builder.bitcast(builder.add(builder.bitcast(total, SHORTS), pairs), INTS)
    wide = ir.VectorType(I16, 4 * LANES)
    products = builder.mul(builder.sext(packed, wide), builder.sext(other, wide))
    for part in range(4):
        quarter = builder.shuffle_vector(products, products, INTS(list(range(part * LANES, (part + 1) * LANES))))
        total = builder.add(total, builder.sext(quarter, INTS))
    return total


def _vector(builder: Any, address: Any, index: int = 0) -> Any:
    return builder.inttoptr(builder.add(address, I64(4 * LANES * index)), INTS.as_pointer())


def _arithmetic(step: Callable[..., Any]) -> Any:
    @intrinsic
    def chains(_: Any, address: Any, steps: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            places = [_vector(builder, arguments[0], index) for index in range(CHAINS + 1)]
            totals = [cgutils.alloca_once_value(builder, builder.load(place, align=4)) for place in places[1:]]
            x = builder.load(places[0], align=4)
            with cgutils.for_range(builder, arguments[1]):
                for total in totals:
                    builder.store(step(builder, builder.load(total), x), total)
            for total, place in zip(totals, places[1:], strict=True):
                builder.store(builder.load(total), place, align=4)

        return numba.void(numba.int64, numba.int64), emit

    return numba.njit("void(int64, int64)", nogil=True)(lambda address, steps: chains(address, steps))


@intrinsic
def _read_line(_: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        ahead = builder.inttoptr(builder.add(arguments[0], I64(2048)), I8.as_pointer())
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), ahead, I32(0), I32(3), I32(1))
        return builder.load(builder.inttoptr(arguments[0], I64.as_pointer()))

    return numba.int64(numba.int64), emit


@numba.njit("int64(int64, int64, int64)", nogil=True)
def _read(address: int, size: int, streams: int) -> int:
    """One word of each cache line, which moves the whole line."""
    total, part = 0, size // streams // 64 * 64
    for offset in range(0, part, 64):
        for stream in range(streams):
            total += _read_line(address + stream * part + offset)
    return total


class Hardware:
    def __init__(self, threads: int) -> None:
        self.threads, self.pool = threads, ThreadPoolExecutor(threads)
        self.buffer = np.ones((threads, BUFFER_BYTES // threads // 64 * 16), np.float32)
        self.multiply_add, self.dot = _arithmetic(_multiply_add), _arithmetic(_dot)

    def measure(self) -> Limits:
        """Takes a fifth of a second, so it can be done in every round: bandwidth drifts on a shared host."""
        reading = min(self._seconds(_read, self.buffer[0].nbytes, streams) for streams in (1, STREAMS))
        operations = 2 * LANES * CHAINS * STEPS * self.threads
        float32 = operations / self._seconds(self.multiply_add, STEPS)
        int8 = 4 * operations / self._seconds(self.dot, STEPS)
        return Limits(self.buffer.nbytes / reading, float32, int8)

    def _seconds(self, kernel: Any, *arguments: int) -> float:
        times = []
        for _ in range(3):
            self.buffer[:, : LANES * (CHAINS + 1)] = 1  # left-over integers could be slow subnormal floats
            start = time.perf_counter()
            list(self.pool.map(lambda part: kernel(part.ctypes.data, *arguments), self.buffer))
            times.append(time.perf_counter() - start)
        return min(times)
