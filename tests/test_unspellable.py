"""Characters that a vocabulary lacks, in the tasks that write but don't translate."""

import pytest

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
