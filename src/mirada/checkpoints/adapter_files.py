"""A PEFT adapter's folder: its settings, which model it is for, and the small files that it brings. No PyTorch."""

import re
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from mirada.checkpoints.snapshot import TOKENIZER_FILES
from mirada.checkpoints.weight_files import ADAPTER_CONFIG, WEIGHT_NAMES
from mirada.errors import CheckpointError
from mirada.storage import is_same_file, parse_settings

# A setting that is in neither list, and is set, may change the arithmetic.
READ = {"peft_type", "base_model_name_or_path", "revision", "task_type", "auto_mapping", "r", "lora_alpha"}
READ |= {"rank_pattern", "alpha_pattern", "use_rslora", "use_dora", "init_lora_weights", "modules_to_save"}
READ |= {"trainable_token_indices", "target_parameters"}
# These concern training, or say what the stored tensors show too.
HARMLESS = {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias", "lora_bias"}
HARMLESS |= {"fan_in_fan_out", "ensure_weight_tying", "modules_to_tie", "target_modules_to_tie", "merge_weights"}
HARMLESS |= {"lora_dropout", "inference_mode", "peft_version", "runtime_config", "megatron_core", "qalora_group_size"}
HARMLESS |= {"eva_config", "corda_config", "astra_config", "loftq_config", "lora_ga_config", "velora_config"}
# The other ways to start, such as PiSSA's, also change the base model's weights, and that change isn't stored.
STARTS = (None, True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
EMBEDDER_FILES = re.compile(r"modules\.json|sentence_|/")
# In the auto_mapping of an adapter that Mirada trained: how its config.json differs from the base's, as in its labels.
FORMAT, CONFIG_CHANGES = 1, "mirada_config"
TOKEN_LISTS = ("added_tokens.json", "special_tokens_map.json")


class AdapterFolder:
    """Opening one refuses the settings that Mirada doesn't implement, before the base model is downloaded."""

    def __init__(self, name: str, folder: Path) -> None:
        self.name, self.folder = name, folder
        self.settings = settings = parse_settings((folder / ADAPTER_CONFIG).read_bytes(), ADAPTER_CONFIG)
        if settings.get("peft_type") != "LORA":
            raise self.error(f"has the peft_type {_shown(settings.get('peft_type'))}, and Mirada implements LORA")
        refused = [key for key, value in settings.items() if value and key not in READ | HARMLESS]
        for key in refused + ["init_lora_weights"] * (settings.get("init_lora_weights") not in STARTS):
            raise self.error(f"sets {_shown(key)} to {_shown(settings[key])}, which Mirada doesn't implement")
        self.base: str = self.setting("base_model_name_or_path", str, "")
        self.base_revision: str | None = self.setting("revision", str, "") or None
        if not self.base or not self.base.isprintable():
            raise self.error(f"names no base model; set base_model_name_or_path in its {ADAPTER_CONFIG}")
        notes = self.setting("auto_mapping", dict, {})
        self.config_changes: dict[str, Any] = notes.get(CONFIG_CHANGES, {})  # None removes a setting
        if (found := notes.get("mirada_format", FORMAT)) != FORMAT:
            raise self.error(f"has the mirada_format {_shown(found)}, and this Mirada reads {FORMAT}")
        if not isinstance(self.config_changes, dict):
            raise self.error(f"can't have {_shown(self.config_changes)} as its {CONFIG_CHANGES}")

    @classmethod
    def find(cls, name: str, folder: Path) -> "AdapterFolder | None":
        """An adapter beside a whole model has been merged into it, unless it names that very model as its base."""
        if not (config := folder / ADAPTER_CONFIG).is_file():
            return None
        if not any((folder / file).is_file() for file in WEIGHT_NAMES):
            return cls(name, folder)
        base = parse_settings(config.read_bytes(), ADAPTER_CONFIG).get("base_model_name_or_path")
        if isinstance(base, str) and is_same_file(config, f"{base}/{ADAPTER_CONFIG}"):
            raise CheckpointError(f"{name} holds both a model and an adapter for it; give the adapter its own folder")
        return None

    def setting(self, key: str, kind: Any, default: Any) -> Any:
        value = self.settings.get(key)
        if value is not None and not isinstance(value, kind):
            raise self.error(f"can't have {_shown(value)} as its {key}")
        return default if value is None else value

    def error(self, problem: str) -> CheckpointError:
        return CheckpointError(f"The adapter {self.name} {problem}")


def overlaid(base: dict[str, bytes], own: dict[str, bytes]) -> dict[str, bytes]:
    """The small files of both. A vocabulary or an embedder's modules are taken whole from one side, never mixed."""

    def is_vocabulary(file: str) -> bool:
        return any(fnmatch(file, pattern) for pattern in TOKENIZER_FILES)

    outdated = set()
    if any(map(is_vocabulary, own)):
        outdated |= {*filter(is_vocabulary, base), *TOKEN_LISTS}
    if "modules.json" in own:
        outdated |= set(filter(EMBEDDER_FILES.search, base))
    if parse_settings(own.get("tokenizer_config.json", b"{}"), "tokenizer_config.json").get("chat_template"):
        outdated.add("chat_template.jinja")
    return {file: data for file, data in base.items() if file not in outdated} | own


def _shown(value: Any) -> str:
    return repr(value)[:80]
