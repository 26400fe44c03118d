"""A schema or a checkpoint's generation setting holds exactly, or is refused by name."""

import json
import random
from decimal import Decimal
from operator import ge, gt, le, lt

import jsonschema
import numpy as np
import pytest
import tiny
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st
from llguidance import LLParserLimits

import mirada
from mirada.cli import run
from mirada.decoding import schema as schemas
from mirada.decoding.options import FIELDS, UNIMPLEMENTED

BYTES = [bytes([byte]) for byte in range(256)]
COMPARISONS = {"minimum": ge, "exclusiveMinimum": gt, "maximum": le, "exclusiveMaximum": lt}


def matcher(schema):
    return schemas.Grammars(BYTES, spaced=False).compiled(json.dumps(schema))


def accepts(schema, text):
    start = matcher(schema)
    return start.try_consume_tokens(list(text.encode())) == len(text.encode()) and start.is_accepting()


def random_texts(schema, count=12):
    start, draw = matcher(schema), random.Random(0)
    for _ in range(count):
        state, text = start.deep_copy(), ""
        while True:
            bits = np.unpackbits(np.frombuffer(state.compute_bitmask(), np.uint8), count=256, bitorder="little")
            if state.is_accepting() and (not bits.any() or draw.random() < 0.4):
                break
            state.consume_token(byte := draw.choice(np.flatnonzero(bits).tolist()))
            text += chr(byte)
        yield text


def optional_properties(count, each=None):
    properties = {f"p{number}": each or {"type": "boolean"} for number in range(count)}
    return {"type": "object", "properties": properties, "additionalProperties": False}


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"enum": [1234567890123456789]}, "enum has the number 1234567890123456789"),
        ({"properties": {"default": {"const": {"ids": [2**53 + 1]}}}}, "const has the number 9007199254740993"),
        ({"$ref": "#/x/y", "x": {"y": {"const": 0.9999999999999999}}}, "const has the number 0.9999999999999999"),
        ({"const": 1.5e-30}, "const has the number"),
        ({"type": "integer", "exclusiveMinimum": 2**53}, "exclusiveMinimum has the number"),
        ({"allOf": [{"multipleOf": 65537}, {"multipleOf": 65539}]}, "multipleOf"),
        ({"type": "object", "minProperties": 2}, "minProperties"),
        (optional_properties(1001, True), "at most 1,000 properties, not 1,001"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_what_cannot_be_enforced_is_refused(llama, schema, cause):
    with pytest.raises(mirada.InputError, match=cause):
        llama.generate("a", schema=schema)


@given(st.integers(-(2**64), 2**64) | st.floats(allow_nan=False, allow_infinity=False))
def test_a_constant_is_exact_or_refused(number):
    try:
        assert all(json.loads(text) == number for text in random_texts({"const": number}, 2))
    except mirada.InputError:
        assert float(f"{number:.15g}") != number or not 1e-3 < abs(number) < 1e15


@given(
    st.integers(-3, 3),
    st.integers(-150, 150).filter(bool),
    st.sampled_from(["minimum", "exclusiveMinimum"]),
    st.sampled_from(["maximum", "exclusiveMaximum"]),
)
def test_numbers_stay_in_their_range(whole, hundredths, lower, upper):
    bounds = dict(zip((lower, upper), sorted([whole, round(whole + hundredths / 100, 2)]), strict=True))
    for text in random_texts({"type": "number", **bounds}):
        assert all(COMPARISONS[name](Decimal(text), Decimal(str(bound))) for name, bound in bounds.items())


@pytest.mark.parametrize(
    ("schema", "right", "wrong"),
    [
        ({"enum": [2**53 - 1], "default": 2**70}, "9007199254740991", "9007199254740992"),
        ({"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}, "0.001", "0"),
        ({"type": "number", "minimum": 0, "exclusiveMinimum": True, "maximum": 0.5}, "0.5", "0"),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, "1234567890123456789", str(2**63)),
        ({"type": "number", "minimum": -1.7976931348623157e308, "maximum": 1e20}, "-12.5", "2" + "0" * 20),
        ({"const": "a\x01"}, '"a\\u0001"', '"a"'),
        ({"type": "array", "prefixItems": [{"const": 1}], "additionalItems": False}, "[1]", "[2]"),
        ({"type": "object", "properties": {"a": {"const": 1}}}, '{"a": 1, "b": 2}', '{"a": 1, "\\u0061": 2}'),
    ],
)
def test_edges_of_a_schema(schema, right, wrong):
    assert accepts(schema, right) and not accepts(schema, wrong)


@pytest.mark.parametrize("count", [700, 998])
def test_many_optional_properties(llama, count):
    schema, late_keys = optional_properties(count), {'"': 50, "9": 100, "6": 75}
    biases = {llama.tokenizer.token_id(letter): amount for letter, amount in late_keys.items()}
    result = llama.generate("a", schema=schema, logit_bias=biases | {llama.tokenizer.token_id(","): -100})
    assert result.finish_reason == "stop" and json.loads(result.text)
    jsonschema.validate(json.loads(result.text), schema)


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}])
def test_a_schema_that_outgrows_the_parser_is_refused(llama, monkeypatch, options):
    monkeypatch.setattr(schemas, "LIMITS", LLParserLimits(max_items_in_row=100, verbose_errors=False))
    with pytest.raises(mirada.InputError, match="can't go on within the schema"):
        llama.generate("a", schema=optional_properties(99), **options)


def test_a_summarisers_settings_do_not_cut_json_short(saved, tmp_path):
    settings = {"no_repeat_ngram_size": 3, "min_length": 56, "num_beams": 4, "forced_bos_token_id": tiny.START}
    model = mirada.load(tiny.edited(saved("bart")[0], tmp_path, "generation_config.json", **settings))
    result = model.generate("a", schema={"const": ["a", "a", "a"]})
    assert (result.text, result.finish_reason) == ('["a", "a", "a"]', "stop")


def test_json_that_is_cut_short_never_passes_for_whole(saved, llama, capsys):
    cut = llama.generate("a", schema={"const": [1, 2]}, stop=",")
    assert (cut.text, cut.finish_reason) == ("[1", "length")
    command = ["chat", "a", "-m", str(saved("llama")[0]), "--schema", '{"const": [1, 2]}', "--max-new-tokens"]
    assert run([*command, "3"]) == 1 and "ended before its JSON" in capsys.readouterr().err
    assert run([*command, "9"]) == 0 and capsys.readouterr().out == "[1, 2]\n"


@pytest.mark.parametrize(
    "setting",
    [
        {"token_healing": True},
        {"dola_layers": "high"},
        {"force_words_ids": [[5]]},
        {"watermarking_config": {"bias": 2.0}},
        {"cache_implementation": "quantized"},
    ],
    ids=str,
)
def test_a_setting_that_is_not_implemented_is_refused(saved, tmp_path, setting):
    model = mirada.load(tiny.edited(saved("llama")[0], tmp_path, "generation_config.json", **setting))
    with pytest.raises(mirada.CheckpointError, match=next(iter(setting))):
        model.generate("a")


@pytest.mark.parametrize("beams", [1, 3])
def test_max_time_ends_a_text_as_in_transformers(saved, llama, tmp_path, beams):
    folder, oracle = saved("llama")
    model = mirada.load(tiny.edited(folder, tmp_path, "generation_config.json", max_time=0, token_healing=False))
    prompt, options = tiny.random_ids(5), {"max_new_tokens": 9, "num_beams": beams}
    expected = oracle.generate(torch.tensor([prompt]), max_time=0, **options)[0, 5:].tolist()
    result = model.generate(prompt, **options)
    assert (result.token_ids, result.finish_reason) == (expected, "length") and len(expected) == 1
    assert model.generate(prompt, max_time=1e6, **options) == llama.generate(prompt, **options)


def test_every_setting_of_transformers_is_applied_refused_or_harmless():
    applied = {*FIELDS, "stop_strings", "bos_token_id", "decoder_start_token_id"}
    refused = {*UNIMPLEMENTED, "cache_implementation"}
    refused |= {"diversity_penalty", "remove_invalid_values"}  # they act on beam groups and on NaN, which are refused
    speed = ("cache", "compile", "assistant", "lookbehind", "lookup", "matching", "speculation", "mtp", "batching")
    harmless = (*speed, "low_memory", "prefill_chunk", "output_", "return_dict", "pad_token", "transformers_version")
    names = {name for name in vars(hf.GenerationConfig()) if not name.startswith("_")}
    assert {name for name in names - applied - refused if not any(word in name for word in harmless)} == set()
