"""The model that `mirada look --target` takes when none is named."""

import json

import pytest
import tiny
from test_cli import assert_refused, cli  # noqa: F401

from mirada.checkpoints import hub


@pytest.fixture
def asked(saved, tmp_path, monkeypatch):
    """The names of the models that are loaded. Tiny ones stand in for them."""
    marian = tiny.edited(saved("marian")[0], tmp_path / "m", "tokenizer_config.json", source_lang="", target_lang="mul")
    pieces = list(json.loads((marian / "vocab.json").read_text()))
    pieces[10:12] = ">>deu<<", ">>eng<<"
    (marian / "vocab.json").write_text(json.dumps({piece: number for number, piece in enumerate(pieces)}))
    names = []
    monkeypatch.setattr(
        hub, "locate", lambda name, *_: names.append(name) or (saved("t5")[0] if "t5" in name else marian)
    )
    return names


@pytest.mark.parametrize(
    ("text", "target", "name", "tag"),
    [
        ("The waiter was rude.", "Der Kellner war unhöflich.", "Helsinki-NLP/opus-mt-en-de", ">>deu<<"),
        ("El niño duerme en la casa.", "The boy sleeps in the house.", "Helsinki-NLP/opus-mt-es-en", ">>eng<<"),
        ("translate English to German: Tea.", "Tee.", "google-t5/t5-small", None),
    ],
)
def test_a_target_is_traced_by_a_model_that_was_asked_to_write_it(cli, asked, text, target, name, tag):  # noqa: F811
    tokens = json.loads(cli(f"look '{text}' --target '{target}' --json").out)["tokens"]
    assert asked == [name] and [token for token in tokens if ">>" in token] == [tag] * bool(tag)


def test_a_target_in_the_texts_own_language_needs_a_model(cli, asked):  # noqa: F811
    assert_refused(
        cli("look 'The waiter was very rude.' --target 'The service was bad.'"), "both seem to be in English"
    )
    assert not asked
