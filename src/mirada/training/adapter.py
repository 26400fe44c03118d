"""Saves what LoRA has learnt as a PEFT adapter, without reading the base model's weights."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mirada.checkpoints import Checkpoint
from mirada.checkpoints.adapter_files import CONFIG_CHANGES, FORMAT
from mirada.checkpoints.checkpoint import move_into_place
from mirada.checkpoints.families.spec import class_of
from mirada.checkpoints.gguf.finding import is_gguf
from mirada.checkpoints.table import Entry, entries
from mirada.checkpoints.tensors import write_safetensors
from mirada.checkpoints.weight_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from mirada.errors import InputError
from mirada.nn import Experts
from mirada.storage import as_path, parse_settings, staged
from mirada.training.lora import Adapted, block_layers

Values = Callable[[nn.Parameter], Tensor]

TASK_TYPES = {"classify": "SEQ_CLS", "entities": "TOKEN_CLS", "answer": "QUESTION_ANS", "embed": "FEATURE_EXTRACTION"}
TASK_TYPES |= dict.fromkeys(("lm", "chat"), "CAUSAL_LM")
TASK_TYPES |= dict.fromkeys(("translate", "summarize", "denoise"), "SEQ_2_SEQ_LM")


class AdapterWriter:
    """Making one refuses what PEFT couldn't load, before any time goes into training it."""

    def __init__(self, checkpoint: Checkpoint, task: str, rank: int) -> None:
        self._checkpoint, self._task, self._rank = checkpoint, task, rank
        if checkpoint.adapter or is_gguf(checkpoint.name):
            kind = "an adapter; merge it first with model.save" if checkpoint.adapter else "GGUF; use its original"
            raise InputError(f"An adapter's base must be an ordinary model, and {checkpoint.name} is {kind}")
        self._base_config = Checkpoint(checkpoint.source).config.values
        stored = parse_settings((checkpoint.folder / "config.json").read_bytes(), "config.json")
        self._has_tower = "text_config" in stored
        self._class = (stored.get("architectures") or [""])[0] if self._has_tower else class_of(checkpoint.config)
        first: dict[tuple[str, ...], Entry] = {}  # of a tensor's names
        for entry in entries(checkpoint.spec.table, checkpoint.network):
            first.setdefault(entry.paths, entry)
        self._entries = list(first.values())
        if cause := self._obstacle():
            raise InputError(f"PEFT has no place for {cause}, so train it with --lora in float32, which merges")
        linear = {f"{path}.weight" for path in block_layers(checkpoint.network)}
        if any(isinstance(module, Experts) for module in checkpoint.network.modules()):
            # PEFT takes any feed-forward layer's name for the experts', and a change to each would be far from small.
            linear = {path for path in linear if ".feed_forward." not in path}
        self._matrices = [each for each in self._entries if linear.issuperset(each.paths) and not each.stored_shape]

    @property
    def layers(self) -> list[str]:
        """The paths of those that may get a change."""
        return [path.removesuffix(".weight") for entry in self._matrices for path in entry.paths]

    def tensors(self, values: Values) -> dict[str, Tensor]:
        """With sharded weights, every process has to call this."""
        network, tensors = self._checkpoint.network, {}
        for entry in self._matrices:
            layer = self._module_name(entry)
            tensors[f"{layer}.lora_A.weight"], tensors[f"{layer}.lora_B.weight"] = self._factors(entry, values)
        for entry in self._heads:
            tensors[f"{self._module_name(entry)}.{entry.name.rpartition('.')[2]}"] = entry.join(network, values)
        return {f"base_model.model.{name}": tensor for name, tensor in tensors.items()}

    def save(self, folder: Path, tensors: dict[str, Tensor]) -> None:
        files = {**self._checkpoint.files, ADAPTER_CONFIG: json.dumps(self._settings(), indent=2).encode()}
        with staged(folder) as fresh:
            for name, data in files.items():
                (fresh / name).parent.mkdir(parents=True, exist_ok=True)
                (fresh / name).write_bytes(data)
            write_safetensors(fresh / ADAPTER_WEIGHTS[0], tensors)
            move_into_place(fresh, folder.resolve())

    def _obstacle(self) -> str | None:
        if self._task not in TASK_TYPES:
            return f"the head that {self._task} learns"
        if self._has_tower and TASK_TYPES[self._task] != "CAUSAL_LM":
            return f"{self._task} on a model that also holds a tower for pictures"
        if self._task == "answer" and self._checkpoint.spec.from_decoder:
            return "answer on a decoder, whose layers transformers names differently in each family"
        if self._class.endswith("ForImageClassification"):
            return "a picture model, whose layers transformers renames as it loads them"
        return None

    @property
    def _heads(self) -> list[Entry]:
        """What learns in full."""
        network = self._checkpoint.network
        heads = (entry for entry in self._entries if entry.paths[0].startswith("heads."))
        return [entry for entry in heads if entry.parameters(network)[0].requires_grad]

    def _factors(self, entry: Entry, values: Values) -> tuple[Tensor, Tensor]:
        """A and B. Where one stored matrix holds several of ours, their changes are one of a higher rank."""
        layers: list[Any] = [self._checkpoint.network.get_submodule(path.rpartition(".")[0]) for path in entry.paths]
        assert all(isinstance(layer, Adapted) for layer in layers)
        diagonal = torch.block_diag(*(values(layer.widen) for layer in layers))
        shares = diagonal.split([layer.out_features for layer in layers])
        b = torch.cat([share.unflatten(0, (entry.groups, -1)) for share in shares], dim=1).flatten(0, 1)
        return torch.cat([values(layer.narrow) for layer in layers]), b

    def _module_name(self, entry: Entry) -> str:
        """In the class of transformers that PEFT wraps."""
        name, prefix = entry.name.rpartition(".")[0], self._checkpoint.spec.prefix
        if self._has_tower:
            return f"model.language_model.{name.removeprefix(prefix)}"
        return name.removeprefix(prefix) if self._task == "embed" else name

    def _settings(self) -> dict[str, Any]:
        """Alpha equals the rank everywhere, since a change is learnt without a scale."""
        checkpoint = self._checkpoint
        ranks = {_pattern(self._module_name(entry)): self._rank * len(entry.paths) for entry in self._matrices}
        fused = {pattern: rank for pattern, rank in ranks.items() if rank != self._rank}
        # PEFT copies any module named "classifier" as a whole.
        heads = {re.sub(r"^classifier\..*", "classifier", self._module_name(entry)) for entry in self._heads}
        now, before = checkpoint.config.values, self._base_config
        changes = {key: now.get(key) for key in {**before, **now} if now.get(key) != before.get(key)}
        is_local = as_path(checkpoint.name).is_dir()
        return {
            "peft_type": "LORA",
            "task_type": None if self._has_tower else TASK_TYPES[self._task],
            "base_model_name_or_path": str(checkpoint.source) if is_local else checkpoint.name,
            "r": self._rank,
            "lora_alpha": self._rank,
            "rank_pattern": fused,
            "alpha_pattern": fused,
            "target_modules": "|".join(ranks),
            "modules_to_save": sorted(heads) or None,
            "fan_in_fan_out": any(entry.transposed for entry in self._matrices),
            "inference_mode": True,
            # PEFT warns of any setting that it doesn't know, except in here. A config.json beside the adapter would
            # make transformers look for a whole model in this folder.
            "auto_mapping": {
                "base_model_class": self._class,
                "parent_library": "transformers",
                "mirada_format": FORMAT,
                CONFIG_CHANGES: changes,
            },
        }


def _pattern(name: str) -> str:
    """The same layer in any block."""
    return re.sub(r"\d+", r"\\d+", re.escape(name), count=1)
