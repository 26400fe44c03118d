"""The operations in the form that computes nothing: each call writes down instructions for the kernels.

Kernels trust their addresses, so every shape is checked here as it is recorded, and every index before each run.
"""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mirada.errors import InputError
from mirada.ops.batch import Batch, Context
from mirada.ops.cpu import attention, linear, linear_attention, quantising, rowwise
from mirada.ops.cpu.dots import x_words
from mirada.ops.cpu.functions import ACTIVATIONS
from mirada.ops.cpu.kernel import Kernel
from mirada.ops.cpu.packing import STORAGE, Packed, Quantised
from mirada.ops.cpu.program import Buffer, Call, Instruction, Program, Variable
from mirada.ops.cpu.spans import join_neighbours, plan_spans
from mirada.ops.cpu.target import LANES
from mirada.ops.cpu.tile import OUTLIERS
from mirada.ops.interface import Heads, Rotation, ScoreBias
from mirada.ops.mask import UNLIMITED, Mask


class Recording:
    """Pass it down a forward pass, on the buffers from `input`, and then call `finish`."""

    def __init__(
        self, packed: Mapping[Tensor, Packed], matrix: Callable[[Tensor], Packed | Quantised], like: Batch
    ) -> None:
        """`packed` has the embedding tables that exist only as panels, and `matrix` gives a linear layer's weights.

        The program will serve any batch that has a past, or wanted rows, if and only if `like` does.
        """
        self._packed, self._matrix = packed, matrix
        self._cached, self._selects = like.past is not None, like.wanted is not None
        self._instructions: list[Instruction] = []
        self._scratch_bytes = 0
        self._written_in: dict[Hashable, int] = {}
        self._shared: dict[Hashable, Any] = {}
        self._all_rows = Variable(lambda call: call.batch.rows)
        self._positions = Buffer(self._all_rows, 0, Variable(lambda call: call.batch.positions))

    def input(self, number: int, example: np.ndarray) -> Buffer:
        """Ids [row], whose buffer has width 0, or floats [row, width]."""
        tail, dtype = example.shape[1:], np.int64 if example.ndim == 1 else np.float32

        def checked(call: Call) -> np.ndarray:
            _require(call.inputs[number].shape == (call.batch.rows, *tail), "an input")
            return np.ascontiguousarray(call.inputs[number], dtype)

        return Buffer(self._all_rows, sum(tail), Variable(checked))

    def finish(self, outputs: list[Buffer]) -> Program:
        return Program(sorted(self._instructions, key=lambda each: each.phase), outputs, self._scratch_bytes)

    def positions(self, x: Buffer) -> Buffer:
        return self._positions

    def embed(
        self, ids: Buffer, table: Tensor, *, offset: int = 0, scale: float = 1.0, plus: Buffer | None = None
    ) -> Buffer:
        assert ids.home and not ids.width
        packed, y = self._packed.get(table), Buffer(ids.rows, table.shape[-1])
        shape = (packed.outputs, packed.inputs) if packed else (len(table), y.width)
        _require(table.shape == shape and table.is_cpu and table.dtype in STORAGE and offset >= 0, "an embedding")
        stored = packed.panels if packed else table.detach().contiguous()
        count = len(table) - offset
        checked = _within(ids.home, lambda _: count)
        kernel, plane = rowwise.embed_kernel(STORAGE[stored.dtype]), stored[0].nbytes if packed else 0
        _require(_alike(y, plus), "an embedding")
        return self._add(
            kernel, y, ids=checked, table=stored, width=y.width, plane=plane, offset=offset, scale=scale, plus=plus
        )

    def norm(self, x: Buffer, weight: Tensor, bias: Tensor | None, eps: float, centre: bool) -> Buffer:
        width = len(weight)
        _require(x.width % width == 0, "a norm")
        vectors = {"weight": _vector(weight, width), "bias": _vector(bias, width)}
        y = Buffer(x.rows, x.width)
        return self._add(rowwise.NORM, y, x=x, width=width, runs=x.width // width, centre=centre, eps=eps, **vectors)

    def linear(
        self,
        x: Buffer,
        weight: Tensor,
        bias: Tensor | None,
        *,
        activation: str | None = None,
        dropout: float = 0.0,
        times: Buffer | Tensor | None = None,
        plus: Buffer | None = None,
    ) -> Buffer:
        packed = self._matrix(weight)
        y = Buffer(x.rows, packed.outputs)
        gate = times if isinstance(times, Buffer) else None
        _require(x.width == packed.inputs and _alike(y, gate) and _alike(y, plus), "a linear layer")
        self._scratch_bytes = max(self._scratch_bytes, linear.SCRATCH_BYTES)
        if isinstance(packed, Quantised):
            x, storage, steps = self._quantise(x, packed), "int8", len(packed.means) // 4
        else:
            storage, steps = STORAGE[packed.panels.dtype], packed.inputs
        return self._add(
            linear.linear_kernel(storage),
            y,
            block=linear.BLOCK_ROWS,
            parts=packed.panels.shape[1],
            plane=packed.panels[0].nbytes,
            x=x,
            weight=packed.panels,
            x_stride=x.width,
            steps=steps,
            tail=packed.panels.shape[2] - steps,
            outputs=y.width,
            bias=_vector(bias, y.width),
            activation=ACTIVATIONS[activation],
            times=times if isinstance(times, Buffer) else _vector(times, y.width),
            times_stride=y.width if gate else 0,
            plus=plus,
        )

    def combine(
        self, x: Buffer, *, scale: float = 1.0, factors: Buffer | None = None, plus: Buffer | None = None
    ) -> Buffer:
        _require(_alike(x, plus) and _alike(Buffer(x.rows, 1), factors), "a sum")
        y = Buffer(x.rows, x.width)
        return self._add(rowwise.COMBINE, y, x=x, width=x.width, scale=scale, factors=factors, plus=plus)

    def rotate(self, x: Buffer, rotation: Rotation) -> Buffer:
        half = len(rotation.frequencies)
        _require(x.width % (2 * half) == 0 and x.rows is self._all_rows, "a rotation")
        turns = self._once(
            rotation,
            lambda: self._add(
                rowwise.TURNS,
                Buffer(x.rows, 2 * half),
                positions=self._positions,
                frequencies=_vector(rotation.frequencies, half),
                half=half,
                magnitude=rotation.magnitude,
            ),
        )
        y = Buffer(x.rows, x.width)
        return self._add(rowwise.ROTATE, y, x=x, turns=turns, half=half, heads=x.width // (2 * half))

    def attend(
        self,
        layer: Hashable,
        heads: Heads,
        q: Buffer,
        k: Buffer,
        v: Buffer,
        *,
        cross: bool = False,
        bias: ScoreBias | None = None,
        dropout: float = 0.0,
    ) -> Buffer:
        y = Buffer(self._all_rows, heads.count * heads.size)
        _require(_alike(y, q) and heads.count % heads.kv_count == 0, "the queries")
        if heads.linear:
            return self._attend_linearly(layer, heads, y, q, k, v)
        if cross or self._cached:
            _require(not cross or k is None, "cross-attention, whose keys must have been remembered,")
            storage = self._storage(layer, heads, cross) if cross else self._store(layer, heads, k, v, cross)
            capacity = self._capacity(storage, cross)
            source = {
                "keys": storage,
                "values": Variable(lambda call: storage(call).data_ptr() + 4 * heads.size, follows_cache=True),
                "head_stride": self._once(
                    (capacity, heads), lambda: Variable(lambda c: capacity(c) * 2 * heads.size, follows_cache=True)
                ),
                "slot_stride": 2 * heads.size,
            }
        else:
            self._check_keys(heads, k, v)
            source = {"keys": k, "values": v, "head_stride": heads.size, "slot_stride": k.width}
        most, by_position = attention.queries_per_span(heads), bias is not None or heads.mask != Mask()
        _require(bias is None or len(bias.table) == heads.count, "a score bias")
        self._scratch_bytes = max(self._scratch_bytes, attention.scratch_bytes(heads))
        return self._add(
            attention.ATTEND,
            y,
            q=q,
            **attention.arguments(heads),
            **source,
            **self._once((cross, most, by_position), lambda: self._spans(cross, most, by_position)),
            **self._once(("bias", bias), lambda: attention.bias_arguments(bias)),
        )

    def remember(self, layer: Hashable, heads: Heads, k: Buffer, v: Buffer) -> None:
        self._store(layer, heads, k, v, cross=True)

    def dropout(self, x: Buffer, rate: float) -> Buffer:
        return x

    def wanted(self, x: Buffer) -> Buffer:
        """A look-up in x, as in an embedding table."""

        if not self._selects:
            return x
        _require(x.rows is self._all_rows, "a choice of rows")
        rows = _within(Variable(lambda call: call.batch.wanted), self._all_rows)
        kernel, y = rowwise.embed_kernel("float32"), Buffer(Variable(lambda call: len(rows(call))), x.width)
        return self._add(kernel, y, ids=rows, table=x, width=x.width, plane=0, offset=0, scale=1.0, plus=None)

    def _add(self, kernel: Kernel, y: Any, **arguments: Any) -> Any:
        """Record an instruction that writes y, in the phase after the last one that writes what it reads."""
        read = (value for value in arguments.values() if isinstance(value, Buffer | Variable))
        phase = self._written_in[y] = 1 + max((self._written_in.get(value, 0) for value in read), default=0)
        defaults = {"y": y, "rows": getattr(y, "rows", self._all_rows), "block": rowwise.BLOCK_ROWS, "parts": 1}
        self._instructions.append(Instruction(kernel, defaults | arguments, phase))
        return y

    def _attend_linearly(self, layer: Hashable, heads: Heads, y: Buffer, q: Buffer, k: Buffer, v: Buffer) -> Buffer:
        def addresses(call: Call) -> np.ndarray:
            past, fed = _context(call, cross=False), np.flatnonzero(call.batch.lengths).tolist()
            return np.array([past.sums_of(sequence).of(layer, heads).data_ptr() for sequence in fed], np.int64)

        self._check_keys(heads, k, v)
        self._scratch_bytes = max(self._scratch_bytes, linear_attention.scratch_bytes(heads))
        spans = Variable(lambda c: plan_spans(c.batch.lengths, c.batch.starts, c.batch.lengths, UNLIMITED))
        tasks = self._once("sequences", lambda: {"spans": spans, "rows": Variable(lambda call: len(spans(call)))})
        operands = {"q": q, "k": k, "v": v, "sums": Variable(addresses) if self._cached else None}
        return self._add(linear_attention.ATTEND, y, **operands, **tasks, **linear_attention.arguments(heads))

    def _quantise(self, x: Buffer, weights: Quantised) -> Buffer:
        padded, outliers = len(weights.means), weights.outliers
        width = x_words(padded) + OUTLIERS + len(outliers)
        y = Buffer(x.rows, width + -width % LANES)
        self._scratch_bytes = max(self._scratch_bytes, 4 * padded)
        parts = {
            "means": weights.means,
            "factors": weights.factors,
            "outliers": outliers,
            "outlier_count": len(outliers),
        }
        return self._add(quantising.QUANTISE, y, x=x, inputs=x.width, padded=padded, y_stride=y.width, **parts)

    def _once(self, key: Hashable, make: Callable[[], Any]) -> Any:
        """Share between layers what is the same for all of them."""
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]

    def _check_keys(self, heads: Heads, k: Buffer, v: Buffer) -> None:
        _require(_alike(k, v) and _alike(k, Buffer(self._all_rows, heads.kv_count * heads.size)), "keys and values")

    def _storage(self, layer: Hashable, heads: Heads, cross: bool) -> Variable:
        return Variable(lambda call: _context(call, cross).cache.storage(layer, heads), follows_cache=True)

    def _capacity(self, storage: Variable, cross: bool) -> Variable:
        return self._once(
            ("capacity", cross), lambda: Variable(lambda call: storage(call).shape[1], follows_cache=True)
        )

    def _store(self, layer: Hashable, heads: Heads, k: Buffer, v: Buffer, cross: bool) -> Variable:
        self._check_keys(heads, k, v)
        storage = self._storage(layer, heads, cross)
        slots = self._once(("new", cross), lambda: Variable(lambda c: _context(c, cross).newest(c.batch.lengths)))
        sizes = {"capacity": self._capacity(storage, cross), "heads": heads.kv_count, "size": heads.size}
        return self._add(rowwise.STORE, storage, k=k, v=v, slots=slots, **sizes)

    def _spans(self, cross: bool, most: int, by_position: bool) -> dict[str, Variable]:
        def plan(call: Call) -> tuple[np.ndarray, np.ndarray]:
            lengths, starts = call.batch.lengths, call.batch.starts
            if not (cross or self._cached):
                return plan_spans(lengths, starts, lengths, most), np.arange(call.batch.rows)
            slots = _context(call, cross).slots
            if cross and not by_position:
                lengths, slots = join_neighbours(lengths, slots)
                starts = [0] * len(lengths)
            spans = plan_spans(lengths, starts, list(map(len, slots)), most)
            return spans, slots[0] if len(slots) == 1 else np.concatenate(slots)

        planned = Variable(plan)
        spans, slots = Variable(lambda call: planned(call)[0]), Variable(lambda call: planned(call)[1])
        return {"spans": spans, "rows": Variable(lambda call: len(spans(call))), "slots": slots}


def _context(call: Call, cross: bool) -> Context:
    context = call.batch.memory if cross else call.batch.past
    assert context
    return context


def _require(fits: bool, what: str) -> None:
    if not fits:
        raise InputError(f"The shapes of {what} don't fit together")


def _alike(buffer: Buffer, other: Buffer | None) -> bool:
    return other is None or (other.rows is buffer.rows and other.width == buffer.width)


def _vector(values: Tensor | None, length: int) -> Tensor | None:
    if values is None:
        return None
    _require(values.shape == (length,), "a layer's parameters")
    return values.detach().to("cpu", torch.float32).contiguous()


def _within(indices: Variable, limit: Callable[[Call], int]) -> Variable:
    def checked(call: Call) -> np.ndarray:
        values = np.ascontiguousarray(indices(call), np.int64)
        if (listed := values.tolist()) and not 0 <= min(listed) <= max(listed) < limit(call):
            raise InputError(f"An id or position is outside the model's table of {limit(call):,}")
        return values

    return Variable(checked)
