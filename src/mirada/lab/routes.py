"""One route for each group of views. Each answers with the sections that a saved page would hold."""

import base64
import binascii
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Annotated, Any

from fastapi import FastAPI
from fastapi.responses import HTMLResponse, JSONResponse
from pydantic import BaseModel, Field

from mirada import views
from mirada.decoding.options import SAMPLING, Options
from mirada.errors import InputError, MiradaError
from mirada.interpret.choices import layer_numbers
from mirada.interpret.explanation import Explanation
from mirada.model import Model
from mirada.server import TokenAccess, new_application
from mirada.views import page
from mirada.views.token_splits import MOST_TOKENIZERS

MODELS = [
    "openai-community/gpt2",
    "distilbert/distilgpt2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "Qwen/Qwen2.5-0.5B",  # those above write only English
    "BSC-LT/salamandra-2b",
    "google-bert/bert-base-uncased",
    "google-bert/bert-base-multilingual-cased",
    "FacebookAI/xlm-roberta-base",
    "google-t5/t5-small",
    "Helsinki-NLP/opus-mt-es-en",
    "Helsinki-NLP/opus-mt-ca-en",
    "google/vit-base-patch16-224",
    "facebook/dinov2-small",
    "facebook/detr-resnet-50",
]
TOKENIZERS = ("openai-community/gpt2", "google-bert/bert-base-multilingual-cased", "FacebookAI/xlm-roberta-base")
LARGEST_REQUEST = 17_000_000  # a picture of 12 MB, in base64
GREEDY = {"num_beams": 1, "do_sample": False}
PAGE_HEADERS = {"Content-Security-Policy": "frame-ancestors 'none'", "Cache-Control": "no-store"}

Name = Annotated[str, Field(min_length=1, max_length=1000)]


class OfModel(BaseModel):
    model: Name


class OfTrace(OfModel):
    text: str = ""
    target: str = ""
    picture: str | None = None  # the file itself: the lab never opens a picture by its path
    layers: str = ""
    off: list[tuple[str, int, int]] = []


class OfDecoding(OfModel):
    text: str
    options: dict[str, int | float]


class OfTokens(BaseModel):
    text: str
    tokenizers: Annotated[list[Name], Field(min_length=1, max_length=MOST_TOKENIZERS)]


class Bench:
    """Holds one model at a time, and lends it to one request at a time."""

    def __init__(self, load: Callable[[str], Model]) -> None:
        self._load, self._lock, self._loaded = load, threading.Lock(), dict[str, Model]()

    @contextmanager
    def using(self, name: str) -> Iterator[Model]:
        with self._lock:
            if name not in self._loaded:
                self._loaded.clear()
                self._loaded[name] = self._load(name)
            yield self._loaded[name]


def lab_application(
    load: Callable[[str], Model],
    access: TokenAccess,
    first: str,
    language: str | None = None,
    tokenizers: tuple[str, ...] = TOKENIZERS,
) -> FastAPI:
    app, bench = new_application(LARGEST_REQUEST, access), Bench(load)
    html = page.build(
        "", {}, {"tab": "overview"}, language, {"model": first, "models": MODELS, "tokenizers": tokenizers}
    )

    @app.get("/")
    def lab_page() -> HTMLResponse:
        return HTMLResponse(html, headers=PAGE_HEADERS)

    @app.post("/api/model")
    def of_model(asked: OfModel) -> JSONResponse:
        with bench.using(asked.model) as model:
            recurrent = "cell" in model.info()  # so it has no position vectors
            return _answer(model.diagram() if recurrent else model.positions() + model.diagram(), facts=_facts(model))

    @app.post("/api/trace")
    def of_trace(asked: OfTrace) -> JSONResponse:
        layers = layer_numbers(asked.layers) if asked.layers.strip() else None
        with bench.using(asked.model) as model:
            subject = asked.text if "context" in model.info() else _decoded(asked.picture)
            return _answer(model.trace(subject, asked.target or None, layers=layers, off=asked.off))

    @lru_cache(16)  # a sampling slider leaves the greedy run and the beams as they were
    def explained(name: str, text: str, **options: Any) -> Explanation:
        with bench.using(name) as model:
            return model.explain(text, compare=False, **options)

    @app.post("/api/decoding")
    def of_decoding(asked: OfDecoding) -> JSONResponse:
        options = Options.check(asked.options)
        unsampled = {name: value for name, value in options.items() if name not in (*SAMPLING, "seed")}
        choices = options | {"num_beams": 1}, unsampled | GREEDY, unsampled | {"do_sample": False}
        first, *others = (explained(asked.model, asked.text, **each) for each in choices)
        return _answer(Explanation(first.title, first.prompt, [each.runs[0] for each in (first, *others)]))

    @app.post("/api/tokens")
    def of_tokens(asked: OfTokens) -> JSONResponse:
        """One tokenizer that can't be downloaded doesn't hide the others."""
        own, *others = dict.fromkeys(asked.tokenizers)
        section, errors = views.tokens(asked.text, own).sections()["tokens"], []
        for name in others:
            try:
                section["splits"] += views.tokens(asked.text, name).sections()["tokens"]["splits"]
            except MiradaError as error:
                errors.append(str(error))
        return JSONResponse({"sections": {"tokens": section | {"errors": errors}}})

    return app


def _answer(view: views.View, **more: Any) -> JSONResponse:
    return JSONResponse({"sections": view.sections(), **more})


def _decoded(picture: str | None) -> bytes:
    try:
        return base64.b64decode(picture or "", validate=True)
    except (binascii.Error, ValueError):
        raise InputError("The picture must be a file's bytes in base64") from None


def _facts(model: Model) -> dict[str, Any]:
    """What the panel offers for this model."""
    info = model.info()
    tasks, pictures = set(info["tasks"]), "context" not in info
    generates = "generate" in tasks
    has_source = generates and info["kind"] == "encoder-decoder"
    predicts = generates or "fill_mask" in tasks or len(info.get("labels", ())) > 1
    tabs = ["overview", "head", "steps", *([] if "cell" in info else ["positions"]), "diagram"]
    tabs += ["picture"] if pictures else ["tokens", "merges"]
    tabs += ["layers"] * predicts + ["alignment"] * has_source + ["candidates", "beams", "compare"] * generates
    mask = model.tokenizer.special.get("mask_token") if "fill_mask" in tasks else None
    example = (
        "instruct"
        if info["model_type"] == "t5"
        else "mask"
        if mask
        else "continue"
        if "perplexity" in tasks
        else "read"
    )
    facts = {"name": model.name, "tabs": tabs, "pictures": pictures, "generates": generates, "has_source": has_source}
    return facts | {"mask": mask, "example": None if pictures else example}
