"""T5, Flan-T5 and mT5: learned biases for distance in place of positions, RMS norm, and no other biases."""

from functools import partial

from mirada import nn
from mirada.checkpoints.config import ACTIVATIONS, Config
from mirada.checkpoints.families.spec import ModelSpec, architecture, assembled, family
from mirada.checkpoints.table import Table
from mirada.nn.variants import T5, T5Norm, T5Projection

LONGEST_SOURCE = 16_384  # nothing in the network limits it
PARTS = {"q": "query", "k": "key", "v": "value", "o": "output"}


def _table(gated: bool) -> Table:
    table: Table = {"shared": "encoder.embedding.tokens"}
    matrices = {"wi_0": "gate", "wi_1": "up", "wo": "down"} if gated else {"wi": "up", "wo": "down"}
    for side, sublayers in (
        ("encoder", {"attention": "SelfAttention", "feed_forward": "DenseReluDense"}),
        (
            "decoder",
            {"attention": "SelfAttention", "cross_attention": "EncDecAttention", "feed_forward": "DenseReluDense"},
        ),
    ):
        table[f"{side}.embed_tokens"] = f"{side}.embedding.tokens"
        table[f"{side}.block.0.layer.0.SelfAttention.relative_attention_bias"] = f"{side}.score_bias"
        table[f"{side}.final_layer_norm"] = f"{side}.norm"
        for number, (ours, theirs) in enumerate(sublayers.items()):
            layer, block = f"{side}.block.{{}}.layer.{number}.", f"{side}.blocks.{{}}.{ours}"
            table[layer + "layer_norm"] = block + "_norm"
            for letter, part in (matrices if ours == "feed_forward" else PARTS).items():
                table[f"{layer}{theirs}.{letter}"] = f"{block}.{part}"
    return table | {"lm_head": "head"}


@family("t5", "mt5")
def read(config: Config) -> ModelSpec:
    architecture(config, "ForConditionalGeneration")
    multilingual = config.get("model_type") == "mt5"
    width, heads, dropout = config.size("d_model"), config.size("num_heads"), config.share("dropout_rate", 0.1)
    kinds = [*ACTIVATIONS, *("gated-" + name for name in ACTIVATIONS)]
    kind = config.choice("feed_forward_proj", "gated-gelu" if multilingual else "relu", kinds)
    gated, activation = "gated" in kind, "gelu_tanh" if kind == "gated-gelu" else ACTIVATIONS[kind.split("-")[-1]]
    norm = partial(T5Norm, eps=config.number("layer_norm_epsilon", 1e-6))
    attention = partial(
        nn.MultiHeadAttention,
        width,
        heads,
        head_size=config.size("d_kv", 64),
        scale=1.0,
        bias=False,
        dropout=dropout,
        weight_dropout=dropout,
    )
    buckets = config.size("relative_attention_num_buckets", 32)
    reach = config.size("relative_attention_max_distance", 128, most=2**16)

    def block(decoder: bool) -> nn.Block:
        hidden, layer = config.size("d_ff"), nn.GatedFeedForward if gated else nn.FeedForward
        feed_forward = layer(width, hidden, activation, bias=False, dropout=dropout)
        feed_forward.down = T5Projection(hidden, width, bias=False)
        return nn.Block(width, attention(causal=decoder), feed_forward, attention() if decoder else None, norm)

    def stack(decoder: bool, layers: int) -> nn.Stack:
        embedding = nn.TokenEmbedding(nn.Embedding(config.size("vocab_size"), width), dropout=dropout)
        bias = nn.RelativeBias(heads, buckets, reach, causal=decoder)
        return nn.Stack(embedding, (block(decoder) for _ in range(layers)), norm(width), score_bias=bias)

    layers = config.layers("num_layers")
    encoder, decoder = stack(False, layers), stack(True, config.layers("num_decoder_layers", layers))
    decoder.embedding.tokens.weight = encoder.embedding.tokens.weight
    # The tie flag once meant this too. The head is tied unless one of its own is stored.
    scaled = not multilingual and config.flag("scale_decoder_outputs", config.flag("tie_word_embeddings", True))
    config.values["scale_decoder_outputs"] = scaled
    config.values.setdefault("decoder_start_token_id", config.get("pad_token_id", 0))
    head, scale = nn.output_layer(decoder.embedding.tokens), width**-0.5 if scaled else 1.0
    network = assembled(T5, encoder=encoder, decoder=decoder, head=head, head_scale=scale)
    return ModelSpec(network, _table(gated), "", config.size("n_positions", 512), LONGEST_SOURCE)
