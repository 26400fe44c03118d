"""Translating, a sentence at a time, as translation models were trained. What lies between sentences is kept."""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from mirada.errors import InputError
from mirada.inputs import languages, markup
from mirada.inputs.markup import Verbatim
from mirada.inputs.tokenizer import checked_text
from mirada.inputs.unspellable import Span, unknown_id, unspellable
from mirada.tasks import generate, rewrite, stand_ins
from mirada.tasks.directions import direction, needs_source
from mirada.tasks.failures import all_or_raise, attempted, first_error, results_or_errors
from mirada.tasks.loaded import LoadedModel
from mirada.tasks.results import Generation
from mirada.tasks.sentence import Sentence

LONGEST_SENTENCE = 128  # tokens; past this, models start to leave clauses out
Write = Callable[[list[str]], list[Generation]]
Cores = list[re.Match[str] | None]  # the words in each run of a sentence, if it has any


def translate(
    model: LoadedModel, texts: list[Any], source: Any, target: Any, asked: Mapping[str, Any]
) -> list[Generation]:
    if source is None and needs_source(model):
        return _from_each_language(model, texts, target, asked)
    source, prefix, defaults, forced = direction(model, source, target)
    room = rewrite.room(model, prefix)
    if clash := next((name for name in forced if asked.get(name) is not None), None):
        raise InputError(f"In translate, target says which language to write; {clash} is for generate")

    def write(sentences: list[str]) -> list[Generation]:
        prompts, options = [prefix + sentence for sentence in sentences], {**asked, **forced}
        results = rewrite.write(model, prompts, options, defaults)
        return _reworded(model, prompts, results, options) if model.language_codes else results

    plans = [attempted(_plan, model, text, min(LONGEST_SENTENCE, room), source or "en") for text in texts]
    sentences = [sentence for plan in plans if not isinstance(plan, InputError) for sentence in plan[0]]
    translations = iter(_translated(model, sentences, write, room))

    def whole(sentences: list[Sentence], gaps: list[str]) -> Any:
        results = [next(translations) for _ in sentences]
        return first_error(results) or rewrite.joined(results, gaps)

    return all_or_raise([plan if isinstance(plan, InputError) else whole(*plan) for plan in plans])


def _reworded(
    model: LoadedModel, prompts: list[str], results: list[Generation], asked: Mapping[str, Any]
) -> list[Generation]:
    """M2M100 learnt to write <unk> for words that it has no id for, such as "perhaps". Denied that, it must reword."""
    unknown = unknown_id(model.tokenizer)
    if not (gapped := [place for place, result in enumerate(results) if unknown in result.token_ids]):
        return results
    banned = [*generate.resolve(model, asked).suppress_tokens, unknown]
    again = rewrite.write(model, [prompts[place] for place in gapped], {**asked, "suppress_tokens": banned}, {})
    better = dict(zip(gapped, again, strict=True))
    return [better.get(place, result) for place, result in enumerate(results)]


def _from_each_language(model: LoadedModel, texts: list[Any], target: Any, asked: Mapping[str, Any]) -> list[Any]:
    """A text in a language that the model lacks fails alone."""
    if target is not None:
        direction(model, None, target)  # a wrong target is no fault of any one text
    spoken, results = languages.detect([text if isinstance(text, str) else "" for text in texts]), dict[int, Any]()
    for language in dict.fromkeys(spoken):
        places = [place for place, each in enumerate(spoken) if each == language]
        if isinstance(error := attempted(direction, model, language, target), InputError):
            done = [InputError(f"{error}. If the text isn't in {languages.name(language)}, set source")] * len(places)
        else:
            done = results_or_errors(translate, model, [texts[place] for place in places], language, target, asked)
        results.update(zip(places, done, strict=True))
    return all_or_raise([results[place] for place in range(len(texts))])


def _plan(model: LoadedModel, text: Any, most: int, language: str) -> tuple[list[Sentence], list[str]]:
    """The sentences to translate, and the text before each and after the last."""
    found = markup.verbatim(checked_text(text))
    sentences, gaps, at, blanked = list[Sentence](), list[str](), 0, markup.blanked(text, found)
    for (start, end), _ in rewrite.fitting_sentences(model, blanked, most, language):
        piece = blanked[start:end]  # a long sentence may have been cut inside the blanks of its markup
        span = end - len(piece.lstrip()), start + len(piece.rstrip())
        if not piece.strip():
            continue
        start, end, inside = _with_markup(model, text, span, found)
        if (sentence := Sentence.read(model, text[start:end], inside)).is_worded:
            # Sentences may touch in the source's script, and must not in the target's.
            gaps.append(text[at:start] or " " * bool(sentences))
            sentences.append(sentence)
            at = end
    return sentences, [*gaps, text[at:]]


def _with_markup(model: LoadedModel, text: str, span: Span, found: list[Verbatim]) -> tuple[int, int, list[Verbatim]]:
    """A sentence's edges and its markup. Ornaments at its edges, such as emoji, need no stand-in and stay outside."""
    start, end = span
    inside = found[bisect_left(found, (start,)) : bisect_left(found, (end,))]
    inside = [each for each in inside if each.kind != "margin"]
    first, last = (inside[0].start, inside[-1].end) if inside else (end, start)
    end = max(end, last)
    opening, closing = re.match(r"\W*", text[start:first]), re.match(r"\W*", text[max(start, last) : end][::-1])
    assert opening and closing
    if lost := unspellable(model.tokenizer, opening[0]):
        start += len(opening[0]) - len(opening[0][lost[-1][1] :].lstrip())
    if lost := unspellable(model.tokenizer, tail := closing[0][::-1]):
        end -= len(tail) - len(tail[: lost[0][0]].rstrip())
    return start, max(start, end), [Verbatim(a - start, b - start, kind) for a, b, kind in inside]


def _translated(model: LoadedModel, sentences: list[Sentence], write: Write, room: int) -> list[Any]:
    """A result or an error for each. A sentence whose stand-ins don't all come back is tried again with others."""
    done: dict[int, Any] = {}
    for form in stand_ins.FORMS:
        tried = {}
        for number, sentence in enumerate(sentences):
            if number not in done and (names := _fitting_stand_ins(model, sentence, form, room)) is not None:
                tried[number] = names
        written = write([sentences[number].masked(names) for number, names in tried.items()])
        for (number, names), result in zip(tried.items(), written, strict=True):
            if restored := attempted(_restored, model, result, partial(sentences[number].restored, names=names)):
                done[number] = restored
        if len(done) == len(sentences):
            break
    cores = {number: _cores(sentence) for number, sentence in enumerate(sentences) if number not in done}
    pieces = iter(write([core[0] for some in cores.values() for core in some if core]) if cores else [])
    for number, some in cores.items():
        done[number] = attempted(_from_pieces, model, sentences[number], some, [next(pieces) for core in some if core])
    return [done[number] for number in range(len(sentences))]


def _fitting_stand_ins(model: LoadedModel, sentence: Sentence, form: str, room: int) -> list[str] | None:
    if not sentence.kept:
        return []
    names = stand_ins.stand_ins(model, [each.text for each in sentence.kept], str(sentence), form)
    return names if names and len(model.tokenizer.encode_many([sentence.masked(names)])[0]) <= room else None


def _restored(model: LoadedModel, result: Generation, restore: Callable[[str], str | None]) -> Generation | None:
    results = _whole(model, result)
    texts = [restore(each.text) for each in results]
    return None if texts[0] is None else stand_ins.with_texts(results, texts)


def _whole(model: LoadedModel, result: Generation) -> list[Generation]:
    results = stand_ins.spelt(model, result)
    if result.finish_reason == "stop" and not result.text.strip():
        raise InputError(f"{model.name} wrote nothing for one of the sentences; name another model")
    return results


def _cores(sentence: Sentence) -> Cores:
    """For the last resort, in which the model sees only the words between those that are kept, a run at a time."""
    return [re.search(r"\w(?:.*\S)?", run) if any(map(str.isalpha, run)) else None for run in sentence.runs]


def _from_pieces(model: LoadedModel, sentence: Sentence, cores: Cores, pieces: list[Generation]) -> Generation:
    results = [_whole(model, piece)[0] for piece in pieces]
    texts: Iterator[str] = (result.text.strip() for result in results)
    runs = [
        run[: core.start()] + next(texts) + run[core.end() :] if core else run
        for run, core in zip(sentence.runs, cores, strict=True)
    ]
    text = sentence.wrapped(runs, [each.text for each in sentence.kept])
    return stand_ins.with_texts([rewrite.joined(results, [""] * (len(results) + 1))], [text])
