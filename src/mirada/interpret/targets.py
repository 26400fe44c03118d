"""What is to be explained: which of a model's outputs, on which input."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mirada.errors import InputError
from mirada.inputs.pieces import readable
from mirada.inputs.tokenizer import Wrapped
from mirada.interpret import sites
from mirada.interpret.lens import Lens
from mirada.interpret.trace_input import TraceInput, continuation_ids, conversation_ids, side_of, spelt, trace_input
from mirada.tasks import answer, chat, classify, entities, generate
from mirada.tasks.encoding import encoder_input, pooled_rows
from mirada.tasks.loaded import LoadedModel
from mirada.tasks.logits import is_pair
from mirada.tasks.prompts import is_batch, prompt_ids
from mirada.tasks.results import Answer, Entity, Generation
from mirada.tasks.words import words_of

PREDICTIONS = {"objects": "finds objects", "span": "marks an answer", "patches": "labels pixels"}
EXPLAINED = ("next", "words", "sequence", "tokens", "span")  # what an attribution can be of
ANSWER_TOKENS = 64


class Target(NamedTuple):
    name: str
    picks: list[tuple[int, list[int]]]  # a row of the logits, and the outputs that count as this target there


@dataclass
class Question:
    about: TraceInput  # its output rows are the rows of the logits
    targets: list[Target]
    predicts: str
    independent: bool = False  # each output has a sigmoid of its own, or is a plain number
    written: int = 0  # how many of the last tokens of the input the model wrote itself

    def log_odds(self, logits: Tensor) -> list[Tensor]:
        """[..., row, output] -> for each target, [..., pick]. A probability near 1 hardly moves, but its odds do."""
        logits = logits.mT if self.predicts == "span" else logits  # the start, and the end, is a choice of a token

        def of(row: Tensor, outputs: list[int]) -> Tensor:
            own = row[..., outputs].logsumexp(-1)
            if self.independent:
                return own
            return own - row.index_fill(-1, torch.tensor(outputs, device=row.device), -torch.inf).logsumexp(-1)

        return [torch.stack([of(logits[..., row, :], some) for row, some in each.picks], -1) for each in self.targets]

    def measure(self, logits: Tensor) -> Tensor:
        """[..., target]"""
        return torch.stack([picks.sum(-1) for picks in self.log_odds(logits)], -1)


def check_predicts(model: LoadedModel, what: str, known: tuple[str, ...]) -> Lens:
    sites.require_blocks(model, what)
    if (lens := Lens(model)).predicts not in known:
        does = PREDICTIONS.get(lens.predicts, "has no output layer that chooses one")
        raise InputError(f"{what} needs a model that chooses a token or a label, and {model.name} {does}")
    return lens


def with_masks(model: LoadedModel, inputs: Any) -> Any:
    """Either spelling of the mask will do, as in `fill_mask`."""
    mask = isinstance(inputs, str) and "words" in model.heads and model.tokenizer.special.get("mask_token")
    return re.sub(r"\[MASK\]|<mask>", lambda _: str(mask), inputs) if mask else inputs


def prediction_rows(model: LoadedModel, lens: Lens, about: TraceInput, position: Any) -> list[int] | None:
    """The rows from which the head makes one prediction: by default, at the end or at the first mask."""
    side = list(about.sides.values())[-1]
    if lens.pools:
        if position is not None:
            raise InputError(f"{model.name} labels the whole input, so it takes no position")
        return pooled_rows(model, lens.head, next(iter(about.sides.values())).ids)
    if position is not None:
        return [sites.checked_index(position, len(side.tokens), "positions") % len(side.tokens)]
    if lens.predicts == "tokens":
        raise InputError(f"{model.name} labels each token, so give the position of one")
    return [len(side.tokens) - 1] if lens.predicts == "next" else _masks(model, side.ids)[:1]


def _masks(model: LoadedModel, ids: list[int]) -> list[int]:
    mask = model.tokenizer.special_id("mask_token")
    if not (places := [at for at, token in enumerate(ids) if token == mask]):
        raise InputError(f"The text has no {model.tokenizer.special.get('mask_token', 'mask')} to fill")
    return places


def question(model: LoadedModel, lens: Lens, inputs: Any, target: Any) -> Question:
    if is_batch(inputs, ids=not model.sees_images) and getattr(inputs, "ndim", 0) != 4:
        raise InputError("An attribution is of one input, and not of a list of them")
    texts = inputs if is_pair(inputs) else [inputs]
    if any(isinstance(text, str) and not text.strip() for text in texts):
        raise InputError("The text is empty")
    ask = {"next": _written, "words": _filled, "sequence": _labelled, "tokens": _entities, "span": _answer}
    return ask[lens.predicts](model, lens, inputs, target)


def _at_rows(about: TraceInput, rows: list[int] | None) -> TraceInput:
    about.encoder_input = about.encoder_input._replace(output_rows=rows)
    return about


def _best(model: LoadedModel, lens: Lens, about: TraceInput) -> np.ndarray:
    return next(lens.logits_of_runs(model.scheduler.encode([about.encoder_input]))).argmax(-1)


def _labelled(model: LoadedModel, lens: Lens, inputs: Any, target: Any) -> Question:
    about = trace_input(model, inputs, None)
    about = _at_rows(about, prediction_rows(model, lens, about, None))
    output = int(_best(model, lens, about)[0]) if target is None else lens.output(target)
    problem = model.checkpoint.config.get("problem_type")
    independent = len(model.labels) == 1 or problem in ("multi_label_classification", "regression")
    return Question(about, [Target(model.labels[output], [(0, [output])])], "sequence", independent)


def zero_shot(model: LoadedModel, lens: Lens, text: Any, target: Any, labels: Any, hypothesis: str) -> Question:
    """That the text entails the hypothesis about a label."""
    names = [each.label for each in classify.zero_shot(model, [text], labels, hypothesis, None, False)[0]]
    if not names:
        raise InputError("The text is empty")
    if target is not None and target not in names:
        raise InputError(f"target must be one of the labels, not {repr(target)[:60]}")
    found = _labelled(model, lens, (text, hypothesis.replace("{}", target or names[0])), classify.entailment(model))
    found.targets = [found.targets[0]._replace(name=target or names[0])]
    return found


def _filled(model: LoadedModel, lens: Lens, inputs: Any, target: Any) -> Question:
    about = trace_input(model, with_masks(model, inputs), None)
    about = _at_rows(about, _masks(model, about.sides["encoder"].ids))
    words = _best(model, lens, about).tolist()
    words = words if target is None else [lens.output(target)] * len(words)
    targets = [Target(name, [(row, [words[row]])]) for row, name in enumerate(lens.names(words))]
    return Question(about, targets, "words")


def _written(model: LoadedModel, lens: Lens, inputs: Any, target: Any) -> Question:
    options: dict[str, Any] = {"max_new_tokens": 1}
    if is_pair(inputs):  # a question and its text, as `answer` puts them to a model that writes
        request = (answer.T5_REQUEST if model.has_source else answer.CHAT_REQUEST).format(*inputs)
        inputs = request if model.has_source else [{"role": "user", "content": request}]
        options = {"max_new_tokens": ANSWER_TOKENS} | ({} if model.has_source else chat.turn_ends(model))
    conversation = conversation_ids(model, inputs)
    prompt = prompt_ids(model, inputs if conversation is None else conversation).tolist()
    if target is None:
        options |= {"do_sample": False, "num_beams": 1, "num_return_sequences": 1}
        target = _own_output(model, lens, prompt, options)
    written = _written_ids(model, lens, target)
    if model.has_source:
        about = trace_input(model, prompt, [*model.decoder_start, *written[:-1]])
    else:
        about = trace_input(model, [*prompt, *written[:-1]], None)
    side, names = list(about.sides.values())[-1], readable(spelt(model, written, model.has_source))
    first = len(side.tokens) - len(written)
    side.tokens[first + 1 :] = names[:-1]  # the last of these may share a character with the last target
    targets = [Target(name, [(row, [written[row]])]) for row, name in enumerate(names)]
    return Question(_at_rows(about, list(range(first, len(side.tokens)))), targets, "next", written=len(written) - 1)


def _own_output(model: LoadedModel, lens: Lens, prompt: list[int], options: dict[str, Any]) -> Any:
    """A language model's likeliest next token, or else all that the model writes."""
    if model.has_source and options["max_new_tokens"] == 1:
        options = options | {"max_new_tokens": ANSWER_TOKENS}
    elif options["max_new_tokens"] == 1:
        return int(_best(model, lens, _at_rows(trace_input(model, prompt, None), [len(prompt) - 1]))[0])
    return generate.generate(model, [prompt], options)[0]


def _written_ids(model: LoadedModel, lens: Lens, target: Any) -> list[int]:
    if isinstance(target, str):
        try:
            ids = [lens.output(target)]
        except InputError:
            ids = continuation_ids(model, target)
    elif isinstance(target, Generation):
        ids = target.token_ids
    else:
        ids = model.checked_ids(target if np.iterable(target) else [target], target=True).tolist()
    if not ids:
        raise InputError("The target has no tokens")
    return ids


def _of_wrapped(model: LoadedModel, wrapped: Wrapped) -> TraceInput:
    model.check_length(len(wrapped.ids), "The text")
    return TraceInput(encoder_input(model, wrapped.ids, wrapped.types), {"encoder": side_of(model, wrapped.ids)})


def _entities(model: LoadedModel, lens: Lens, text: Any, target: Any) -> Question:
    """That each word of an entity has one of its kind's tags."""
    if not isinstance(target, Entity | str | None):
        raise InputError(f"target must be an entity, its text or its label, not {repr(target)[:60]}")
    pieces = model.tokenizer.split(text)
    about = _of_wrapped(model, wrapped := model.tokenizer.wrap(pieces.ids))
    found = [target] if isinstance(target, Entity) else entities.entities(model, [text])[0]
    if not (chosen := [each for each in found if target is None or target in (each, each.text, each.label)]):
        raise InputError(f"{model.name} finds no entity {'in the text' if target is None else repr(target)[:60]}")
    words, kinds = words_of(text, pieces), [entities.parse_tag(label)[1] for label in model.labels]

    def of(entity: Entity) -> Target:
        tags = [tag for tag, kind in enumerate(kinds) if kind == entity.label]
        rows = [wrapped.first_start + each.first for each in words if each.start < entity.end > entity.start < each.end]
        if not (tags and rows):
            raise InputError(f"{entity.text!r} ({entity.label}) is no entity of this text and model")
        return Target(f"{entity.text} ({entity.label})", [(row, tags) for row in rows])

    return Question(about, list(map(of, chosen)), "tokens")


def _answer(model: LoadedModel, lens: Lens, inputs: Any, target: Any) -> Question:
    """That the answer starts and ends where it does. Of a long text, the model reads the window around it."""
    if not is_pair(inputs):
        raise InputError(f"{model.name} answers questions, so give a pair: (question, text)")
    (asked, context), best = inputs, answer.answer(model, [inputs], 1, {})[0]
    if target is None and not best:
        raise InputError("The text has no answer")
    span = best[0] if target is None else target
    start = span.start if isinstance(span, Answer) else context.find(span) if isinstance(span, str) else None
    text, pieces = str(getattr(span, "text", span)), model.tokenizer.split(context)
    if start is not None and start >= 0:
        inside = [at for at, (first, end) in enumerate(pieces.offsets) if end > start and first < start + len(text)]
    if start is None or start < 0 or not inside:
        raise InputError(f"target must be a part of the text, not {repr(text)[:60]}")
    ids = model.tokenizer.encode_many([asked])[0]
    room = min(model.context, answer.WINDOW) - model.tokenizer.overhead(pair=True) - len(ids)
    model.check_length(len(inside), "The target", room)
    first = max(0, min((inside[0] + inside[-1] + 1 - room) // 2, len(pieces.ids) - room))
    wrapped = model.tokenizer.wrap(ids, pieces.ids[first : first + room])
    picks = [(end, [wrapped.second_start + token - first]) for end, token in enumerate((inside[0], inside[-1]))]
    return Question(_of_wrapped(model, wrapped), [Target(text, picks)], "span")
