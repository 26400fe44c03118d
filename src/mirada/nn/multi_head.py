"""Multi-head attention: self, masked, grouped-query, cross, sparse and linear."""

from collections.abc import Callable
from dataclasses import replace

from torch import nn

from mirada.errors import InputError
from mirada.nn.layers import Linear
from mirada.nn.positions import RotaryPositions
from mirada.ops import PLAIN, Heads, Mask, Ops, Rows, ScoreBias
from mirada.ops.mask import BLOCK

NO_SCORES = "Linear attention has no scores, so positions can't be a score bias, as they are in T5 and ALiBi"


class MultiHeadAttention(nn.Module):
    """Concat(head₁, …, head_h) W^O, where headᵢ = attention(x Wᵢ^Q, x Wᵢ^K, x Wᵢ^V).

    causal      a token sees only itself and earlier tokens
    window      with `global_tokens`, `stride` and `block`, makes it sparse, as in `attention`
    linear      `linear_attention` replaces `attention`; it has no weights to drop out, and no scale
    cross       keys and values come from `memory`, an encoder's output, and not from x
    kv_heads    groups of query heads share this many key-value heads, which shrinks the cache
    rotary      positions, applied to queries and keys
    head_norm   makes the norm that is applied to each head's queries and to its keys, from their size
    scale       replaces 1 / √head_size
    """

    def __init__(
        self,
        width: int,
        heads: int,
        *,
        causal: bool = False,
        window: int | None = None,
        global_tokens: int = 0,
        stride: int | None = None,
        block: int = BLOCK,
        linear: bool = False,
        cross: bool = False,
        kv_heads: int | None = None,
        head_size: int | None = None,
        rotary: RotaryPositions | None = None,
        head_norm: Callable[[int], nn.Module] | None = None,
        scale: float | None = None,
        bias: bool = True,
        output_bias: bool | None = None,
        dropout: float = 0.0,
        weight_dropout: float = 0.0,
    ) -> None:
        super().__init__()
        kv_heads = kv_heads or heads
        if heads < 1 or (head_size is None and width % heads):
            raise InputError(f"A width of {width} can't be split among {heads} heads")
        if heads % kv_heads:
            raise InputError(f"{heads} query heads can't share {kv_heads} key-value heads evenly")
        size = head_size or width // heads
        mask = Mask(causal, window, global_tokens, stride, block)
        self.heads = Heads(heads, kv_heads, size, size**-0.5 if scale is None else scale, mask, linear)
        self.cross, self.weight_dropout = cross, weight_dropout

        # One matrix holds the projections of all heads, side by side.
        self.query = Linear(width, heads * size, bias=bias)
        self.key = Linear(width, kv_heads * size, bias=bias)
        self.value = Linear(width, kv_heads * size, bias=bias)
        self.output = Linear(heads * size, width, bias=bias if output_bias is None else output_bias, dropout=dropout)
        self.query_norm = head_norm(size) if head_norm else None
        self.key_norm = head_norm(size) if head_norm else None
        self.rotary = rotary

    def forward(
        self,
        x: Rows,
        memory: Rows = None,
        *,
        bias: ScoreBias | None = None,
        places: Rows = None,
        memory_places: Rows = None,
        times: Rows = None,
        plus: Rows = None,
        ops: Ops = PLAIN,
    ) -> Rows:
        """`places` and `memory_places` are position vectors that go into queries and keys, but not into values."""
        cross = self.cross or memory is not None
        if cross and memory is None and ops is PLAIN:
            raise InputError("Cross-attention needs `memory`, the tokens to attend to")
        if cross and (self.heads.linear or self.heads.mask.global_tokens or self.heads.mask.stride):
            raise InputError("Cross-attention takes no global_tokens or stride, and can't be linear")
        if bias and self.heads.linear:
            raise InputError(NO_SCORES)

        placed = _placed(x, places, ops)
        q = self.query(placed, ops=ops)  # [..., token, head × size]
        if not cross:
            k, v = self.key(placed, ops=ops), self.value(x, ops=ops)
        else:
            k, v = (None, None) if memory is None else self._keys_and_values(memory, memory_places, ops)
        if self.query_norm and self.key_norm:
            q, k = self.query_norm(q, ops=ops), self.key_norm(k, ops=ops)
        if self.rotary:
            q, k = self.rotary(q, ops=ops), self.rotary(k, ops=ops)

        dropout = self.weight_dropout if self.training else 0.0
        mixed = ops.attend(self, self.heads, q, k, v, cross=cross, bias=bias, dropout=dropout)
        return self.output(mixed, times=times, plus=plus, ops=ops)

    def remember(self, memory: Rows, places: Rows, ops: Ops) -> None:
        """Cache the memory's keys and values, so that decoding steps can leave `memory` out."""
        ops.remember(self, self.heads, *self._keys_and_values(memory, places, ops))

    def _keys_and_values(self, memory: Rows, places: Rows, ops: Ops) -> tuple[Rows, Rows]:
        return self.key(_placed(memory, places, ops), ops=ops), self.value(memory, ops=ops)

    def extra_repr(self) -> str:
        return f"{self.heads.count} heads of {self.heads.size}"


def use_attention(
    network: nn.Module,
    *,
    window: int | None = None,
    global_tokens: int = 0,
    stride: int | None = None,
    block: int = BLOCK,
    linear: bool = False,
) -> None:
    """Make all of a network's self-attention sparse, linear or, with no option, exact. No parameter changes."""
    if linear and any(getattr(module, "score_bias", None) for module in network.modules()):
        raise InputError(NO_SCORES)
    crossing = {getattr(module, "cross_attention", None) for module in network.modules()}
    for layer in network.modules():
        if isinstance(layer, MultiHeadAttention) and not layer.cross and layer not in crossing:
            mask = Mask(layer.heads.mask.causal, window, global_tokens, stride, block)
            layer.heads = replace(layer.heads, mask=mask, linear=linear)


def _placed(x: Rows, places: Rows, ops: Ops) -> Rows:
    return x if places is None else ops.combine(x, plus=places)
