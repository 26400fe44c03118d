"""BERT and ViT as ONNX graphs of ONNX Runtime's fused operators.

These are the operators that its transformer optimiser aims for. That tool matches the patterns of particular
transformers versions and silently leaves the rest unfused, so the graphs are written directly.
"""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import load_file

from benchmarks.engines.batching import config
from benchmarks.places import checkpoint

FUSED = {"Attention", "BiasGelu", "EmbedLayerNormalization", "SkipLayerNormalization"}


class Graph:
    def __init__(self, model: str) -> None:
        self.config, self.nodes, self.constants = config(model), [], []
        self.weights = {
            name.removeprefix("bert.").removeprefix("vit.").replace(".gamma", ".weight").replace(".beta", ".bias"): each
            for name, each in load_file(checkpoint(model) / "model.safetensors").items()
        }
        self.epsilon = self.config["layer_norm_eps"]
        self.layers = [f"encoder.layer.{index}" for index in range(self.config["num_hidden_layers"])]

    def add(self, operator: str, *inputs: Any, outputs: tuple[bool, ...] = (True,), **attributes: Any) -> Any:
        """An input is a node's output or an array. `outputs` says which of the operator's outputs are wanted."""
        names = [f"{operator}{len(self.nodes)}_{index}" if wanted else "" for index, wanted in enumerate(outputs)]
        domain = "com.microsoft" if operator in FUSED else ""
        sources = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        self.nodes.append(helper.make_node(operator, sources, names, names[0], domain=domain, **attributes))
        return names[0] if len(names) == 1 else [name for name in names if name]

    def pair(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        return self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]

    def linear(self, x: str, name: str) -> tuple[str, np.ndarray]:
        """The product, and the bias for the next operator to add."""
        weight, bias = self.pair(name)
        return self.add("MatMul", x, weight.T), bias

    def attention(self, x: str, name: str, *lengths: str) -> str:
        weights, biases = zip(*(self.pair(f"{name}.{part}") for part in ("query", "key", "value")), strict=True)
        heads = self.config["num_attention_heads"]
        return self.add("Attention", x, np.concatenate(weights).T, np.concatenate(biases), *lengths, num_heads=heads)

    def project_add_norm(self, x: str, name: str, skip: str, norm: str, **outputs: Any) -> Any:
        product, bias = self.linear(x, name)
        return self.add(
            "SkipLayerNormalization", product, skip, *self.pair(norm), bias, epsilon=self.epsilon, **outputs
        )

    def save(self, file: Path, inputs: dict[str, tuple[int, list]], output: str) -> None:
        described = [helper.make_tensor_value_info(name, *kind) for name, kind in inputs.items()]
        result = helper.make_tensor_value_info(output, TensorProto.FLOAT, None)
        graph = helper.make_graph(self.nodes, file.stem, described, [result], self.constants)
        versions = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
        onnx.save(helper.make_model(graph, opset_imports=versions, ir_version=9), file)

    def _constant(self, array: np.ndarray) -> str:
        self.constants.append(numpy_helper.from_array(np.asarray(array, order="C"), f"constant{len(self.constants)}"))
        return self.constants[-1].name


def write_bert(file: Path, model: str) -> None:
    graph = Graph(model)
    tables = [graph.weights[f"embeddings.{kind}_embeddings.weight"] for kind in ("word", "position", "token_type")]
    operands = ["ids", "types", *tables, *graph.pair("embeddings.LayerNorm"), "mask"]
    x, lengths = graph.add("EmbedLayerNormalization", *operands, outputs=(True, True), epsilon=graph.epsilon)
    for layer in graph.layers:
        mixed = graph.attention(x, f"{layer}.attention.self", lengths)
        x = graph.project_add_norm(mixed, f"{layer}.attention.output.dense", x, f"{layer}.attention.output.LayerNorm")
        wide = graph.add("BiasGelu", *graph.linear(x, f"{layer}.intermediate.dense"))
        x = graph.project_add_norm(wide, f"{layer}.output.dense", x, f"{layer}.output.LayerNorm")
    graph.save(file, dict.fromkeys(("ids", "types", "mask"), (TensorProto.INT32, ["batch", "position"])), x)


def write_vit(file: Path, model: str) -> None:
    graph = Graph(model)
    patch, width = graph.config["patch_size"], graph.config["hidden_size"]
    x = graph.add("Conv", "pixels", *graph.pair("embeddings.patch_embeddings.projection"), strides=[patch, patch])
    x = graph.add("Transpose", graph.add("Reshape", x, np.array([0, width, -1])), perm=[0, 2, 1])
    # The class token joins the positions, over a row of zeros in front of the patches.
    positions = graph.weights["embeddings.position_embeddings"].copy()
    positions[:, :1] += graph.weights["embeddings.cls_token"]
    x = graph.add("Add", graph.add("Pad", x, np.array([0, 1, 0, 0, 0, 0])), positions)

    first, *norms = [f"{layer}.layernorm_before" for layer in graph.layers] + ["layernorm"]
    normed = graph.add("LayerNormalization", x, *graph.pair(first), epsilon=graph.epsilon)
    with_sum = {"outputs": (True, False, False, True)}
    for layer, next_norm in zip(graph.layers, norms, strict=True):
        mixed = graph.attention(normed, f"{layer}.attention.attention")
        normed, x = graph.project_add_norm(
            mixed, f"{layer}.attention.output.dense", x, f"{layer}.layernorm_after", **with_sum
        )
        wide = graph.add("BiasGelu", *graph.linear(normed, f"{layer}.intermediate.dense"))
        normed, x = graph.project_add_norm(wide, f"{layer}.output.dense", x, next_norm, **with_sum)
    logits = graph.add("Add", *graph.linear(graph.add("Gather", normed, np.array(0), axis=1), "classifier"))
    graph.save(file, {"pixels": (TensorProto.FLOAT, ["batch", 3, 224, 224])}, logits)
