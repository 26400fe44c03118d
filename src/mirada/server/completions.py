"""Answering /v1/completions and /v1/chat/completions: the library's own jobs, stepped beside all others."""

import asyncio
import math
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from mirada.decoding import Branch, Options, Sampling, Search, TextStream
from mirada.decoding.likelihoods import Likelihood
from mirada.decoding.scoring import Scoring
from mirada.inputs.pieces import Spelling
from mirada.server import limits
from mirada.server.attending import Events
from mirada.server.choices import ChatForm, Choice, CompletionForm
from mirada.server.completion_fields import ChatRequest, Completing, CompletionRequest
from mirada.server.fields import check_amount
from mirada.server.refusals import Refusal
from mirada.server.served import Visit
from mirada.tasks import chat, generate
from mirada.tasks.loaded import Loaded

MANY_LIKELIHOODS = 64  # spelling out more would hold up the other streams


@dataclass
class Plan:
    form: CompletionForm
    searches: list[Search]
    choices: list[Choice]
    scorings: dict[Search, Scoring] = field(default_factory=dict)  # of the prompts, for an echo's log-probabilities


def completion_plan(model: Loaded, asked: CompletionRequest) -> Plan:
    if asked.echo and model.has_source:
        raise Refusal(f"{model.name} doesn't continue its prompt, so it can't echo it", field="echo")
    options, count = _options(asked, lambda chosen: generate.resolve(model, chosen))
    prompts = asked.prompts()
    check_amount(len(prompts) * count, limits.INPUTS, "prompts times n", "prompt")
    check_amount(sum(map(len, prompts)), limits.CHARACTERS, "characters", "prompt")
    jobs = [generate.new_job(model, prompt, options) for prompt in prompts]
    plan = _plan(model, asked, CompletionForm, jobs, count)
    for choice in plan.choices if asked.echo else ():
        choice.echo = jobs[choice.number // count].lead
    if asked.echo and asked.logprobs is not None:
        listed = sum(search.read for search in plan.searches) * (1 + asked.logprobs)
        check_amount(listed, limits.TOKENS, "log-probabilities for its prompts", "logprobs")
        plan.scorings = {search: _scoring(model, search, asked.logprobs) for search in plan.searches}
    return plan


def chat_plan(model: Loaded, asked: ChatRequest) -> Plan:
    options, count = _options(asked, lambda chosen: chat.resolve_turn(model, chosen))
    messages = [message.plain() for message in asked.messages]
    check_amount(sum(len(message["content"]) for message in messages), limits.CHARACTERS, "characters", "messages")
    return _plan(model, asked, ChatForm, [chat.new_job(model, messages, options, asked.chat_template_kwargs)], count)


def _options(asked: Completing, resolve: Callable[[dict[str, Any]], Options]) -> tuple[Options, int]:
    """And how many texts each prompt gets. Greedy texts are all alike, so one search serves for all."""
    chosen = asked.options()
    count = chosen.pop("num_return_sequences", 1)
    options = resolve(chosen | {"num_return_sequences": 1})
    if count > 1:
        chosen = chosen if options.num_beams > 1 else {"do_sample": True} | chosen
        if options.num_beams > 1 or resolve(chosen).do_sample:
            options = resolve(chosen | {"num_return_sequences": count})
    return options, count


def _plan(model: Loaded, asked: Completing, form: type[CompletionForm], jobs: list[generate.Job], count: int) -> Plan:
    searches, options = [job.search for job in jobs], jobs[0].search.options
    tokens = sum(each.prompt_length + each.width * (each.limit - each.prompt_length) for each in searches)
    check_amount(tokens, limits.TOKENS, "tokens, with all that max_tokens lets it write", "max_tokens")
    for search in searches if asked.likeliest is not None else ():
        if not isinstance(search, Sampling):
            raise Refusal("Beam search gives no logprobs; set num_beams to 1", field="logprobs")
        search.top = asked.likeliest
    choices = [
        Choice(number, searches[number // count], number % count % options.num_return_sequences)
        for number in range(len(searches) * count)
    ]
    spelling = None if asked.likeliest is None else Spelling(model.tokenizer)
    return Plan(form(spelling, options.eos_token_id), searches, choices)


def _scoring(model: Loaded, search: Search, top: int) -> Scoring:
    ids = (search.live or search.results)[0].ids
    first = Likelihood(int(ids[0]), math.nan, [], 0)  # nothing comes before it
    text = TextStream.after([], model.decode, ()).push(first.token)
    return Scoring(Branch(ids[:1], text, model.engine.start(), likelihoods=[first]), ids, top)


async def complete(visit: Visit, asked: Completing, planner: Callable[[Loaded, Any], Plan]) -> Any:
    plan = await visit.call(planner, visit.loaded, asked)
    if plan.scorings:  # first, so that the searches find their prompts cached
        await visit.decode(plan.scorings.values())
        for choice in plan.choices:
            choice.echoed = plan.scorings[choice.search].results[0].likelihoods
    head = {"id": f"{plan.form.prefix}-{secrets.token_hex(12)}", "created": int(time.time()), "model": visit.name}
    if asked.stream:
        return _events(visit, plan, head | {"object": plan.form.chunk}, asked.stream_options.include_usage)
    await visit.decode(plan.searches)
    return head | {"object": plan.form.whole, "choices": await _new(visit, plan, streamed=False), "usage": _usage(plan)}


async def _events(visit: Visit, plan: Plan, head: dict[str, Any], with_usage: bool) -> Events:
    head |= {"usage": None} if with_usage else {}
    moved = asyncio.Event()
    decoding = visit.decode(plan.searches, moved.set)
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
            choices = await _new(visit, plan, streamed=True, done=done)
        usage = [{**head, "choices": [], "usage": _usage(plan)}] if with_usage else []
        yield [{**head, "choices": [choice]} for choice in choices] + usage
    finally:
        if not decoding.cancel():
            decoding.exception()  # or asyncio logs that nobody saw it


async def _new(visit: Visit, plan: Plan, streamed: bool, done: bool = True) -> list[dict[str, Any]]:
    pieces = [piece for choice in plan.choices if (piece := choice.take(done))]
    if sum(len(piece.likelihoods) for piece in pieces) > MANY_LIKELIHOODS:
        return await visit.call(lambda: [plan.form.choice(piece, streamed) for piece in pieces])
    return [plan.form.choice(piece, streamed) for piece in pieces]


def _usage(plan: Plan) -> dict[str, Any]:
    prompt, written = sum(search.read for search in plan.searches), sum(choice.written for choice in plan.choices)
    cached = 0 if plan.scorings else sum(search.reused for search in plan.searches)
    totals = {"prompt_tokens": prompt, "completion_tokens": written, "total_tokens": prompt + written}
    return totals | {"prompt_tokens_details": {"cached_tokens": cached}}
