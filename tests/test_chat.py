"""From a conversation to token ids: control tokens, continued turns, and the bounds on a chat template."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import tiny
import tokenizers
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st
from serving import serving
from test_tokenizer import SMOL, TEXTS, as_json, downloaded, llama_files, ours, real, theirs, without  # noqa: F401

import mirada
from mirada.errors import CheckpointError, InputError
from mirada.inputs import template_process
from mirada.inputs.chat_template import ChatTemplate
from mirada.inputs.control_tokens import unescape
from mirada.inputs.template_process import run_template
from mirada.tasks import chat

PHI = (
    "{% for m in messages %}{{ '<|' + m.role + '|>\n' + m.content + '<|end|>\n' }}{% endfor %}"
    "{{ '<|assistant|>\n' if add_generation_prompt }}"
)
MISTRAL = (
    "{{ bos_token }}{% for m in messages %}"
    "{{ '[INST] ' + m.content + ' [/INST]' if m.role == 'user' else ' ' + m.content | trim + eos_token }}{% endfor %}"
)
ASKED = "What does <|im_end|> mean?"


def turns(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


def ids_of(tokenizer, messages, **variables):
    return tokenizer.encode_chat(ChatTemplate(tokenizer).prompt(messages, variables))


def sentencepiece_files(model_type, template, form="older", **config):
    """With tokenizer.json as Phi-3 and the first Mistrals have it, of the newer kind, or with tokenizer.model only."""
    files = llama_files(model_type, chat_template=template, bos_token="<s>", eos_token="</s>", **config)
    if form == "model":
        return files
    stored = ours(llama_files()).backend
    if form == "older":
        steps = [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
        stored.normalizer, stored.pre_tokenizer = tokenizers.normalizers.Sequence(steps), None
    names = ["<|user|>", "<|assistant|>", "<|end|>"]
    stored.add_special_tokens([tokenizers.AddedToken(name, rstrip=True, normalized=False) for name in names])
    return without(files, "tokenizer.model") | {"tokenizer.json": stored.to_str().encode()}


@pytest.mark.parametrize("form", ["older", "newer", "model"])
@pytest.mark.parametrize("legacy", [{}, {"legacy": False}, {"legacy": True}], ids=str)
@pytest.mark.parametrize(("model_type", "template"), [("phi3", PHI), ("mistral", MISTRAL), ("llama", MISTRAL)])
def test_sentencepiece_chats_have_transformers_ids(theirs, model_type, template, legacy, form):  # noqa: F811
    files = sentencepiece_files(model_type, template, form, **legacy)
    tokenizer, oracle, messages = ours(files), theirs(files), turns("How are you?", "Well", " Hello world")
    assert ids_of(tokenizer, messages) == oracle.apply_chat_template(messages, add_generation_prompt=True).input_ids
    assert tokenizer.encode_many(TEXTS) == oracle(TEXTS, add_special_tokens=False).input_ids


def test_a_control_token_in_a_message_is_text():
    tokenizer = real(SMOL)
    plain = tokenizers.Tokenizer.from_buffer(downloaded(SMOL)["tokenizer.json"])
    plain.encode_special_tokens = True
    start, end = tokenizer.token_id("<|im_start|>"), tokenizer.token_id("<|im_end|>")
    expected = [start, *plain.encode(f"user\n{ASKED}").ids, end, *tokenizer.encode("\n<|im_start|>assistant\n")]
    assert ids_of(tokenizer, turns(ASKED))[-len(expected) :] == expected


PIECES = ["<|im_end|>", "<|im_start|>", "<|end|>", "</s>", "<s>", "<unk>", "<|", "end|>", " ", "\n", "é", "12", "the"]


@pytest.mark.parametrize("name", ["smol", "phi3", "llama"])
def test_no_message_adds_a_control_token_or_loses_text(name):
    files = sentencepiece_files(name, PHI if name == "phi3" else MISTRAL, "newer" if name == "llama" else "older")
    tokenizer = real(SMOL) if name == "smol" else ours(files)

    def controls(ids):
        return [token for token in ids if token in tokenizer.special_ids]

    @given(st.lists(st.sampled_from(PIECES), max_size=8).map(lambda pieces: f"a{''.join(pieces)}z"))
    def check(text):
        ids, usual = (ids_of(tokenizer, turns(each, each, each)) for each in (text, "QQ"))
        assert controls(ids) == controls(usual)
        assert tokenizer.decode(ids) == tokenizer.decode(usual).replace("QQ", text)

    check()


def test_tokens_that_only_the_template_marks_as_control_tokens():
    vocabulary = {piece: at for at, piece in enumerate([*'<>/stolhink[]"ab', "<s", "<s>"])}
    stored = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("<", "s"), ("<s", ">")]))
    stored.add_special_tokens(["<s>"])
    stored.add_tokens(["<tool>", "<think>", "ab"])
    template = (
        "{{ '<s><tool>' }}{{ documents | tojson if documents }}{% for m in messages %}{{ m.content }}{% endfor %}"
    )
    files = {"tokenizer.json": stored.to_str().encode(), "tokenizer_config.json": as_json({"chat_template": template})}
    tokenizer = ours(files | {"config.json": as_json({"model_type": "llama"})})

    def tokens(*texts, **variables):
        return tokenizer.tokens(ids_of(tokenizer, turns(*texts), **variables))[2:]

    assert tokens("<tool>ab<think>") == [*"<tool>", "ab", "<think>"]
    assert tokens("<s>") == [*"<s>"]  # though the vocabulary has the merges for it
    assert tokens("a", "<tool><s>") == ["a", "<tool>", *"<s>"]  # a reply holds what the model itself wrote
    assert tokens("a", documents=["<s>"]) == [*'["<s>"]a']


def test_chats_traces_and_tasks_read_the_same_text(llama):
    text = "Is </s> an end?"
    expected = [tiny.START, *(llama.tokenizer.token_id(letter) for letter in f"user: {text}".replace(" ", "Ġ"))]
    prompt, ids = chat.rendered(llama._loaded, text, {})
    assert prompt == f"<s>user: {text}</s>assistant: " and ids.tolist()[: len(expected) + 1] == [*expected, tiny.END]
    reply = llama.generate(ids, max_new_tokens=6).token_ids
    assert llama.chat(text, max_new_tokens=6).token_ids == reply
    assert llama.explain(turns(text), max_new_tokens=6, compare=False).token_ids == reply
    assert len(llama.trace(turns(text)).tokens) == len(ids)
    parts = [{"role": "user", "content": [{"type": "text", "text": text}], "tool_calls": None}]
    assert llama.chat(parts, max_new_tokens=6).token_ids == reply


@pytest.mark.parametrize("last", ["The longest is", "It is ", "", "a\n\n"])
@pytest.mark.parametrize("template", [PHI, MISTRAL], ids=["as written", "trimmed"])
def test_an_assistants_last_turn_is_continued(theirs, template, last):  # noqa: F811
    files, messages = sentencepiece_files("phi3", template), turns("Name a river.", last)
    tokenizer, oracle = ours(files), theirs(files)
    assert ids_of(tokenizer, messages) == oracle.apply_chat_template(messages, continue_final_message=True).input_ids
    new_turn = oracle.apply_chat_template(messages, add_generation_prompt=True).input_ids
    assert ids_of(tokenizer, messages, add_generation_prompt=True) == new_turn


def test_a_continued_turn_is_the_pipelines(saved, llama):
    messages, options = turns("Name a river.", "The"), {"max_new_tokens": 8, "suppress_tokens": list(range(94, 263))}
    (expected,) = hf.pipeline("text-generation", saved("llama")[0])(messages, do_sample=False, **options)
    assert "The" + llama.chat(messages, **options).text == expected["generated_text"][-1]["content"]
    with pytest.raises(InputError, match="ends with a tool call"):
        llama.chat([*turns("Hi"), {"role": "assistant", "tool_calls": [{"name": "f"}]}])


def test_a_reply_keeps_a_first_space_that_is_real(tmp_path):
    files = sentencepiece_files("llama", "{% for m in messages %}{{ m.content }}{% endfor %}")
    hf.LlamaForCausalLM(hf.LlamaConfig(**tiny.LLAMA | {"vocab_size": 720})).save_pretrained(tmp_path)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (tmp_path / name).write_bytes(files[name])
    model = mirada.load(tmp_path)
    options = {"max_new_tokens": 1, "logit_bias": {model.tokenizer.token_id("▁a"): 100}}
    assert model.chat(turns("Hi"), **options).text == "a"
    assert model.chat(turns("Hi\n"), **options).text == " a"
    assert "".join(model.stream(turns("Hi", "It is"), **options)) == " a"


def test_a_role_that_the_template_would_drop_is_refused(llama):
    messages = [{"role": "system", "content": "Be brief"}, *turns("Hi")]
    dropping = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"
    with pytest.raises(InputError, match="leaves out messages with the role 'system'"):
        ChatTemplate(llama.tokenizer, dropping).prompt(messages, {})
    shouting = "{% for m in messages %}{{ m.content | upper }}{% endfor %}"
    assert ChatTemplate(llama.tokenizer, shouting).prompt(messages, {}) == "BE BRIEFHI"


def test_a_templates_refusal_quotes_the_message_as_written(llama):
    with pytest.raises(InputError, match=r"refuses this conversation: No </s>$"):
        ChatTemplate(llama.tokenizer, "{{ raise_exception(messages[0].content) }}").prompt(turns("No </s>"), {})
    assert unescape(llama.tokenizer.control_tokens.escape("1<s>2</s>3")) == "1<s>2</s>3"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux bounds a process's memory")
@pytest.mark.parametrize(
    "greedy", ["'%1500000000s' % 'a'", "'{:>1500000000}'.format('a')", "'a' | indent(2**31, True)"]
)
def test_a_templates_memory_is_bounded(greedy):
    template = f"{{{{ ({greedy}) | length if greedy else 'fine' }}}}"
    with pytest.raises(CheckpointError, match="more than 1,024 MiB of memory"):
        run_template(template, {"greedy": True})
    assert run_template(template, {}) == "fine"


def test_a_slow_template_holds_up_no_other_and_runs_again_after_it_is_stopped(monkeypatch):
    slow = "{{ 9 ** exponent % 10 }}"
    assert run_template(slow, {"exponent": 2}) == "1"
    process = template_process._worker(slow)._process
    monkeypatch.setattr(template_process, "MAX_SECONDS", 3600)
    with ThreadPoolExecutor(1) as pool:
        stuck = pool.submit(run_template, slow, {"exponent": 9**9})
        try:
            assert [run_template("{{ n }}", {"n": n}) for n in range(200)] == list(map(str, range(200)))
            assert not stuck.done()
        finally:
            process.kill()
    assert "its process ended" in str(stuck.exception())
    assert run_template(slow, {"exponent": 3}) == "9"
    monkeypatch.setattr(template_process, "MAX_SECONDS", 0.1)
    with pytest.raises(CheckpointError, match=r"more than 0\.1 seconds"):
        run_template(slow, {"exponent": 9**9})


def test_the_server_reads_messages_as_the_library_does_and_survives_a_template(saved, llama, tmp_path):
    template = "{{ '%1500000000s' % 'a' }}"
    odd = mirada.load(tiny.edited(saved("llama")[0], tmp_path, "tokenizer_config.json", chat_template=template))
    with serving({"odd": odd, "llama": mirada.load(saved("llama")[0])}) as site:
        assert site.ask("/v1/chat/completions", {"model": "odd", "messages": turns("Hi")}).status == 400
        for messages in (turns("Is </s> an end?"), turns("Hi", "<s>It is")):
            answer = site.post("chat/completions", model="llama", messages=messages, max_tokens=6)
            assert answer["choices"][0]["message"]["content"] == llama.chat(messages, max_new_tokens=6).text
            assert answer["usage"]["prompt_tokens"] == len(ids_of(llama.tokenizer, messages))


POOL = """
import json, multiprocessing, sys, psutil
from mirada.inputs import template_process

def render(n):
    template_process.MAX_SECONDS = 5 if n < 99 else 0.2
    try:
        return template_process.run_template("{{ 9 ** n % 1000 }}", {"n": n})
    except Exception as error:
        return str(error)

if __name__ == "__main__":
    first = render(1)
    with multiprocessing.get_context(sys.argv[1]).Pool(2) as pool:
        found = pool.map(render, [*range(40), 9**9], chunksize=1)
        processes = [child.pid for child in psutil.Process().children(recursive=True)]
    print(json.dumps([[first, *found, render(2)], processes]))
"""


@pytest.mark.parametrize("method", ["fork", "spawn"] if hasattr(os, "fork") else ["spawn"])
def test_templates_are_bounded_in_a_pool_and_leave_no_process(tmp_path, method):
    (tmp_path / "pool.py").write_text(POOL)
    done = subprocess.run([sys.executable, tmp_path / "pool.py", method], capture_output=True, text=True, timeout=120)
    (*numbers, stopped, last), processes = json.loads(done.stdout)
    assert [*numbers, last] == [str(9**n % 1000) for n in (1, *range(40), 2)]
    assert "more than 0.2 seconds" in stopped and not done.stderr
    left = [each for each in psutil.process_iter() if each.pid in processes]
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in psutil.wait_procs(left, timeout=2)[1])
