"""Answering /v1/completions and /v1/chat/completions: the library's own requests, stepped beside all others."""

import asyncio
import math
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mirada.decoding import Options, Request, Sampling, TextStream
from mirada.decoding.logprobs import Logprob
from mirada.engine.scoring import Scoring
from mirada.inputs.pieces import Spelling
from mirada.server import limits
from mirada.server.choices import ChatForm, Choice, CompletionForm
from mirada.server.completion_fields import ChatRequest, Completing, CompletionRequest
from mirada.server.event_stream import Events
from mirada.server.fields import check_amount
from mirada.server.refusals import Refusal
from mirada.server.served import EngineClient
from mirada.tasks import chat, generate
from mirada.tasks.loaded import LoadedModel

MANY_LOGPROBS = 64  # spelling out more would hold up the other streams


@dataclass
class Plan:
    form: CompletionForm
    requests: list[Request]
    choices: list[Choice]
    scorings: list[Scoring] = field(default_factory=list)  # of the prompts, for an echo's log-probabilities


def completion_plan(model: LoadedModel, asked: CompletionRequest) -> Plan:
    if asked.echo and model.has_source:
        raise Refusal(f"{model.name} doesn't continue its prompt, so it can't echo it", field="echo")
    options, count = _options(asked, lambda chosen: generate.resolve(model, chosen))
    prompts = asked.prompts()
    check_amount(len(prompts) * count, limits.INPUTS, "prompts times n", "prompt")
    check_amount(sum(map(len, prompts)), limits.CHARACTERS, "characters", "prompt")
    pending = [generate.continuation(model, prompt, options) for prompt in prompts]
    plan = _plan(model, asked, CompletionForm, pending, count)
    for choice in plan.choices if asked.echo else ():
        choice.echo = pending[choice.number // count].lead
    if asked.echo and asked.logprobs is not None:
        listed = sum(request.prompt_tokens for request in plan.requests) * (1 + asked.logprobs)
        check_amount(listed, limits.TOKENS, "log-probabilities for its prompts", "logprobs")
        echoed = {request: list[Logprob]() for request in plan.requests}
        plan.scorings = [
            each for request in echoed for each in _scoring(model, request, asked.logprobs, echoed[request])
        ]
        for choice in plan.choices:
            choice.echoed = echoed[choice.request]
    return plan


def chat_plan(model: LoadedModel, asked: ChatRequest) -> Plan:
    options, count = _options(asked, lambda chosen: chat.resolve_turn(model, chosen))
    messages = [message.plain() for message in asked.messages]
    check_amount(sum(len(message["content"]) for message in messages), limits.CHARACTERS, "characters", "messages")
    return _plan(
        model, asked, ChatForm, [chat.continuation(model, messages, options, asked.chat_template_kwargs)], count
    )


def _options(asked: Completing, resolve: Callable[[dict[str, Any]], Options]) -> tuple[Options, int]:
    """And how many texts each prompt gets. Greedy texts are all alike, so one request serves for all."""
    chosen = asked.options()
    count = chosen.pop("num_return_sequences", 1)
    options = resolve(chosen | {"num_return_sequences": 1})
    if count > 1:
        chosen = chosen if options.num_beams > 1 else {"do_sample": True} | chosen
        if options.num_beams > 1 or resolve(chosen).do_sample:
            options = resolve(chosen | {"num_return_sequences": count})
    return options, count


def _plan(
    model: LoadedModel, asked: Completing, form: type[CompletionForm], pending: list[generate.Continuation], count: int
) -> Plan:
    requests, options = [each.request for each in pending], pending[0].request.options
    tokens = sum(each.prompt_length + each.width * (each.limit - each.prompt_length) for each in requests)
    check_amount(tokens, limits.TOKENS, "tokens, with all that max_tokens lets it write", "max_tokens")
    for request in requests if asked.top_logprob_count is not None else ():
        if not isinstance(request, Sampling):
            raise Refusal("Beam search gives no logprobs; set num_beams to 1", field="logprobs")
        request.top_logprobs = asked.top_logprob_count
    choices = [
        Choice(number, requests[number // count], number % count % options.num_return_sequences)
        for number in range(len(requests) * count)
    ]
    spelling = None if asked.top_logprob_count is None else Spelling(model.tokenizer)
    return Plan(form(spelling, options.eos_token_id), requests, choices)


def _scoring(model: LoadedModel, request: Request, top: int, found: list[Logprob]) -> list[Scoring]:
    """It fills `found` for each token of the prompt. The first has no logprob, so one token needs no scoring."""
    ids = (request.live or request.results)[0].ids
    text = TextStream.after([], model.decode, ()).push(int(ids[0]))
    found.append(Logprob(int(ids[0]), math.nan, [], 0))

    def note(position: int, logits: np.ndarray, normalisers: np.ndarray) -> None:
        nonlocal text
        for token, row, normaliser in zip(ids[position + 1 :].tolist(), logits, normalisers.tolist(), strict=False):
            found.append(Logprob.of(token, row, normaliser, top, len(text.text)))
            text = text.push(token)

    return [Scoring(ids[:-1], 0, note)] if len(ids) > 1 else []


async def complete(client: EngineClient, asked: Completing, planner: Callable[[LoadedModel, Any], Plan]) -> Any:
    plan = await client.call(planner, client.loaded, asked)
    if plan.scorings:  # first, so that the requests find their prompts cached
        await client.call(client.loaded.scheduler.generate, plan.scorings)
    head = {"id": f"{plan.form.prefix}-{secrets.token_hex(12)}", "created": int(time.time()), "model": client.name}
    if asked.stream:
        return _events(client, plan, head | {"object": plan.form.chunk}, asked.stream_options.include_usage)
    await client.call(client.loaded.scheduler.generate, plan.requests)
    return head | {"object": plan.form.whole, "choices": await _new(plan, streamed=False), "usage": _usage(plan)}


async def _events(client: EngineClient, plan: Plan, head: dict[str, Any], with_usage: bool) -> Events:
    head |= {"usage": None} if with_usage else {}
    moved = asyncio.Event()
    decoding = client.call(client.loaded.scheduler.generate, plan.requests, moved.set)
    decoding.add_done_callback(lambda _: moved.set())
    try:
        choices = [each for choice in plan.choices for each in plan.form.opening(choice.number)]
        done = False
        while not done:
            if choices:
                yield [{**head, "choices": [choice]} for choice in choices]
            await moved.wait()
            moved.clear()
            if done := decoding.done():
                decoding.result()
            choices = await _new(plan, streamed=True, done=done)
        usage = [{**head, "choices": [], "usage": _usage(plan)}] if with_usage else []
        yield [{**head, "choices": [choice]} for choice in choices] + usage
    finally:
        if not decoding.cancel():
            decoding.exception()  # or asyncio logs that nobody saw it


async def _new(plan: Plan, streamed: bool, done: bool = True) -> list[dict[str, Any]]:
    pieces = [piece for choice in plan.choices if (piece := choice.take(done))]
    if sum(len(piece.logprobs) for piece in pieces) > MANY_LOGPROBS:
        return await asyncio.to_thread(lambda: [plan.form.choice(piece, streamed) for piece in pieces])
    return [plan.form.choice(piece, streamed) for piece in pieces]


def _usage(plan: Plan) -> dict[str, Any]:
    prompt, written = (
        sum(request.prompt_tokens for request in plan.requests),
        sum(choice.written for choice in plan.choices),
    )
    cached = 0 if plan.scorings else sum(request.cached_tokens for request in plan.requests)
    totals = {"prompt_tokens": prompt, "completion_tokens": written, "total_tokens": prompt + written}
    return totals | {"prompt_tokens_details": {"cached_tokens": cached}}
