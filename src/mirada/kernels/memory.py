"""Raw memory for kernels: typed pointers, records and atomic words."""

import ctypes
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, type_callable

from mirada.kernels.target import TARGET

Pointer: TypeAlias = Any  # p[i] reads or writes an element, and p + i moves by i elements
I8, I32, I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
CACHE_LINE = 64


def fields(integers: str, floats: str = "") -> np.dtype:
    """The layout of a record whose fields all take eight bytes."""
    return np.dtype([(name, "i8") for name in integers.split()] + [(name, "f8") for name in floats.split()])


def address(array: Any) -> int:
    """Several times quicker than `array.ctypes.data`, which matters between two decoding steps."""
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(array))
    except (TypeError, ValueError):  # it is read-only, or empty
        assert array.flags.c_contiguous
        return array.ctypes.data


def call(builder: Any, name: str, returns: Any, *arguments: Any) -> Any:
    """Emit a call to one of LLVM's own functions."""
    signature = ir.FunctionType(returns, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def emit_read(builder: Any, address: Any, kind: Any) -> Any:
    return builder.load(builder.inttoptr(address, kind.as_pointer()), align=1, typ=kind)


def emit_prefetch(builder: Any, address: Any) -> None:
    """A hint only: any address is safe."""
    call(builder, "llvm.prefetch.p0", ir.VoidType(), builder.inttoptr(address, I8.as_pointer()), I32(0), I32(3), I32(1))


def emit_opaque(builder: Any, value: Any) -> Any:
    """The same value, in a register, by way of an empty piece of assembly that the optimiser can't see through or move.

    Left to itself, it reorders a long step's integer sums and addresses until they no longer fit the registers.
    """
    register = "r" if not isinstance(value.type, ir.VectorType) else "w" if TARGET.name == "NEON" else "v"
    return builder.asm(ir.FunctionType(value.type, [value.type]), "", f"={register},0", [value], side_effect=True)


def _view_as(kind: Any) -> Callable[..., Any]:
    return lambda context, builder, _, args: builder.inttoptr(args[0], context.get_value_type(kind))


def _pointer_to(element: Any) -> Any:
    pointer = types.CPointer(element)
    return intrinsic(lambda _, address: (pointer(types.int64), _view_as(pointer)))


floats, doubles, integers = _pointer_to(types.float32), _pointer_to(types.float64), _pointer_to(types.int64)
words, halves = _pointer_to(types.int32), _pointer_to(types.int16)


@intrinsic
def record_at(_: Any, address: Any, layout: Any) -> Any:
    return layout.dtype(types.int64, layout), _view_as(layout.dtype)


@intrinsic
def address_of(_: Any, pointer: Any) -> Any:
    return types.int64(pointer), lambda context, builder, _, args: builder.ptrtoint(args[0], I64)


@intrinsic
def prefetch(_: Any, pointer: Any) -> Any:
    return types.void(pointer), lambda context, builder, _, args: emit_prefetch(builder, builder.ptrtoint(args[0], I64))


@intrinsic
def touch(_: Any, pointer: Any) -> Any:
    """Read a word and drop it. Unlike a prefetch, that sets the processor's own prefetcher going."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        builder.load_atomic(builder.bitcast(args[0], I32.as_pointer()), "monotonic", 4, typ=I32)  # never optimised out

    return types.void(pointer), emit


@type_callable(operator.add)
def _type_pointer_addition(_: Any) -> Any:
    return lambda left, right: left if isinstance(left, types.CPointer) and isinstance(right, types.Integer) else None


@lower_builtin(operator.add, types.CPointer, types.Integer)
def _add_to_pointer(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.gep(args[0], [context.cast(builder, args[1], signature.args[1], types.int64)])


@intrinsic
def atomic_read(_: Any, word: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.load_atomic(args[0], "acquire", 8, typ=I64)

    return types.int64(word), emit


def _atomic(operation: str) -> Any:
    """An update of one word that returns its old value."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.atomic_rmw(operation, args[0], args[1], "acq_rel")

    return intrinsic(lambda _, word, value: (types.int64(word, types.int64), emit))


atomic_add, atomic_write = _atomic("add"), _atomic("xchg")


@intrinsic
def call_address(_: Any, address: Any, arguments: Any) -> Any:
    """Call machine code that takes a tuple of integers, and ignore its result."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        values = cgutils.unpack_tuple(builder, args[1])
        function = ir.FunctionType(ir.VoidType(), [I64] * len(values))
        builder.call(builder.inttoptr(args[0], function.as_pointer()), values)

    return types.void(types.int64, arguments), emit
