"""Characters that a vocabulary lacks, in the tasks that write but don't translate."""

import pytest

from mirada import InputError

T5 = "google-t5/t5-small"


@pytest.mark.parametrize(
    ("question", "context", "expected"),
    [
        ("How much is the dose?", "The dose is 50 µg, and it is taken with water.", "50 µg"),
        ("Who wrote the symphony?", "The symphony was written by Antonín Dvořák in 1893.", "Antonín Dvořák"),
    ],
)
def test_a_written_answer_quotes_them(real, question, context, expected):
    (answer,) = real(T5).answer(question, context)
    assert answer.text == context[answer.start : answer.end] == expected


@pytest.mark.parametrize(("prompt", "word"), [("Take 50 µg daily.", "µg"), ("It has 10⁶ parts.", "10⁶")])
def test_generate_refuses_a_prompt_that_would_lose_them(real, prompt, word):
    with pytest.raises(InputError, match=f"can't spell '{word}'"):
        real(T5).generate(prompt)


def test_generate_shows_where_the_model_had_no_token(real):
    prompt = "translate English to German: Austria exports oil."
    assert real(T5).generate(prompt).text == "".join(real(T5).stream(prompt)) == "<unk>sterreich exportiert <unk>l."
