"""Continuing prompts, whole or piece by piece."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import numpy as np
import torch

from mirada.decoding import BeamSearch, Branch, Loop, Options, Sampling, Search, TextStream
from mirada.decoding.search import State
from mirada.errors import InputError
from mirada.inputs.pieces import Spelling
from mirada.inputs.tokenizer import Tokenizer
from mirada.inputs.unspellable import check_spelling
from mirada.runtime.seat import Seat
from mirada.tasks.loaded import Loaded
from mirada.tasks.prompts import prompt_ids
from mirada.tasks.results import Generation

if TYPE_CHECKING:
    from mirada.decoding.schema import Grammars, Guide

_grammars: "WeakKeyDictionary[Tokenizer, Grammars]" = WeakKeyDictionary()


@dataclass
class Job:
    search: Search
    lead: str  # what `full_text` starts with

    def result(self) -> Generation:
        first, *others = map(self._generation, self.search.results)
        first.alternatives = others
        return first

    def _generation(self, branch: Branch) -> Generation:
        text, new = branch.text.final(), branch.ids[self.search.prompt_length :].tolist()
        assert branch.finish_reason
        return Generation(text, new, self.lead + text, branch.finish_reason, branch.score)


def resolve(model: Loaded, asked: Mapping[str, Any], defaults: Mapping[str, Any] = {}) -> Options:
    return Options.resolve(asked, {**model.generation_settings, **defaults}, model.engine.vocabulary)


def new_search(model: Loaded, ids: np.ndarray, options: Options, text: TextStream, state: State) -> Search:
    if options.stop and not model.has_tokenizer:
        raise InputError(f"{model.name} has no tokenizer, so it can't stop at a text")
    seed = options.seed
    if seed is None:  # one draw for each prompt, so that a batch equals the same calls in a row
        seed = int(torch.randint(2**62, (), device="cpu")) if options.do_sample else 0
    kind = BeamSearch if options.num_beams > 1 else Sampling
    search = kind(Branch(ids, text, state), options, options.limit(len(ids), model.context), seed)
    try:
        search.guide = _guide(model, options, search.width) if options.schema else None
    except InputError:
        search.close()
        raise
    return search


def _guide(model: Loaded, options: Options, width: int) -> "Guide":
    from mirada.decoding.schema import Grammars, Guide

    if not model.has_tokenizer:
        raise InputError(f"{model.name} has no tokenizer, so it can't follow a schema")
    if model.tokenizer not in _grammars:
        spelling = Spelling(model.tokenizer)
        _grammars[model.tokenizer] = Grammars(spelling.of_output(model.engine.vocabulary), not spelling.byte_level)
    return Guide(_grammars[model.tokenizer].compiled(options.schema), options.eos_token_id, width)


def run(model: Loaded, jobs: list[Job]) -> list[Generation]:
    searches = [job.search for job in jobs]
    if isinstance(model.engine, Seat):
        model.engine.decode(searches).result()
    else:
        with Loop(model.engine, searches, model.engine.speculation) as loop:
            loop.finish()
    return [job.result() for job in jobs]


class Stream(Iterator[str]):
    """The pieces of one generation's text. Once they have run out, `result` holds the whole `Generation`."""

    def __init__(self, model: Loaded, job: Job) -> None:
        if job.search.options.num_return_sequences > 1:
            raise InputError("A stream is one text; for num_return_sequences, use generate")
        self.lead = job.lead  # the text that the pieces continue
        self._job, self._pieces = job, _pieces(model, job)

    def __next__(self) -> str:
        return next(self._pieces)

    @property
    def result(self) -> Generation | None:
        search = self._job.search
        return self._job.result() if not search.live and search.results and search.results[0].finish_reason else None

    def close(self) -> None:
        """Stop early and free the cache. Dropping the stream does the same."""
        self._pieces.close()
        self._job.search.close()

    def __del__(self) -> None:
        if hasattr(self, "_job"):
            self.close()


def _pieces(model: Loaded, job: Job) -> Any:
    search, sent = job.search, 0
    with Loop(model.engine, [search], model.engine.speculation) as loop:
        while loop.step():
            # Which beam wins is known only at the end.
            text = search.live[0].text.settled() if search.live and isinstance(search, Sampling) else ""
            if len(text) > sent:
                yield text[sent:]
                sent = len(text)
    if rest := job.result().text[sent:]:
        yield rest


def generate(
    model: Loaded, prompts: list[Any], asked: Mapping[str, Any], defaults: Mapping[str, Any] = {}
) -> list[Generation]:
    options = resolve(model, asked, defaults)
    return run(model, [new_job(model, prompt, options) for prompt in prompts])


def stream(model: Loaded, prompt: Any, asked: Mapping[str, Any]) -> Stream:
    return Stream(model, new_job(model, prompt, resolve(model, asked)))


def new_job(model: Loaded, prompt: Any, options: Options) -> Job:
    ids = prompt_ids(model, prompt)
    if isinstance(prompt, str):
        check_spelling(model.tokenizer, prompt, model.name, "reword the prompt, or name another model")
    if model.has_source:
        text = TextStream.after([], model.decode, options.stop)
        search = new_search(model, model.decoder_start, options, text, model.engine.start(source=ids))
        search.source = ids
        if isinstance(search, Sampling):
            search.quotable = ids[ids < model.engine.vocabulary]
        return Job(search, "")
    text = TextStream.after(ids.tolist(), model.decode, options.stop)
    lead = prompt if isinstance(prompt, str) else model.decode(ids.tolist()).rstrip("\ufffd")
    return Job(new_search(model, ids, options, text, model.engine.start()), lead)
