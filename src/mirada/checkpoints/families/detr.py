"""DETR: a ResNet, and BART's blocks with no causal mask. The ResNet is stored under timm's names or transformers'."""

from functools import partial

from mirada import nn
from mirada.checkpoints.config import Config
from mirada.checkpoints.families import bart
from mirada.checkpoints.families.spec import ModelSpec, architecture, family
from mirada.checkpoints.table import Stored, Table
from mirada.errors import CheckpointError
from mirada.nn.detection import DetrAttention, DetrBlock, DetrStack

DEPTHS = {"resnet50": [3, 4, 6, 3], "resnet101": [3, 4, 23, 3], "resnet152": [3, 8, 36, 3]}
WIDTHS = [256, 512, 1024, 2048]


def _backbone_table(timm: bool, prefix: str, stages: int) -> Table:
    def pair(module: str, timm_convolution: str, timm_norm: str, ours: str) -> Table:
        names = (timm_convolution, timm_norm) if timm else (module + ".convolution", module + ".normalization")
        return {prefix + names[0]: "backbone." + ours, prefix + names[1]: f"backbone.{ours}.norm"}

    table = pair("embedder.embedder", "conv1", "bn1", "stem")
    for stage in range(stages):
        theirs, short, ours = f"encoder.stages.{stage}.layers.{{}}.", f"layer{stage + 1}.{{}}.", f"stages.{stage}.{{}}."
        table |= pair(theirs + "shortcut", short + "downsample.0", short + "downsample.1", ours + "shortcut")
        for step in range(3):
            table |= pair(
                f"{theirs}layer.{step}", f"{short}conv{step + 1}", f"{short}bn{step + 1}", f"{ours}steps.{step}"
            )
    return table


@family("detr")
def read(config: Config) -> ModelSpec:
    if architecture(config, "ForObjectDetection") == "Model":
        raise CheckpointError("Mirada implements DETR only with its object detection heads")
    config.only(dilation=False, position_embedding_type="sine", num_channels=3)
    resnet, timm = config.section("backbone_config"), not config.stores("embedder.convolution.weight")
    if timm:
        resnet = resnet if resnet.get("backbone") else config
        depths, widths, stem = DEPTHS[resnet.choice("backbone", "resnet50", DEPTHS)], WIDTHS, 64
    else:
        resnet.only(layer_type="bottleneck", hidden_act="relu", downsample_in_first_stage=False)
        resnet.only(downsample_in_bottleneck=False)
        depths = [Config({"depths": n}).layers("depths") for n in resnet.listed("depths", DEPTHS["resnet50"])]
        widths = [Config({"width": n}).size("width", least=4) for n in resnet.listed("hidden_sizes", WIDTHS)]
        stem = resnet.size("embedding_size", 64)
        if not 0 < len(depths) == len(widths) <= 8:
            raise resnet.wrong("depths", "a number of blocks for each of hidden_sizes")

    width = config.size("d_model")
    blocks = partial(
        bart.read_blocks, config, causal=False, activation="relu", block=DetrBlock, attention_layer=DetrAttention
    )
    encoder, decoder = DetrStack(blocks("encoder")), DetrStack(blocks("decoder"), nn.LayerNorm(width))
    queries, labels = config.size("num_queries", 100), len(config.labels())
    network = nn.Detector(
        nn.ResNet(depths, widths, stem), nn.Linear(widths[-1], width), encoder, decoder, queries, labels
    )
    table: Table = {
        **_backbone_table(timm, "model.backbone.conv_encoder.model.", len(depths)),
        "model.input_projection": Stored(("projection",), weight_shape=(width, widths[-1], 1, 1)),
        "model.query_position_embeddings.weight": "queries",
        **bart.BLOCKS,
        "model.decoder.layernorm": "decoder.norm",
        "class_labels_classifier": "heads.objects.0",
        "bbox_predictor.layers.{}": "heads.boxes.{}",
    }
    return ModelSpec(network, table, "model.", queries)
