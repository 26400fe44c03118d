"""The Transformer, written once. Every layer is an ordinary `torch.nn.Module` on tensors [..., token, width].

Read it beside "Attention Is All You Need" (Vaswani et al. 2017), in this order: dot_product (section 3.2.1),
multi_head (3.2.2), layers (3.3, 3.4), positions (3.5), block and stack (3.1), networks (figure 1).

A layer's `ops` argument says how its arithmetic is done. The default is plain PyTorch; a loaded model passes the CPU
kernels down the very same code.
"""

from mirada.nn.block import Block, add_and_norm
from mirada.nn.dot_product import attention
from mirada.nn.layers import Embedding, FeedForward, LayerNorm, Linear, RMSNorm
from mirada.nn.multi_head import MultiHeadAttention
from mirada.nn.networks import EncoderDecoder, LanguageModel, Transformer
from mirada.nn.positions import (
    LearnedPositions,
    LinearBias,
    RotaryPositions,
    SinusoidalPositions,
    positional_encoding,
    rotary_frequencies,
)
from mirada.nn.stack import Stack, TokenEmbedding

__all__ = [
    "Block",
    "Embedding",
    "EncoderDecoder",
    "FeedForward",
    "LanguageModel",
    "LayerNorm",
    "LearnedPositions",
    "Linear",
    "LinearBias",
    "MultiHeadAttention",
    "RMSNorm",
    "RotaryPositions",
    "SinusoidalPositions",
    "Stack",
    "TokenEmbedding",
    "Transformer",
    "add_and_norm",
    "attention",
    "positional_encoding",
    "rotary_frequencies",
]
