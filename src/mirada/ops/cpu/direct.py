"""The attention kernels on tensors, outside any network."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from mirada.ops.batch import Batch
from mirada.ops.cpu import attention, linear_attention
from mirada.ops.cpu.program import Instruction, Program
from mirada.ops.cpu.spans import plan_spans
from mirada.ops.cpu.team import team
from mirada.ops.interface import Heads
from mirada.ops.mask import UNLIMITED


def attend(heads: Heads, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """q [sequence, head, query, size] and k, v [sequence, 1, key, size] -> [sequence, query, head × size]

    All are float32, and on the CPU. The last query stands at the last key.
    """
    count, queries, keys = len(q), q.shape[2], k.shape[2]
    if q.shape != (count, heads.count, queries, heads.size) or not k.shape == v.shape == (count, 1, keys, heads.size):
        raise ValueError("The shapes of queries, keys and values don't fit together")
    q, k, v = (x.detach().to("cpu", torch.float32).resolve_neg().contiguous() for x in (q.transpose(1, 2), k, v))
    y = np.empty((count, queries, heads.count * heads.size), np.float32)  # NumPy asks for huge pages
    start = max(0, keys - queries)
    most = UNLIMITED if heads.linear else attention.queries_per_span(heads, count * queries)
    spans = plan_spans([queries] * count, [start] * count, [keys] * count, most)
    arguments: dict[str, Any]
    if heads.linear:
        kernel, scratch = linear_attention.ATTEND, linear_attention.scratch_bytes(heads)
        arguments = {**linear_attention.arguments(heads), "k": k, "v": v, "sums": None}
    else:
        kernel, scratch = attention.ATTEND, attention.scratch_bytes(heads)
        arguments = {**attention.arguments(heads), **attention.bias_arguments(None), "keys": k, "values": v}
        arguments |= {"slots": np.arange(count * keys, dtype=np.int64), "head_stride": 0, "slot_stride": heads.size}
    instruction = Instruction(kernel, {**arguments, "q": q, "y": y, "spans": spans, "rows": len(spans)}, phase=0)
    Program([instruction], [], scratch).run(team(torch.get_num_threads()), Batch([]), ())
    return torch.from_numpy(y)
