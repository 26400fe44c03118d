"""ONNX Runtime, on the encoders."""

from pathlib import Path

import numpy as np
import onnxruntime

from benchmarks.engines.batching import Batches, config, encode, mean_pooled, padded, pixels
from benchmarks.places import converted
from benchmarks.rows import Row


def convert(folder: Path, model: str) -> None:
    from onnx import TensorProto
    from onnxruntime.quantization import quantize_dynamic

    from benchmarks.engines.onnx_graphs import write_bert, write_vit

    (write_vit if config(model)["model_type"] == "vit" else write_bert)(folder / "float32.onnx", model)
    for weights in ("int8", "int7"):
        quantize_dynamic(
            folder / "float32.onnx",
            folder / f"{weights}.onnx",
            op_types_to_quantize=["MatMul", "Attention"],
            per_channel=True,
            reduce_range=weights == "int7",
            extra_options={"DefaultTensorType": TensorProto.FLOAT},
        )


class Engine:
    def __init__(self, row: Row, threads: int, weights: str, streams: int = 1, batch_tokens: int = 1024) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads // streams
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
        file = converted(row.model, "onnx", convert) / f"{weights}.onnx"
        self.session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
        self.name, self.batches = row.model, Batches(batch_tokens, streams)

    def embed(self, texts: list[str]) -> list:
        def pooled(batch: list[list[int]]) -> np.ndarray:
            ids, mask = (each.astype(np.int32) for each in padded(batch))
            return mean_pooled(self.session.run(None, {"ids": ids, "types": np.zeros_like(ids), "mask": mask})[0], mask)

        return self.batches.run(pooled, encode(self.name, texts))

    def classify(self, images: list) -> list[str]:
        logits = self.batches.run_images(lambda batch: self.session.run(None, {"pixels": pixels(batch)})[0], images)
        return [config(self.name)["id2label"][str(each.argmax())] for each in logits]
