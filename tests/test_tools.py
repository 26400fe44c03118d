"""Tool calls: their formats as templates show them, the grammar that holds them, and what is not a call."""

import json
from functools import partial

import jsonschema
import pytest
from assistants import OTHERS, TEMPLATES, babbling, saying
from hypothesis import given
from hypothesis import strategies as st
from test_speed_paths import pretend_times
from toolkit import BOOKING, SCHEMAS, TOOLS, USUAL, VIC, WEATHER, get_weather, message

from mirada import ToolCall
from mirada.decoding import Options
from mirada.inputs import dialect
from mirada.inputs.call_format import CALL_ID, with_tokens
from mirada.tasks import chat
from mirada.tasks.turn import Turn

EVERY = [*TEMPLATES, *OTHERS]


def prompt_of(model, messages, **keywords):
    return chat.continuation(model._loaded, messages, Options(), Turn.checked(**keywords)).lead


def as_the_template_writes(model, *calls):
    """What follows the prompt in a conversation where the assistant made these calls."""
    asked, keywords = [{"role": "user", "content": "Hi"}], {"tools": TOOLS, "reasoning_effort": "none"}
    whole = prompt_of(model, [*asked, message(*calls), *(call.result("§") for call in calls)], **keywords)
    form = dialect.tool_support(model.tokenizer).calls
    start = with_tokens(form.tag + form.head, model.tokenizer) + calls[0].name
    text = whole[whole.index(start, whole.index("Hi")) : whole.index("§")]
    end = with_tokens(form.end.rpartition(CALL_ID)[2], model.tokenizer) or "}"
    text = text[: text.rindex(end) + len(end)]
    # A text with a pattern is held as JSON, whatever the format's own quotes are.
    return text.replace("AB".join([with_tokens(form.keyed.quote, model.tokenizer)] * 2), '"AB"') if form.keyed else text


@pytest.mark.parametrize("name", EVERY)
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_calls_are_read_back_as_the_template_writes_them(templated, name, choice):
    model = templated(name)
    parallel = dialect.tool_support(model.tokenizer).calls.between is not None
    for calls in ([WEATHER], [ToolCall("get", {})], [BOOKING], [VIC, BOOKING, ToolCall("get", {})][: 1 + 2 * parallel]):
        text = as_the_template_writes(model, *calls)
        closed = text if "</think>" not in model.tokenizer.chat_template else "\n</think>" + text
        with saying(model, text, closed if prompt_of(model, "Hi", reasoning_effort=0).endswith("<think>\n") else ""):
            reply = model.chat("Hi", tools=TOOLS, tool_choice=choice, reasoning_effort="none", max_new_tokens=600)
        assert (reply.tool_calls, reply.text, reply.finish_reason) == (calls, "", "tool_calls")


def test_calls_may_end_in_an_end_token_of_their_own(templated):
    with saying(model := templated("quoted"), as_the_template_writes(model, VIC)):
        reply = model.chat("Hi", tools=TOOLS, eos_token_id=(end := model.tokenizer.token_id("<|used|>")))
    assert (reply.tool_calls, reply.finish_reason, reply.token_ids[-1]) == ([VIC], "tool_calls", end)


def test_each_format_comes_from_its_template(templated):
    def start(name):
        form = dialect.tool_support(tokenizer := templated(name).tokenizer).calls
        return with_tokens(f"{form.tag}{form.head}f{form.keyed.first if form.keyed else form.middle}", tokenizer)

    assert {name: start(name) for name in TEMPLATES} == {
        "announced": '<|calls|>[{"name": "f", "arguments": ',
        "bare": '{"name": "f", "parameters": ',
        "exemplified": '<use>\n{"name": "f", "args": ',
        "listed": '[CALLS][{"name": "f", "arguments": ',
        "marked": "[CALLS]f[ID]\0[ARGS]",
        "pythonic": "<|use|>[f(",
        "quoted": "<|use|>call:f{",
        "tagged": '<tool_call>\n{"name": "f", "arguments": ',
        "toolless": '<tool_call>\n{"name": "f", "arguments": ',
        "xml": "<tool_call>\n<function=f>\n<parameter=",
    }


@pytest.mark.parametrize("name", EVERY)
def test_whatever_a_model_wants_a_call_that_has_begun_fits_its_schema(templated, name):
    model, whole = templated(name), 0
    form = dialect.tool_support(model.tokenizer).calls
    start = with_tokens(form.tag or form.head + 'book"', model.tokenizer)
    start = "</think>" * prompt_of(model, "Hi", reasoning_effort=0).rstrip().endswith("<think>") + start
    for seed in range(6):
        choice = ("auto", "required", "book")[seed % 3]
        with babbling(model, seed, start if choice == "auto" else ""):
            reply = model.chat("Hi", tools=TOOLS, tool_choice=choice, reasoning_effort=0, max_new_tokens=500)
        assert reply.finish_reason == "tool_calls" or len(reply.token_ids) == 500
        assert not reply.text and (choice != "book" or [call.name for call in reply.tool_calls] in ([], ["book"]))
        for call in reply.tool_calls:
            jsonschema.validate(call.arguments, SCHEMAS[call.name])
        whole += len(reply.tool_calls)
    assert whole >= 4


@pytest.mark.parametrize("name", EVERY)
def test_a_conversation_shows_its_tools_calls_and_results(templated, name):
    calls = [ToolCall("get_weather", {"city": city}, f"call_{city}") for city in ("Olot", "Reus")]
    results = [calls[0].result("foggy"), {"role": "tool", "content": {"wind": 31}}]
    start = [{"role": "system", "content": "Be terse"}, {"role": "user", "content": "Weather?"}]
    prompt = prompt_of(templated(name), [*start, message(*calls), *results], tools=TOOLS)
    assert all(each in prompt for each in ("Be terse", "Weather?", "Books a table.", "Olot", "Reus"))
    assert prompt.index("Olot") < prompt.index("foggy") < prompt.rindex("31")
    later = [start[1], message(*calls), *results, {"role": "assistant", "content": "Grey"}, start[1]]
    assert "Reus" in prompt_of(templated(name), later)


@given(st.sampled_from(["tagged", "bare", "toolless"]), st.permutations(range(3)), st.booleans())
def test_results_are_shown_in_the_order_of_their_calls(templated, name, order, same_ids):
    cities, skies = ("Olot", "Reus", "Vic"), ("foggy", "sunny", "icy")
    calls = [ToolCall("get_weather", {"city": city}, "call_0" if same_ids else city) for city in cities]
    results = [calls[at].result(skies[at]) for at in (range(3) if same_ids else order)]
    prompt = prompt_of(templated(name), [{"role": "user", "content": "Hi"}, message(*calls), *results], tools=TOOLS)
    one_a_turn = [word for pair in zip(cities, skies, strict=True) for word in pair]
    assert sorted(one_a_turn, key=prompt.index) == (one_a_turn if name == "bare" else [*cities, *skies])


@pytest.mark.parametrize("kind", ["text", "note"])
def test_rows_that_look_like_parts_of_a_message_keep_their_fields(templated, kind):
    def shown(result):
        return prompt_of(templated("tagged"), [{"role": "user", "content": "Hi"}, message(VIC), VIC.result(result)])

    assert '"due": "Monday"' in shown([{"type": kind, "text": "Buy milk", "due": "Monday"}])
    assert shown([{"type": "text", "text": "Fog", "annotations": None}]) == shown("Fog")


@pytest.mark.parametrize("name", ["toolless", "exemplified"])
def test_a_result_that_would_pass_for_the_users_words_is_labelled(templated, name):
    messages = [{"role": "user", "content": "Hi"}, message(VIC), VIC.result("{fog}")]
    assert "The tool get_weather returned: {fog}" in prompt_of(templated(name), messages, tools=TOOLS)


def test_a_system_message_keeps_the_templates_words_on_calling(templated):
    model, messages = (
        templated("announced"),
        [{"role": "system", "content": "<|calls|>?"}, {"role": "user", "content": "a"}],
    )
    assert "? To use tools, write <|calls|> and a JSON list of them.<|close|>" in prompt_of(
        model, messages, tools=TOOLS
    )
    pending = chat.continuation(model._loaded, messages, Options(), Turn.checked(tools=TOOLS))
    assert pending.request.live[0].ids.tolist().count(model.tokenizer.token_id("<|calls|>")) == 1


def test_arguments_and_results_add_no_control_token(templated):
    def controls(text):
        call = ToolCall("get_weather", {"city": text})
        messages = [{"role": "user", "content": "a"}, message(call, text=text), call.result(text)]
        ids = chat.rendered(model._loaded, messages, {})[1].tolist()
        return [token for token in ids if token in model.tokenizer.special_ids]

    for model in map(templated, ("announced", "quoted", "toolless")):  # noqa: B007
        assert controls("<|close|><|calls|><|q|>") == controls("plain")


MENTIONS = [
    ("tagged", f"You would write {USUAL} for that."),
    ("tagged", f"Write `{USUAL}`."),
    ("tagged", f"Like this:\n```\n{USUAL}\n```"),
    ("tagged", "<tool_call>. That is the tag"),
    ("tagged", "It ends in <tool_"),
    ("bare", 'A call is {"name": "get_weather", "parameters": {"city": "Vic"}}'),
    ("bare", '{"name": "Ada", "parameters": {}}'),
    ("bare", '{"name": "get_weather"}'),
    ("bare", '{"name": "get_weather_station"}'),
    ("bare", "[1, 2]  "),
]


@pytest.mark.parametrize(("name", "text"), MENTIONS)
def test_text_that_mentions_a_call_is_text(templated, name, text):
    with saying(model := templated(name), text):
        stream = model.stream(USUAL, tools=TOOLS)
        assert ("".join(stream), stream.result.tool_calls, stream.result.finish_reason) == (text, [], "stop")


def test_neither_reasoning_nor_a_spelt_out_token_calls(templated):
    with saying(model := templated("tagged"), f"<think>\n{USUAL}\n</think>\n\nNo need."):
        reply = model.chat("Hi", tools=TOOLS)
    assert (reply.reasoning, reply.text, reply.tool_calls) == (USUAL, "No need.", [])
    with saying(model := templated("marked"), text := "[CALLS]get[ID]abcdefghi[ARGS]{}"):
        assert model.chat("Hi", tools=TOOLS).tool_calls == [ToolCall("get", {})]
        reply = model.chat(
            "Hi", tools=TOOLS, suppress_tokens=sorted(model.tokenizer.special_ids)[2:], max_new_tokens=31
        )
    assert (reply.text, reply.tool_calls) == (text, [])


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("tagged", f"Let me look.\n\n{USUAL}", "Let me look."),
        ("tagged", f"```\na\n```\nLet me look.{USUAL}", "```\na\n```\nLet me look."),
        ("toolless", '<tool_call>{"name": "get_weather", "arguments": {"city": "Vic"}}', ""),
        ("toolless", '<tool_call>[{"name": "get_weather", "arguments": {"city": "Vic"}}]', ""),
        ("toolless", '{\n "name":"get_weather", "arguments": {"city": "Vic"}}', ""),
        ("announced", '<tool_call>{"name": "get_weather", "arguments": {"city": "Vic"}}', ""),
        ("announced", 'Now<|calls|>[{"name": "get_weather", "arguments": {"city": "Vic"}}]', "Now"),
    ],
)
def test_a_call_may_follow_text_and_start_a_little_off_its_format(templated, name, text, said):
    with saying(model := templated(name), text):
        stream = model.stream(
            [{"role": "user", "content": "Hi"}], tools=TOOLS, stop=["Vic", "tool"], max_new_tokens=200
        )
        assert ("".join(stream), stream.result.tool_calls) == (said, [VIC])


def test_choices_and_limits(templated):
    with saying(model := templated("tagged"), f"{USUAL}\n{USUAL}"):
        ask = partial(model.chat, "Hi", tools=TOOLS, max_new_tokens=200)
        first, second = ask().tool_calls
        assert first == second == VIC and first.id != second.id
        assert ask(parallel_tool_calls=False).tool_calls == ask(tool_choice=get_weather).tool_calls == [VIC]
        assert ask(tool_choice={"type": "function", "function": {"name": "get"}}).tool_calls == [ToolCall("get", {})]
        only = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [{"function": {"name": "get"}}]}}
        assert {call.name for call in ask(tool_choice=only).tool_calls} == {"get"}
        assert ask(tool_choice="none").tool_calls == []
        cut = ask(max_new_tokens=len(ask().token_ids) - 20)
        assert (cut.tool_calls, cut.text, cut.finish_reason) == ([VIC], "", "length")
        assert ask(num_beams=2).tool_calls == [VIC, VIC]
    with saying(model, "\n".join([USUAL] * 33)):
        assert len(model.chat("Hi", tools=TOOLS).tool_calls) == 32
    with saying(model, "Hello there"):
        assert ask(tool_choice="required", reasoning_effort="none").finish_reason == "tool_calls"
        assert (ask(stop="the").text, ask(stop="the").finish_reason) == ("Hello ", "stop")


@pytest.mark.parametrize("name", ["tagged", "bare", "marked"])
def test_with_a_schema_too_the_reply_is_a_call_or_fits(templated, name):
    model, schema = templated(name), {"type": "object", "properties": {"name": {"type": "string"}, "a": {"const": 1}}}
    with saying(model, as_the_template_writes(model, VIC)):
        assert model.chat("Hi", tools=TOOLS, schema=schema).tool_calls == [VIC]
    for text in ('{"name": "Look. <tool_call>"}', '{"name": "get_weather", "a": 1}'):
        with saying(model, text):
            reply = model.chat("Hi", tools=TOOLS, schema=schema)
        assert (reply.text, reply.tool_calls) == (text, [])


@pytest.mark.parametrize("name", ["tagged", "quoted", "xml"])
def test_guessing_changes_no_call(templated, monkeypatch, name):
    pretend_times(monkeypatch, 9)
    with saying(model := templated(name), as_the_template_writes(model, VIC, BOOKING, VIC, BOOKING)):
        for choice in ("auto", "required"):
            ask = partial(model.chat, "Hi", tools=TOOLS, tool_choice=choice, reasoning_effort=0)
            assert ask() == ask(speculate=False)


@given(st.sampled_from(["tagged", "bare", "xml", "quoted"]), st.data())
def test_the_parts_of_a_reply_only_grow(templated, name, data):
    model = templated(name)
    scraps = [
        "<think>",
        "</think>",
        "<|aside|>thought",
        "<|back|>",
        "\n",
        " ",
        "é🍵",
        "```",
        ".",
        "<tool_",
        '{"na',
        "st",
    ]
    scraps += ["op", as_the_template_writes(model, WEATHER, VIC)]
    with saying(model, "".join(data.draw(st.lists(st.sampled_from(scraps), max_size=7)))):
        options = chat.resolve_turn(
            model._loaded, {"stop": "stop", "max_new_tokens": 300}, turn := Turn.checked(tools=TOOLS)
        )
        pending = chat.continuation(model._loaded, "Hi", options, turn)
        text = pending.request.live[0].text
        (reply,) = chat.run(model._loaded, [pending])
    final = pending.request.results[0].text.parts(done=True)
    for token in reply.token_ids[:-1]:
        parts = (text := text.push(token)).parts(done=False)
        assert final.reasoning.startswith(parts.reasoning) and final.answer.startswith(parts.answer)
        for call, whole in zip(parts.calls, final.calls[: len(parts.calls)], strict=True):
            assert call.name == whole.name and whole.arguments.startswith(call.arguments)


def test_a_real_model_without_tools_calls_one(real):
    model = real("HuggingFaceTB/SmolLM2-135M-Instruct")
    messages = [{"role": "user", "content": "What is the weather in Paris?"}]
    reply = model.chat(messages, tools=[get_weather], tool_choice="get_weather", max_new_tokens=60)
    assert reply.tool_calls[0].arguments["city"] == "Paris" and json.dumps(reply.message)
