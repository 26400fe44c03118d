"""Mirada's own format for recurrent encoder-decoders. Tensors are stored under the network's own names."""

from mirada.checkpoints.config import Config
from mirada.checkpoints.families.spec import ModelSpec, family
from mirada.checkpoints.table import Table
from mirada.errors import CheckpointError
from mirada.nn.recurrent import ATTENTIONS, CELLS, RecurrentEncoderDecoder

RECURRENT, RECURRENT_FORMAT = "mirada_recurrent", 1


@family(RECURRENT)
def read(config: Config) -> ModelSpec:
    config.only(mirada_format=RECURRENT_FORMAT)
    network = RecurrentEncoderDecoder(
        config.size("vocab_size"),
        config.size("hidden_size", most=2**14),
        config.layers("num_hidden_layers"),
        cell=config.choice("cell", None, CELLS),
        attention=config.choice("attention", None, ATTENTIONS),
        dropout=config.share("dropout", 0.1),
    )
    table: Table = {name: name for name, _ in network.named_parameters()}
    if config.tensors and (extra := config.tensors.shapes.keys() - table.keys()):
        raise CheckpointError(f"The tensor {min(extra)} is stored, but config.json leaves no place for it")
    context = config.size("max_position_embeddings", most=2**16)
    return ModelSpec(network, table, "", context, context)
