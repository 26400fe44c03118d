"""The Transformer, written once. Every layer is an ordinary `torch.nn.Module` on tensors [..., token, width].

Read it beside "Attention Is All You Need" (Vaswani et al. 2017), in this order: dot_product (section 3.2.1),
multi_head (3.2.2), layers (3.3), embeddings (3.4), positions (3.5), block and stack (3.1), networks (figure 1).
`recurrent` has the models that it replaced.

A layer's `ops` argument says how its arithmetic is done. The default is plain PyTorch; a loaded model passes the CPU
kernels down the very same code.
"""

from mirada.nn.block import Block, add_and_norm
from mirada.nn.detection import Detector, ResNet
from mirada.nn.dot_product import attention, linear_attention
from mirada.nn.embeddings import MaskDroppingEmbedding, PaddingAwareEmbedding, PatchEmbedding, TokenEmbedding
from mirada.nn.heads import Head, output_layer
from mirada.nn.layers import Embedding, FeedForward, LayerNorm, Linear, RMSNorm
from mirada.nn.multi_head import MultiHeadAttention, use_attention
from mirada.nn.networks import Encoder, EncoderDecoder, LanguageModel, RereadingClassifier, Transformer
from mirada.nn.positions import (
    LearnedPositions,
    LinearBias,
    RelativeBias,
    RotaryPositions,
    SinusoidalPositions,
    positional_encoding,
    rotary_frequencies,
)
from mirada.nn.recurrent import RecurrentEncoderDecoder
from mirada.nn.stack import Stack

__all__ = [
    "Block",
    "Detector",
    "Embedding",
    "Encoder",
    "EncoderDecoder",
    "FeedForward",
    "Head",
    "LanguageModel",
    "LayerNorm",
    "LearnedPositions",
    "Linear",
    "LinearBias",
    "MaskDroppingEmbedding",
    "MultiHeadAttention",
    "PaddingAwareEmbedding",
    "PatchEmbedding",
    "RMSNorm",
    "RecurrentEncoderDecoder",
    "RelativeBias",
    "RereadingClassifier",
    "ResNet",
    "RotaryPositions",
    "SinusoidalPositions",
    "Stack",
    "TokenEmbedding",
    "Transformer",
    "add_and_norm",
    "attention",
    "linear_attention",
    "output_layer",
    "positional_encoding",
    "rotary_frequencies",
    "use_attention",
]
