"""A new model's tokenizer, trained on its data by the `tokenizers` library. The same data always gives the same one."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from mirada.inputs.tokenizer_settings import END_OF_TEXT

MOST_TRAINED_ON = 10**8  # characters; of more, an even sample is taken
SENTINELS = [f"<extra_id_{number}>" for number in range(100)]  # T5 puts them where it leaves words out
ENDED = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}

# For each family: the special tokens by role, and where they go around one text and around a pair.
SPECIAL: dict[str, tuple[dict[str, str], str, str]] = {
    "llama": ({"eos_token": END_OF_TEXT, "bos_token": END_OF_TEXT, "unk_token": "<unk>"}, "$A", "$A $B"),
    "bert": (
        {f"{role}_token": f"[{role.upper()}]" for role in ("pad", "unk", "cls", "sep", "mask")},
        "[CLS] $A [SEP]",
        "[CLS] $A [SEP] $B:1 [SEP]:1",
    ),
    **dict.fromkeys(("t5", "marian", "bart"), (ENDED, "$A </s>", "$A </s> $B </s>")),
}


class Survey(NamedTuple):
    characters: int
    alphabet: list[str]
    is_dna: bool

    @classmethod
    def of(cls, texts: Iterable[str]) -> "Survey":
        characters, alphabet, dna = 0, set[str](), True
        for text in texts:
            characters += len(text)
            alphabet.update(text)
            dna = dna and is_dna(text)
        return cls(characters, sorted(alphabet), dna)


def is_dna(text: str) -> bool:
    """Bases, and a few codes for uncertain ones."""
    others = text.upper().translate(dict.fromkeys(map(ord, "ACGTUN \t\n")))
    return len(others) <= len(text) / 5 and set(others) <= set("RYSWKMBDHV-")


def new_tokenizer(
    family: str, kind: str, texts: Callable[[], Iterator[str]], survey: Survey, size: int | None, kmer: int
) -> tuple[Tokenizer, dict[str, Any]]:
    """The tokenizer, and its tokenizer_config.json."""
    roles, single, pair = SPECIAL[family]
    special, unknown = [*dict.fromkeys(roles.values()), *SENTINELS * (family == "t5")], roles["unk_token"]
    # A larger vocabulary needs more text to learn its rare tokens from.
    size = size or min(32_000, max(512, 64 * round(3 * math.sqrt(survey.characters) / 64)))
    sample = itertools.islice(texts(), 0, None, math.ceil(survey.characters / MOST_TRAINED_ON) or 1)
    if kind == "bpe":
        tokenizer = _byte_pairs(sample, special, size)
    elif kind == "wordpiece":
        tokenizer = _word_pieces(sample, special, unknown, size, survey.alphabet)
    elif kind == "kmer":
        tokenizer = _kmers(special, unknown, kmer, survey.alphabet)
    else:
        tokenizer = Tokenizer(models.BPE(_numbered([*special, *survey.alphabet]), [], unk_token=unknown))
        tokenizer.decoder = decoders.Fuse()
    # A byte-pair token carries the space before it, so a mask has to swallow that too.
    swallows = roles.get("mask_token") if kind == "bpe" else None
    tokenizer.add_special_tokens([AddedToken(token, lstrip=token == swallows, normalized=False) for token in special])
    placed = [(token, tokenizer.token_to_id(token)) for token in special if token in pair]
    tokenizer.post_processor = processors.TemplateProcessing(single, pair, placed)
    inputs = ["input_ids", *["token_type_ids"] * (family == "bert"), "attention_mask"]
    return tokenizer, {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": inputs, **roles}


def _byte_pairs(texts: Iterator[str], special: list[str], size: int) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.train_from_iterator(
        texts, _trainer(trainers.BpeTrainer, size, special, pre_tokenizers.ByteLevel.alphabet())
    )
    return tokenizer


def _word_pieces(texts: Iterator[str], special: list[str], unknown: str, size: int, alphabet: list[str]) -> Tokenizer:
    tokenizer = Tokenizer(models.WordPiece(unk_token=unknown))
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=False, strip_accents=False)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    # The trainer numbers these in a hash table's order, and breaks ties by number, unless they are given first.
    letters = [letter for letter in alphabet if not letter.isspace()]
    continuations = ["##" + letter for letter in letters]
    tokenizer.train_from_iterator(texts, _trainer(trainers.WordPieceTrainer, size, [*special, *continuations], letters))
    plain = Tokenizer(tokenizer.model)  # in which they aren't special
    plain.normalizer, plain.pre_tokenizer = tokenizer.normalizer, tokenizer.pre_tokenizer
    plain.decoder = tokenizer.decoder
    return plain


def _kmers(special: list[str], unknown: str, k: int, alphabet: list[str]) -> Tokenizer:
    """Runs of k letters, side by side. One with an uncertain base in it goes letter by letter."""
    runs = ("".join(run) for length in range(1, k + 1) for run in itertools.product("ACGT", repeat=length))
    others = [letter.upper() for letter in alphabet if not letter.isspace()]
    tokenizer = Tokenizer(models.WordLevel(_numbered([*special, *runs, "N", *others]), unknown))
    capitals = [normalizers.Replace(letter.lower(), letter) for letter in "ACGTUNRYSWKMBDHV"]
    tidying = [normalizers.Replace(Regex(r"\s"), ""), *capitals, normalizers.Replace("U", "T")]
    tokenizer.normalizer = normalizers.Sequence(tidying)
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in (f".{{1,{k}}}", "^[ACGT]+$|.")]
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence(cuts), decoders.Fuse()
    return tokenizer


def _trainer(kind: Any, size: int, first: list[str], alphabet: list[str]) -> Any:
    return kind(vocab_size=size, special_tokens=first, initial_alphabet=alphabet, min_frequency=2, show_progress=False)


def _numbered(tokens: Iterable[str]) -> dict[str, int]:
    return {token: number for number, token in enumerate(dict.fromkeys(tokens))}
