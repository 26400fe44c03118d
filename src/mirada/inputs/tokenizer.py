"""Text to token ids and back, from a checkpoint's tokenizer files."""

from collections.abc import Iterable, Mapping
from typing import Any

import tokenizers

from mirada.errors import CheckpointError, InputError, first_line
from mirada.storage import parse_settings

SPECIAL_ROLES = ("bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token", "mask_token")


class Tokenizer:
    def __init__(self, files: Mapping[str, bytes]) -> None:
        settings: dict[str, Any] = {}
        for name in ("special_tokens_map.json", "tokenizer_config.json"):
            settings |= parse_settings(files.get(name, b"{}"), name)
        if "tokenizer.json" not in files:
            raise CheckpointError("The model has no tokenizer files, so it takes only token ids")
        try:
            self.backend = tokenizers.Tokenizer.from_buffer(files["tokenizer.json"])
        except Exception as error:  # the library raises the bare class
            raise CheckpointError(f"tokenizer.json is damaged: {first_line(error)}") from None
        self.backend.no_truncation()
        self.backend.no_padding()
        named = {role: settings[role] for role in SPECIAL_ROLES if settings.get(role)}
        self.special = {role: token["content"] if isinstance(token, dict) else token for role, token in named.items()}
        template = (
            files["chat_template.jinja"].decode() if "chat_template.jinja" in files else settings.get("chat_template")
        )
        if isinstance(template, list):
            template = next((named["template"] for named in template if named["name"] == "default"), None)
        self.chat_template: str | None = template

    def encode(self, text: str, *, special_tokens: bool = True) -> list[int]:
        try:
            return self.backend.encode(text, add_special_tokens=special_tokens).ids
        except (TypeError, UnicodeError):
            raise InputError(f"Expected valid Unicode text, not {ascii(text)[:60]}") from None

    def decode(self, ids: Iterable[int], *, special_tokens: bool = False) -> str:
        return self.backend.decode([int(token) for token in ids], skip_special_tokens=not special_tokens)

    def special_id(self, role: str) -> int | None:
        return self.backend.token_to_id(self.special[role]) if role in self.special else None

    def piece(self, token: int) -> str:
        """One token's text as it reads after a word, with its leading space."""
        before = self.encode("a", special_tokens=False)
        return self.decode([*before, token], special_tokens=True).removeprefix(self.decode(before, special_tokens=True))
