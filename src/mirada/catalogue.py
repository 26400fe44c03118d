"""The default model for each task and language."""

import re

from mirada.errors import InputError

PROTEIN = "protein"
MULTILINGUAL_EMBEDDER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
ESM = "facebook/esm2_t6_8M_UR50D"


def _models(english: str, spanish: str, catalan: str | None = None) -> dict[str, str]:
    return {"en": english, "es": spanish, "ca": catalan or spanish}


FOR_TEXT = {
    "generate": _models("HuggingFaceTB/SmolLM2-360M", "BSC-LT/salamandra-2b"),
    "chat": _models("HuggingFaceTB/SmolLM2-360M-Instruct", "BSC-LT/salamandra-2b-instruct"),
    "summarize": _models("facebook/bart-large-cnn", "ELiRF/NASES", "ELiRF/NASCA"),
    "classify": _models(
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "cardiffnlp/twitter-xlm-roberta-base-sentiment"
    ),
    "zero_shot": _models("facebook/bart-large-mnli", "joeddav/xlm-roberta-large-xnli"),
    "entities": _models(
        "dslim/bert-base-NER", "mrm8488/bert-spanish-cased-finetuned-ner", "projecte-aina/roberta-base-ca-cased-ner"
    ),
    "answer": _models(
        "distilbert/distilbert-base-cased-distilled-squad",
        "mrm8488/bert-base-spanish-wwm-cased-finetuned-spa-squad2-es",
        "projecte-aina/roberta-base-ca-cased-qa",
    ),
    "fill_mask": _models("FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base") | {PROTEIN: ESM},
    "next_sentence": _models("google-bert/bert-base-uncased", "google-bert/bert-base-multilingual-cased"),
    "embed": _models("sentence-transformers/all-MiniLM-L6-v2", MULTILINGUAL_EMBEDDER) | {PROTEIN: ESM},
}
FOR_TEXT |= {"perplexity": FOR_TEXT["generate"], "similarity": FOR_TEXT["embed"]}
FOR_PICTURES = {
    "classify": "google/vit-base-patch16-224",
    "embed": "facebook/dinov2-small",
    "similarity": "facebook/dinov2-small",
    "detect": "facebook/detr-resnet-50",
}
# What fine-tuning starts from: for English, for other languages, and for what is not text.
ENCODERS = {"en": "distilbert/distilbert-base-uncased", None: "google-bert/bert-base-multilingual-cased"}
TO_FINE_TUNE: dict[str, dict[str | None, str]] = {
    "classify": {**ENCODERS, PROTEIN: ESM},
    "entities": ENCODERS,
    "answer": ENCODERS,
    "chat": {"en": "HuggingFaceTB/SmolLM2-135M-Instruct", None: "Qwen/Qwen2.5-0.5B-Instruct"},
    "summarize": {"en": "google-t5/t5-small", "es": "ELiRF/NASES", "ca": "ELiRF/NASCA", None: "google/mt5-small"},
}
PICTURES_TO_FINE_TUNE = "facebook/dinov2-small"
T5, T5_TARGETS = "google-t5/t5-small", ("de", "fr", "ro")

TASKS = [*FOR_TEXT, "translate", "detect", "segment"]
# Vectors from two models can't be compared, so unless a language is given, one model serves them all.
ONE_SPACE = ("embed", "similarity")
_KIN = [{"classify", "zero_shot"}, set(ONE_SPACE), {"generate", "perplexity"}]


def task_name(task: object) -> str:
    name = str(task).lower().replace("-", "_")
    if name not in TASKS:
        raise InputError(f"There is no task {task!r}; choose from {', '.join(TASKS)}")
    return name


def related(task: str, other: str) -> bool:
    """Whether asking for a default model for one is asking for the other too."""
    return task == other or any({task, other} <= kin for kin in _KIN)


def is_protein(text: str) -> bool:
    return bool(re.fullmatch(r"(?:[A-Z]|<mask>|\[MASK\]){20,}\*?", text.strip()))


def default_model(task: str, language: str | None, target: str | None = None, pictures: bool = False) -> str:
    if task == "segment":
        raise InputError("There is no default model for segment; make one with `mirada train segment`, and name it")
    if pictures and task not in FOR_PICTURES:
        raise InputError("Your own labels work only on text; a picture model gives the labels that it was trained on")
    if task == "detect" or pictures:
        return FOR_PICTURES[task]
    if task == "translate":
        return _translator(language, target)
    if task in ONE_SPACE and language not in FOR_TEXT[task]:
        return MULTILINGUAL_EMBEDDER
    if language not in FOR_TEXT[task]:
        raise InputError(
            f"There is no default model for {task} in the language {language!r}; "
            f"name a model, or set the language to one of {', '.join(FOR_TEXT[task])}"
        )
    return FOR_TEXT[task][language]


def example_model(task: str, pictures: bool) -> str:
    if task == "segment":
        return "a model made by `mirada train segment`"
    return default_model(task, "es" if task == "translate" else "en", "en", pictures and task in FOR_PICTURES)


def _translator(source: str | None, target: str | None) -> str:
    if target is None and source == "en":
        raise InputError("The text is in English; say which language to translate it into, with target")
    if source == target:
        raise InputError(f"The text seems to be in {source} already; if it isn't, say what it is in, with source")
    return T5 if source == "en" and target in T5_TARGETS else f"Helsinki-NLP/opus-mt-{source}-{target or 'en'}"
