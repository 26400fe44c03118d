"""A `Mask` inside a kernel: the keys of a tile that a query sees are the bits of one word."""

from typing import Any

from numba import types
from numba.extending import intrinsic

from mirada.efficient_attention.config import UNLIMITED, Mask
from mirada.kernels.jit import inlined
from mirada.kernels.memory import I64, call
from mirada.kernels.target import PANEL

ALL = -1
# The window takes in `reach` keys on each side. Strided blocks are `run` keys long, and one starts every `period`.
FIELDS = "causal reach global_tokens run period"


def mask_arguments(mask: Mask) -> dict[str, int]:
    return {
        "causal": bool(mask.causal),
        "reach": (mask.window or 0) - 1 if mask.sparse else UNLIMITED,
        "global_tokens": mask.global_tokens,
        "run": mask.block,
        "period": min((mask.stride or 0) * mask.block, 2 * UNLIMITED),
    }


@inlined
def seen(mask: Any, first: int, last: int, start: int, count: int) -> int:
    """Of `count` keys from `start`, those that the queries from `first` to `last` may see. Exact for one query."""
    bits = _bits(first - mask.reach - start, last + mask.reach + 1 - start)
    if mask.global_tokens:
        bits |= ALL if first < mask.global_tokens else _bits(0, mask.global_tokens - start)
    if mask.period and bits != ALL:
        low = first - first % mask.run
        length = last - last % mask.run + mask.run - low
        for edge in range((low - start) % mask.period - mask.period, PANEL, mask.period):
            bits |= _bits(edge, edge + length)
    return bits & _bits(0, min(count, last + 1 - start) if mask.causal else count)


@inlined
def all_in_window(mask: Any, first: int, last: int, start: int) -> bool:
    """Whether each of the queries sees the whole tile, as most do."""
    return start >= last - mask.reach and start + PANEL <= first + (0 if mask.causal else mask.reach) + 1


@inlined
def _bits(begin: int, end: int) -> int:
    begin, end = max(begin, 0), min(end, PANEL)
    return (ALL << begin) & ~(-2 << (end - 1)) if begin < end else 0


@intrinsic
def bit_length(_: Any, bits: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.sub(
            I64(64), call(builder, "llvm.ctlz.i64", I64, args[0], context.get_constant(types.boolean, 0))
        )

    return types.int64(types.int64), emit
