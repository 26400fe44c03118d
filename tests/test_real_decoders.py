"""Real checkpoints. `benchmarks/parity.py` runs the longer comparison."""

import pytest
import torch
import transformers as hf
from tiny import assert_close, reference_logits

import mirada

GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["The kettle", "En un lugar de la Mancha,", "def fibonacci(n):\n", "Tea 🍵 and 鰻"]


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", SMOL, GPT2])
def test_logits_and_tokens_match_transformers(real, name):
    model = real(name)
    reference, tokenizer = (
        hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
        hf.AutoTokenizer.from_pretrained(name),
    )
    for prompt, options in zip(PROMPTS, [{"num_beams": 5, "no_repeat_ngram_size": 2}, {}, {}, {}], strict=True):
        ids = tokenizer.encode(prompt)
        expected = reference.generate(torch.tensor([ids]), max_new_tokens=10, **options)[0].tolist()
        assert ids + model.generate(prompt, max_new_tokens=10, **options).token_ids == expected
        assert_close(model.logits(expected), reference_logits(reference, expected), atol=1e-3)


def test_symbols_that_span_tokens_stream_whole(real):
    prompt = "Tea 🍵 and 鰻 rice. " * 4 + "Tea"
    for count in range(1, 11):
        text = "".join(real(GPT2).stream(prompt, max_new_tokens=count))
        assert text == real(GPT2).generate(prompt, max_new_tokens=count).text and "\ufffd" not in text
    assert text.startswith(" 🍵 and 鰻 rice")


def test_a_stop_text_across_tokens(real):
    prompt, options = "Sunday, Monday, Tuesday, Wednesday,", {"max_new_tokens": 3, "stop": "day, Fr"}
    result = real(GPT2).generate(prompt, **options)
    assert (result.text, result.finish_reason) == (" Thurs", "stop")
    assert "".join(real(GPT2).stream(prompt, **options)) == " Thurs"
    assert "".join(real(GPT2).stream(prompt, max_new_tokens=3, stop="Friday night")) == " Thursday, Friday"


def test_gpt2s_limit_and_empty_prompt(real):
    result = real(GPT2).generate(" the" * 1020, max_new_tokens=20, min_new_tokens=20)
    assert (len(result.token_ids), result.finish_reason) == (4, "length")
    with pytest.raises(mirada.MiradaError, match=r"1100 .* 1024"):
        real(GPT2).generate(" the" * 1100)
    empty, start = real(GPT2).generate(["", "<|endoftext|>"], max_new_tokens=5)
    assert empty.token_ids == start.token_ids


def test_next_tokens(real):
    best, second = real(GPT2).next_tokens("Monday, Tuesday,", top=2)
    assert best.label == " Wednesday" and 1 > best.score > second.score > 0


def test_chat_uses_the_template_and_stops(real):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    reply = real(SMOL).chat(messages, max_new_tokens=60)
    prompt = hf.AutoTokenizer.from_pretrained(SMOL).apply_chat_template(
        messages, add_generation_prompt=True, tokenize=False
    )
    assert reply.full_text == prompt + reply.text
    assert "Paris" in reply.text and reply.finish_reason == "stop" and reply.token_ids[-1] == 2
    with pytest.raises(mirada.MiradaError, match="no chat template"):
        real(GPT2).chat(messages)
