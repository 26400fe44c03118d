"""A LoRA adapter, merged into its base model's tensors as they are read.

The result looks like the tensors of an ordinary checkpoint, so everything after it works as for any other.
"""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor, nn

from mirada.checkpoints.adapter_files import AdapterFolder
from mirada.checkpoints.config import Config
from mirada.checkpoints.families.decoder_heads import GENERATORS
from mirada.checkpoints.families.spec import ModelSpec, class_of, class_with_head
from mirada.checkpoints.lora import STACKED, Change, ExpertsLowRank, LoraTensors, Replacement
from mirada.checkpoints.table import Entry, entries
from mirada.checkpoints.tensors import TensorFiles
from mirada.errors import CheckpointError
from mirada.storage import parse_settings

# PEFT's task_type -> how the class of the model that it trains ends. A generator's head is the base's own.
TASKS = {"SEQ_CLS": "ForSequenceClassification", "TOKEN_CLS": "ForTokenClassification"}
TASKS |= {"QUESTION_ANS": "ForQuestionAnswering", "FEATURE_EXTRACTION": "Model", "CAUSAL_LM": "", "SEQ_2_SEQ_LM": ""}
CLASSIFIERS = ("classifier.out_proj", "classification_head.out_proj", "classifier", "score")  # a row for each label
# Which of these a name goes through depends on the head, and on the version of transformers.
WRAPPERS = {"model", "transformer", "language_model", "vision_model"}
ROUTER = re.compile(r"(mlp|block_sparse_moe)\.(gate|router|router\.layer)\.weight$")  # it also renames this as it loads
EXPERT = re.compile(r"\.blocks\.(\d+)\.feed_forward\.experts\.(\d+)\.(\w+)\.weight")


@dataclass
class Slot:
    """One of the network's tensors. An embedding and the output layer that is tied to it are two."""

    entries: list[Entry] = field(default_factory=list)  # none if the network has no use for the tensor
    stored: list[str] = field(default_factory=list)  # its names in the base
    replacement: Replacement | None = None
    changes: list[Change] = field(default_factory=list)

    @property
    def is_embedding(self) -> bool:
        return any(entry.paths[0].endswith(".embedding.tokens.weight") for entry in self.entries)


class MergedTensors(TensorFiles):
    def __init__(self, base: TensorFiles) -> None:
        super().__init__([])
        self.shapes, self.dtypes = dict(base.shapes), dict(base.dtypes)
        self._sources: dict[str, tuple[TensorFiles, str, list[Change]]] = {
            name: (base, name, []) for name in base.shapes
        }

    def define(self, name: str, files: TensorFiles, source: str, changes: list[Change]) -> None:
        """A changed tensor is in float32, since 16 bits would round most of a small change away."""
        self._sources[name] = files, source, changes
        self.shapes[name], dtype = files.shapes[source], files.dtypes[source]
        self.dtypes[name] = torch.float32 if changes and isinstance(dtype, torch.dtype) else dtype

    def read(self, name: str) -> Tensor:
        files, source, changes = self._sources[name]
        value = files.read(source)
        for change in changes:
            value = change.apply(value.float())
        return value


class Merger:
    """Finds the place of each of the adapter's tensors, and revises `config` for a new head or a larger vocabulary."""

    def __init__(self, adapter: AdapterFolder, config: Config, base: TensorFiles) -> None:
        self._adapter, self._config, self._base, self._own = adapter, config, base, LoraTensors(adapter)
        self.has_new_head = self._choose_head()
        changes = adapter.config_changes
        config.values = {k: v for k, v in (config.values | changes).items() if v is not None or k not in changes}

    def merged(self, describe: Callable[[], ModelSpec]) -> MergedTensors:
        """`describe` builds the network of the config as it then is, without weights."""
        self._config.tensors = both = MergedTensors(self._base)  # readers ask which optional parts are stored
        for name, replacement in self._own.replacements:
            both.define(name, self._own.files, replacement.source, [])
        spec, merged = describe(), MergedTensors(self._base)
        self._wrappers = WRAPPERS | set(spec.prefix.split("."))
        self._slots, ties = self._slots_of(spec)
        for name, replacement in sorted(self._own.replacements, key=lambda each: each[1].is_copy):
            self._slot(name).replacement = replacement
        for name, change in self._own.changes:
            if isinstance(change, ExpertsLowRank):
                self._add_to_experts(name, change)
            else:
                self._slot(name).changes.append(change)
        for tie in ties:
            if any(slot.replacement or slot.changes for slot in tie):
                for part in self._still_tied(tie):
                    self._define(merged, part, spec.network)
        return merged

    def _choose_head(self) -> bool:
        """Whether it is another than the base's own."""
        config, ending = self._config, self._class_ending()
        shapes = {name: self._own.files.shapes[each.source] for name, each in self._own.replacements}
        count = next((rows for head in CLASSIFIERS for rows in shapes.get(f"{head}.weight", ())[:1]), None)
        differs = bool(ending) and class_with_head(config, ending) != class_of(config)
        if is_new := (differs and ending != "Model") or count not in (None, len(config.labels())):
            config.forget_head()
        if differs:
            config.values["architectures"] = [class_with_head(config, ending)]
        if count:
            config.values |= self._labels(count)
        return is_new

    def _class_ending(self) -> str:
        """Of the model that was trained. Without a task, PEFT notes down its class."""
        adapter = self._adapter
        if task := adapter.setting("task_type", str, ""):
            if task not in TASKS:
                raise adapter.error(f"has the task_type {task[:40]!r}, which Mirada doesn't implement")
            return TASKS[task]
        trained = str(adapter.setting("auto_mapping", dict, {}).get("base_model_class"))
        found = re.search(r"(For[A-Z]\w{,60}|Model)$", trained)
        return found[0] if found and not trained.endswith((*GENERATORS, "MTModel")) else ""

    def _labels(self, count: int) -> dict[str, object]:
        """PEFT saves no names for them, but the model's config.json may have been put beside the adapter."""
        file = self._adapter.folder / "config.json"
        beside = Config(parse_settings(file.read_bytes(), "config.json") if file.is_file() else {})
        source = next((each for each in (beside, self._config) if len(each.section("id2label").values) == count), None)
        labels = source.labels() if source else [f"LABEL_{number}" for number in range(count)]
        numbered = {str(number): label for number, label in enumerate(labels)}
        kept = {key: value for key in ("problem_type", "pad_token_id") if (value := beside.get(key)) is not None}
        return {"id2label": numbered, "label2id": {label: number for number, label in enumerate(labels)}, **kept}

    def _slots_of(self, spec: ModelSpec) -> tuple[dict[str, Slot], list[list[Slot]]]:
        """By each of their names, and in groups of those that are tied."""
        network, slots = spec.network, dict[str, Slot]()
        ties: dict[object, dict[nn.Module | None, Slot]] = defaultdict(lambda: defaultdict(Slot))
        for entry in entries(spec.table, network):
            owner = network.get_submodule(entry.paths[0].rpartition(".")[0])
            slots[self._plain(entry.name)] = slot = ties[tuple(map(id, entry.parameters(network)))][owner]
            slot.entries.append(entry)
        for name in self._base.shapes:
            if (key := self._plain(name)) not in slots:  # such as a pooler, or a vision tower
                slots[key] = ties[key][None]
            slots[key].stored.append(name)
        return slots, [list(tie.values()) for tie in ties.values()]

    def _slot(self, name: str) -> Slot:
        if (slot := self._slots.get(self._plain(name))) is None:
            raise self._missing(name)
        return slot

    def _missing(self, name: str) -> CheckpointError:
        return self._adapter.error(f"changes {name[:200]}, which its base {self._adapter.base} doesn't have")

    def _plain(self, name: str) -> str:
        name = name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")
        return ROUTER.sub("router.weight", ".".join(part for part in name.split(".") if part not in self._wrappers))

    def _add_to_experts(self, name: str, change: ExpertsLowRank) -> None:
        """transformers holds all experts in one tensor, under a name of its own, however they are stored."""
        block, matrices = re.match(r"layers\.(\d+)\.", self._plain(name)), STACKED[name.rpartition(".")[2]]
        experts = self._experts.get(block[1] if block else "", [])
        if not (found := [(slot, number, part) for slot, number, part in experts if part in matrices]):
            raise self._missing(name)
        is_stacked = len(shape := found[0][0].entries[0].stored_shape or ()) == 3
        change = replace(change, count=shape[0] if is_stacked else len(found) // len(matrices))
        for slot, number, part in found:
            slot.changes.append(
                change if is_stacked else replace(change, part=(number, matrices.index(part), len(matrices)))
            )

    @cached_property
    def _experts(self) -> dict[str, list[tuple[Slot, int, str]]]:
        """By block: each slot, its first expert, and which of that one's matrices it starts with."""
        experts = defaultdict(list)
        for slot in self._slots.values():
            if slot.entries and (found := EXPERT.search(slot.entries[0].paths[0])):
                experts[found[1]].append((slot, int(found[2]), found[3]))
        return experts

    def _still_tied(self, tie: list[Slot]) -> list[list[Slot]]:
        """Stored tensors that differ win over the setting that ties them."""
        names = [slot.stored[0] for slot in tie if slot.stored]
        if all(torch.equal(self._base.read(names[0]), self._base.read(other)) for other in names[1:]):
            return [tie]
        return [[slot] for slot in tie]

    def _define(self, merged: MergedTensors, tie: list[Slot], network: nn.Module) -> None:
        """PEFT changes one layer, and not those that share its matrix, so each gets a tensor of its own here.

        The exceptions are trained tokens, and a matrix that was only saved along, as when a vocabulary has grown.
        """
        shared = next((slot.replacement for slot in tie if slot.replacement and not slot.replacement.is_copy), None)
        stored = next((name for slot in tie for name in slot.stored), None)
        tokens = [change for slot in tie for change in slot.changes if change.follows_ties][:1]
        for slot in tie:
            replacement, changes = slot.replacement or shared, slot.changes or tokens
            files, source = (self._own.files, replacement.source) if replacement else (self._base, stored)
            if source is None:
                continue  # the checkpoint reports it as missing
            name, entry = (slot.stored or [slot.entries[0].name])[0], next(iter(slot.entries), None)
            is_own = any(not change.follows_ties for change in changes) or (replacement and replacement.is_copy)
            if is_own and slot.is_embedding and sum(each.is_embedding for each in tie) > 1:
                raise self._adapter.error(
                    f"changes {name}, which the encoder and the decoder share; Mirada doesn't implement that"
                )
            if replacement and slot.is_embedding:
                self._resize_vocabulary(slot.entries[0].shape(network), files.shapes[source])
            changes = [
                change.placed(name, files.shapes[source], bool(entry and entry.transposed)) for change in changes
            ]
            for each in slot.stored or [name]:
                merged.define(each, files, source, changes)

    def _resize_vocabulary(self, expected: tuple[int, ...], found: tuple[int, ...]) -> None:
        if found == expected or found[1:] != expected[1:]:
            return
        settings = self._config.values
        if "decoder_vocab_size" in settings and self._config.flag("share_encoder_decoder_embeddings", True):
            settings["decoder_vocab_size"] = found[0]
        settings["vocab_size"] = found[0]
