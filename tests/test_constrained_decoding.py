"""The options that OpenAI's API adds to transformers': penalties, biases, and a JSON schema."""

import json
from collections import Counter

import jsonschema
import numpy as np
import pytest
import sentencepiece
import tiny
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st
from test_speed_paths import pretend_times
from tiny import END, random_ids, reference_logits

import mirada
from mirada.cli import run

WORD = {"type": "string", "maxLength": 4}
SCHEMAS = [
    {"enum": ["té", "🍵", 12, 123, None]},
    {"type": "integer", "minimum": -5, "maximum": 300},
    {"type": "array", "items": {"enum": ["again", "against"]}, "minItems": 6, "maxItems": 8},
    {
        "type": "object",
        "properties": {"name": WORD, "pets": {"type": "array", "items": {"$ref": "#/$defs/pet"}, "maxItems": 2}},
        "required": ["name", "pets"],
        "additionalProperties": False,
        "$defs": {"pet": {"anyOf": [{"type": "boolean"}, {"type": "string", "pattern": "^[a-c]{2}$"}]}},
    },
]
STRATEGIES = [{}, {"temperature": 2, "num_return_sequences": 5}, {"num_beams": 4, "num_return_sequences": 3}]
STRATEGIES += [{"num_beams": 3, "top_k": 9}, {"eos_token_id": []}]


@pytest.fixture(scope="module")
def writers(saved, llama, tmp_path_factory):
    """With a token for each byte, with SentencePiece's words and bytes, and with a forced first token."""
    folder = tmp_path_factory.mktemp("pieces")
    hf.LlamaForCausalLM(hf.LlamaConfig(**tiny.LLAMA | {"vocab_size": 450, "eos_token_id": 1})).save_pretrained(folder)
    lines, options = map(json.dumps, SCHEMAS), {"bos_id": 0, "eos_id": 1, "unk_id": 2, "minloglevel": 2}
    with (folder / "tokenizer.model").open("wb") as file:
        options |= {"model_type": "bpe", "byte_fallback": True, "vocab_size": 440, "num_threads": 1}
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=lines, model_writer=file, **options)
    bart = tiny.edited(
        saved("bart")[0], tmp_path_factory.mktemp("bart"), "generation_config.json", forced_bos_token_id=256
    )
    return {"bytes": llama, "pieces": mirada.load(folder), "bart": mirada.load(bart)}


def test_penalties_and_biases_follow_openais_formula(saved, llama):
    prompt, written, biases = random_ids(12), [], {7: 2.5, "90": 1.5, END: -100}
    for _ in range(40):
        scores = reference_logits(saved("llama")[1], prompt + written)[-1]
        for token, amount in biases.items():
            scores[int(token)] += amount
        for token, count in Counter(written).items():
            scores[token] -= -1.5 + 0.4 * count
        written.append(int(np.argmax(scores)))
    options = {"max_new_tokens": 40, "presence_penalty": -1.5, "frequency_penalty": 0.4, "logit_bias": biases}
    assert llama.generate(prompt, **options).token_ids == written != llama.generate(prompt, max_new_tokens=40).token_ids


def test_a_bias_acts_on_beams_as_transformers_sequence_bias_does(saved, llama):
    prompt, options = random_ids(5), {"max_new_tokens": 9, "num_beams": 3}
    expected = saved("llama")[1].generate(torch.tensor([prompt]), sequence_bias=[[[7], 2.0], [[9], 2.5]], **options)
    assert llama.generate(prompt, logit_bias={7: 2, 9: 2.5}, **options).token_ids == expected[0, 5:].tolist()


@pytest.mark.parametrize("name", ["bytes", "pieces", "bart"])
@given(st.sampled_from(SCHEMAS), st.sampled_from(STRATEGIES), st.integers(0, 99))
def test_every_result_fits_its_schema(writers, name, schema, strategy, seed):
    best = writers[name].generate(f"a {seed}", schema=schema, seed=seed, **strategy)
    for result in (best, *best.alternatives):
        assert result.finish_reason == "stop"
        jsonschema.validate(json.loads(result.text), schema)


@pytest.mark.parametrize("name", ["bytes", "pieces"])
@pytest.mark.parametrize("draft", [0.1, 9])
@pytest.mark.parametrize("sampling", [{}, {"temperature": 1, "seed": 1}])
def test_guessing_changes_nothing(writers, monkeypatch, name, draft, sampling):
    pretend_times(monkeypatch, draft)
    steering = {"max_new_tokens": 99, "presence_penalty": -1, "frequency_penalty": 0.2, "logit_bias": {70: 2}}
    for options in [steering, *({"schema": schema} for schema in SCHEMAS), {"schema": SCHEMAS[2], **steering}]:
        prompt = '["again", "again"] ["against"]'
        expected = writers[name].generate(prompt, speculate=False, **options, **sampling)
        assert writers[name].generate(prompt, **options, **sampling) == expected
        assert "".join(writers[name].stream(prompt, **options, **sampling)) == expected.text


def test_a_schema_in_a_chat_an_explanation_and_at_the_length_limit(llama):
    assert json.loads(llama.chat("Hi", schema='{"const": [1]}').text) == [1]
    cut = llama.generate("a", schema=SCHEMAS[3], max_new_tokens=4)
    assert (cut.text, cut.finish_reason) == ('{"na', "length")
    (steps,) = (run.steps for run in llama.explain("a", schema={"const": 7}, compare=False).runs)
    assert steps[0].cuts[0].left == 1


@pytest.mark.parametrize(
    "option",
    [
        {"presence_penalty": 3},
        {"frequency_penalty": "1"},
        {"logit_bias": {263: 1}},
        {"logit_bias": {"a": 1}},
        {"logit_bias": {1: float("nan")}},
        {"schema": "{"},
        {"schema": [1]},
        {"schema": {"enum": ["x" * 100_000]}},
        {"schema": {"type": "kettle"}},
        {"schema": {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}},
        {"schema": {"$ref": "#/$defs/missing"}},
        {"schema": {"$ref": "#"}},
        {"schema": {"$ref": "#/$defs/0", "$defs": {n: {"$ref": f"#/$defs/{n + 1}"} for n in range(2900)}}},
        {"schema": {"type": "integer", "minimum": 2, "maximum": 1}},
    ],
    ids=lambda option: str(option)[:50],
)
def test_a_bad_value_is_named(llama, option):
    with pytest.raises(mirada.InputError, match=next(iter(option))):
        llama.generate("a", **option)


def test_a_vocabulary_that_cannot_spell_the_schema_is_refused(saved):
    with pytest.raises(mirada.InputError, match="schema"):
        mirada.load(saved("marian")[0]).generate("a", schema={"type": "object"})


def test_a_checkpoints_own_penalties_are_not_applied(saved, llama, tmp_path):
    model = mirada.load(tiny.edited(saved("llama")[0], tmp_path, "generation_config.json", presence_penalty=-2))
    assert model.generate("a", max_new_tokens=30) == llama.generate("a", max_new_tokens=30)


def test_the_flags(saved, tmp_path, capsys):
    (tmp_path / "schema.json").write_text('{"enum": [1, 2]}')
    start = ["generate", "a", "-m", str(saved("llama")[0]), "--presence-penalty", "1", "--frequency-penalty", "1"]
    for schema, token, text in ((str(tmp_path / "schema.json"), 16, "1\n"), ('{"enum": [1, 2]}', 17, "2\n")):
        assert run([*start, "--schema", schema, "--logit-bias", f"{token}=100"]) == 0
        assert capsys.readouterr().out == text
    assert run([*start, "--logit-bias", "7"]) == 1 and "as in 50256=-100" in capsys.readouterr().err
