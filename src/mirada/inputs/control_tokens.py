"""Keeping a message's text from being read as the tokens that give a conversation its structure.

Text that spells a control token is escaped before the chat template sees it. So the control tokens in what the template
returns are its own, and the escaped ones are tokenized as ordinary text.
"""

import re
import secrets
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import cast

import tokenizers
from tokenizers import AddedToken


def new_mark() -> str:
    """A text that no input holds. It has only digits, which come through a template's filters unchanged."""
    return str(10**24 + secrets.randbelow(9 * 10**24))


MARK = new_mark()
ESCAPED = re.compile(rf"{MARK}((?:[01]\d\d|2[0-4]\d)+?){MARK}")  # three digits for each byte


def unescape(text: str) -> str:
    return ESCAPED.sub(lambda found: bytes(map(int, re.findall("...", found[1]))).decode(errors="replace"), text)


class Replacements:
    def __init__(self, pairs: Iterable[tuple[str, str]]) -> None:
        self._pairs = sorted(pairs, key=lambda pair: -len(pair[0]))  # a token may hold a shorter one
        self._starts = {old[:1] for old, _ in self._pairs}

    def __call__(self, text: str) -> str:
        if any(start in text for start in self._starts):
            for old, new in self._pairs:
                text = text.replace(old, new)
        return text


class ControlTokens:
    """The special tokens, and the other added tokens that the chat template writes, such as <tool_call>."""

    def __init__(self, backend: tokenizers.Tokenizer, template: str) -> None:
        self._backend, self._added = backend, backend.get_added_tokens_decoder()
        self._controls = {
            at: token.content
            for at, token in self._added.items()
            if token.content.strip() and (token.special or token.content in template)
        }
        self.escape = _escaping(self._controls.values())
        # A model's replies show the tokens that aren't special, such as <think>, so those go back in as they came.
        self.escape_reply = _escaping(text for at, text in self._controls.items() if self._added[at].special)

    def encode(self, escaped: str, run: Callable[[tokenizers.Tokenizer, list[str]], list[list[int]]]) -> list[int]:
        """By a tokenizer that knows the control tokens only under secret names, which the template's are given."""
        tokenizer, rename, original_ids = self._renamed
        (found,) = run(tokenizer, [unescape(rename(escaped))])
        return [at for token in found for at in original_ids.get(token, [token])]

    @cached_property
    def _renamed(self) -> tuple[tokenizers.Tokenizer, Replacements, dict[int, list[int]]]:
        model, secret = self._backend.model, new_mark()
        tokenizer = tokenizers.Tokenizer(model)
        tokenizer.normalizer, tokenizer.pre_tokenizer = self._backend.normalizer, self._backend.pre_tokenizer
        added = self._added | {
            at: AddedToken(f"{secret}{at}{secret}", lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
            for at, token in self._added.items()
            if at in self._controls
        }
        tokenizer.add_tokens(list(added.values()))
        # Some vocabularies would merge the plain text into the control token after all, so it is spelt out.
        ids = {
            at: [piece.id for letter in text for piece in model.tokenize(letter)]
            for at, text in self._controls.items()
            if model.token_to_id(text) == at and text != getattr(model, "unk_token", None)
        }
        ids |= {cast(int, tokenizer.token_to_id(token.content)): [at] for at, token in added.items()}
        return tokenizer, Replacements((text, added[at].content) for at, text in self._controls.items()), ids


def _escaping(texts: Iterable[str]) -> Replacements:
    return Replacements((text, MARK + "".join(f"{byte:03}" for byte in text.encode()) + MARK) for text in texts)
