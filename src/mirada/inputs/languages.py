"""Which language a text is in, and where its sentences end."""

import re
from collections import Counter
from functools import cache
from typing import Any

from mirada.errors import InputError

NAMES = {
    "ar": "Arabic",
    "ca": "Catalan",
    "de": "German",
    "en": "English",
    "es": "Spanish",
    "eu": "Basque",
    "fr": "French",
    "gl": "Galician",
    "hi": "Hindi",
    "it": "Italian",
    "ja": "Japanese",
    "ko": "Korean",
    "nl": "Dutch",
    "pl": "Polish",
    "pt": "Portuguese",
    "ro": "Romanian",
    "ru": "Russian",
    "sv": "Swedish",
    "tr": "Turkish",
    "uk": "Ukrainian",
    "zh": "Chinese",
}
OTHER_NAMES = {"eng": "en", "spa": "es", "cat": "ca", "español": "es", "castellano": "es", "català": "ca"}

# A few words look like many languages, so the detector's odds are weighed by which ones our users write in.
PRIOR = {"en": 3.0, "es": 1.0, "ca": 1.0}
RARE, LIKE_ITS_NEIGHBOURS = 0.01, 100.0
LIKE_ENGLISH_NEIGHBOURS = 30.0  # less, because an English-only model makes the worse mistake
SAMPLE_CHARACTERS = 2000


def code(language: Any) -> str:
    """ "es", from "es", "ES", "es-MX" or "Spanish"."""
    known = {name.lower(): short for short, name in NAMES.items()} | OTHER_NAMES
    text = str(language).strip().lower()
    if text not in known and not (isinstance(language, str) and re.fullmatch(r"[a-z]{2,3}([-_]\w{2,4})?", text)):
        raise InputError(f"{language!r} is not a language code, such as en, es or ca")
    return known.get(text) or re.split("[-_]", text)[0]


def name(language: str) -> str:
    return NAMES.get(language, language)


def detect(texts: list[str]) -> list[str]:
    """Each text's language. One that is too short to tell goes with the majority."""
    odds = [dict(_detector().rank(_sample(text))) if any(map(str.isalpha, text)) else {} for text in texts]
    votes = Counter(_likeliest(each, PRIOR) for each in odds if each)
    usual = votes.most_common(1)[0][0] if votes else "en"
    prior = PRIOR | {usual: LIKE_ITS_NEIGHBOURS if usual != "en" else LIKE_ENGLISH_NEIGHBOURS}
    return [_likeliest(each, prior) if each else usual for each in odds]


def _likeliest(odds: dict[str, float], prior: dict[str, float]) -> str:
    return max(odds, key=lambda language: odds[language] * prior.get(language, RARE))


def sentences(text: str, language: str) -> list[tuple[int, int]]:
    """Where each starts and ends, without the space around it. A line break ends one too."""
    from sentencex import segment

    spans = []
    for line in re.finditer(r"[^\r\n\u2028\u2029]+", text):
        starts, at = [line.start()], line.start()
        for sentence in segment(language, line.group()):
            # Only its cuts are used, so that nothing is lost even if the splitter drops or changes characters.
            if (found := text.find(sentence.strip(), at, line.end())) >= 0:
                starts.append(found)
                at = found + len(sentence.strip())
        for start, end in zip(starts, [*starts[1:], line.end()], strict=True):
            if kept := text[start:end].strip():
                start = text.index(kept, start)
                spans.append((start, start + len(kept)))
    return spans


def _sample(text: str) -> str:
    return re.sub(r"<mask>|\[MASK\]|https?://\S+", " ", text[:SAMPLE_CHARACTERS]).encode(errors="ignore").decode()


@cache
def _detector() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)
