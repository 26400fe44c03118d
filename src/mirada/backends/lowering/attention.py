"""Attention, with the keys and values of its own pass or of a cache."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from mirada.backends.batch import CROSS, cache_kind
from mirada.backends.lowering.instructions import alike, require, within
from mirada.backends.lowering.recurrences import RecurrentOperations
from mirada.efficient_attention.config import AttentionConfig, Mask, ScoreBias
from mirada.kernels import attention, linear_attention, rowwise
from mirada.kernels.program import Buffer, Call, Variable
from mirada.kernels.spans import join_neighbours, plan_spans


class AttentionOperations(RecurrentOperations):
    def attend(
        self,
        layer: Hashable,
        config: AttentionConfig,
        q: Buffer,
        k: Buffer | None = None,
        v: Buffer | None = None,
        bias: ScoreBias | None = None,
    ) -> Buffer:
        y, size = Buffer(self._all_rows, config.heads * config.head_size), config.head_size
        require(alike(y, q) and (bias is None or bias.fits(config)), "the queries")
        kind = CROSS if k is None else cache_kind(config) if self._cached else None
        if k is not None and config.linear:
            return self._attend_linearly(layer, config, y, q, k, v)
        source: dict[str, Any]
        if k is not None and not self._cached:
            self._check_keys(config, k, v)
            source = {"keys": k, "values": v, "head_stride": size, "slot_stride": k.width, "halves": False}
        else:
            storage = self._storage(layer, config, kind) if k is None else self.store(layer, config, k, v, kind)
            capacity, item = self._capacity(kind), self._cache_dtype.itemsize
            source = {
                "keys": storage,
                "values": Variable(lambda call: storage(call).data_ptr() + item * size, follows_cache=True),
                "head_stride": Variable(lambda call: capacity(call) * size * item // 2, follows_cache=True),
                "slot_stride": size * item // 2,
                "halves": self._quantised,
            }
        heads, by_position = (config.heads, config.kv_heads), bias is not None or config.mask != Mask()
        tasks = self._once((kind, heads, by_position), lambda: self._tasks(kind, config, by_position))
        self._need_scratch(attention.scratch_bytes(config, bias))
        return self._add(
            attention.ATTEND,
            y,
            q=q,
            **attention.arguments(config, may_round=self._quantised and kind is None and not config.causal) | tasks,
            **source,
            **self._once(("bias", bias), lambda: attention.bias_arguments(bias)),
        )

    def store(self, layer: Hashable, config: AttentionConfig, k: Buffer, v: Any, kind: Hashable = CROSS) -> Variable:
        self._check_keys(config, k, v)

        def newest(call: Call) -> np.ndarray:
            slots = call.batch.paged[kind].newest(call.batch.lengths)
            require(len(slots) == call.batch.rows, "the batch and its cache")
            return slots

        slots = self._once(("newest", kind), lambda: self._checked_slots(Variable(newest), kind))
        sizes = {"capacity": self._capacity(kind), "heads": config.kv_heads, "size": config.head_size}
        sizes["halves"] = self._quantised
        storage = self._storage(layer, config, kind)
        return self._once(layer, lambda: self._add(rowwise.STORE, storage, k=k, v=v, slots=slots, **sizes))

    def _attend_linearly(
        self, layer: Hashable, config: AttentionConfig, y: Buffer, q: Buffer, k: Buffer, v: Any
    ) -> Any:
        self._check_keys(config, k, v)
        self._need_scratch(linear_attention.scratch_bytes(config))
        operands = {"q": q, "k": k, "v": v, **linear_attention.arguments(config)}
        return self._recur(linear_attention.ATTEND, layer, *linear_attention.state_layout(config), y, **operands)

    def _check_keys(self, config: AttentionConfig, k: Buffer, v: Buffer | None) -> None:
        expected = Buffer(self._all_rows, config.kv_heads * config.head_size)
        require(v is not None and alike(k, v) and alike(k, expected), "keys and values")

    def _storage(self, layer: Hashable, config: AttentionConfig, kind: Hashable) -> Variable:
        dtype = self._cache_dtype
        return Variable(lambda call: call.batch.paged[kind].pool.storage(layer, config, dtype), follows_cache=True)

    def _capacity(self, kind: Hashable) -> Variable:
        capacity = Variable(lambda call: call.batch.paged[kind].pool.capacity, follows_cache=True)
        return self._once(("capacity", kind), lambda: capacity)

    def _checked_slots(self, slots: Variable, kind: Hashable) -> Variable:
        return within(slots, self._capacity(kind), "A slot is outside the key-value cache of {:,}")

    def _tasks(self, kind: Hashable, config: AttentionConfig, by_position: bool) -> dict[str, Variable]:
        most = attention.queries_per_span(config)

        def plan(call: Call) -> tuple[np.ndarray, np.ndarray]:
            lengths, starts = call.batch.lengths, call.batch.first_positions
            if kind is None:
                limits = [attention.queries_per_span(config, length) for length in lengths]
                return plan_spans(lengths, starts, lengths, limits), np.arange(call.batch.rows)
            slots = call.batch.paged[kind].slots
            if kind == CROSS and not by_position:
                lengths, slots = join_neighbours(lengths, slots)
                starts = [0] * len(lengths)
            spans = plan_spans(lengths, starts, list(map(len, slots)), most)
            return spans, slots[0] if len(slots) == 1 else np.concatenate(slots)

        planned = Variable(plan)
        spans, slots = Variable(lambda call: planned(call)[0]), Variable(lambda call: planned(call)[1])
        slots = slots if kind is None else self._checked_slots(slots, kind)
        tasks = {"spans": spans, "rows": Variable(lambda call: len(spans(call))), "slots": slots}
        if attention.splits(config, 1, self._threads) > 1:
            splits = Variable(lambda call: attention.splits(config, len(spans(call)), self._threads))
            tasks |= {"splits": splits, "parts": Variable(lambda call: config.kv_heads * splits(call))}
        return tasks
