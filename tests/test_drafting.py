"""Drafting by a small relative, and in a batch. Whatever guesses, the tokens and scores are those of plain decoding."""

import threading

import pytest
import tiny
import torch
from test_speed_paths import pretend_times, spy_on_steps
from tiny import random_ids

import mirada
from mirada.checkpoints import hub
from mirada.cli import run
from mirada.engine import drafters, progress
from mirada.tasks import relatives

LONG = {"min_new_tokens": 90, "max_new_tokens": 90, "top_k": 9, "seed": 1}


@pytest.fixture(autouse=True)
def guessing_pays(monkeypatch):
    pretend_times(monkeypatch, draft=0.05)


def relative_runner(model):
    relative = model._loaded.scheduler.batcher.drafters.relative
    return relative and relative.runner


@pytest.mark.parametrize(
    ("name", "draft"),
    [("llama", "llama"), ("qwen3.5-moe", "qwen3.5-moe"), ("gemma3", "gemma3"), ("llama", "lfm2"), ("lfm2", "gpt2")],
)
def test_a_relative_changes_only_the_number_of_steps(saved, name, draft):
    model = mirada.load(saved(name)[0], draft=saved(draft)[0])
    expected, steps = model.generate("ab", speculate=False, **LONG), spy_on_steps(model)
    assert model.generate("ab", **LONG) == expected
    assert steps[:4] == [1] * 4 and -1 not in steps and len(steps) < (60 if name == draft else 91)
    assert relative_runner(model).slots_in_use == model._loaded.runner.slots_in_use == 0


@pytest.mark.parametrize(("name", "precision"), [("llama", "int8"), ("qwen3.5-moe", "float32"), ("t5", "float32")])
def test_a_copy_in_int4_changes_only_the_number_of_steps(saved, name, precision):
    model = mirada.load(saved(name)[0], precision=precision, draft="int4")
    expected, steps = model.generate("ab", speculate=False, **LONG), spy_on_steps(model)
    assert model.generate("ab", **LONG) == expected
    assert -1 in steps and sum(step > 0 for step in steps) < 60
    assert "int6" in {matrix.inner_product for matrix in model._loaded.weights.backend._draft.values()}


@pytest.mark.parametrize(("name", "precision", "message"), [("llama", "int4", "as small"), ("bert", "int8", "writes")])
def test_a_copy_in_int4_is_refused_where_it_cannot_help(saved, name, precision, message):
    with pytest.raises(mirada.InputError, match=message):
        mirada.load(saved(name)[0], precision=precision, draft="int4")


def test_packing_a_relative_says_nothing_in_the_middle_of_a_text(saved, monkeypatch, capsys):
    model = mirada.load(saved("llama")[0], draft=saved("llama")[0])
    monkeypatch.setitem(progress.MOST_QUIET_WEIGHTS, "int8", 0)
    model.generate("ab", **LONG)
    assert relative_runner(model) and "Fitting" not in capsys.readouterr().err
    mirada.load(saved("llama")[0], precision="int8")
    assert "Fitting" in capsys.readouterr().err


@pytest.mark.parametrize("draft", [None, "llama"])
@pytest.mark.parametrize("count", [2, 4])
def test_a_few_sequences_guess_together(saved, draft, count):
    model = mirada.load(saved("llama")[0], draft=draft and saved(draft)[0])
    prompts = [random_ids(3 + 20 * number, seed=number) for number in range(count)]
    expected, steps = [model.generate(prompt, speculate=False, **LONG) for prompt in prompts], spy_on_steps(model)
    assert model.generate(prompts, **LONG) == expected
    assert sum(step > 0 for step in steps) < 60 and model._loaded.runner.slots_in_use == 0


def test_a_relative_reads_a_long_prompt_in_parts_and_keeps_it_for_the_next_turn(saved, monkeypatch):
    monkeypatch.setattr(drafters, "CATCH_UP", 20)
    model, messages = mirada.load(saved("llama")[0], draft=saved("llama")[0]), [{"role": "user", "content": "a" * 40}]
    options = {
        "min_new_tokens": 60,
        "max_new_tokens": 60,
        "suppress_tokens": list(range(94, 263)),
        "top_k": 9,
        "seed": 1,
    }
    messages += [
        {"role": "assistant", "content": model.chat(messages, **options).text},
        {"role": "user", "content": "b"},
    ]
    fed, step = [], relative_runner(model).step
    monkeypatch.setattr(relative_runner(model), "step", lambda feeds: fed.append(feeds[0].cache.length) or step(feeds))
    assert model.chat(messages, **options) == model.chat(messages, speculate=False, **options)
    assert fed[0] > 90


@pytest.mark.parametrize("rows", [258, 300])
def test_a_relative_may_have_a_shorter_context_and_another_number_of_rows(saved, tmp_path, rows):
    kind = type(reference := saved("llama")[1])
    small = kind.from_pretrained(saved("llama")[0], max_position_embeddings=50)
    torch.manual_seed(0)
    small.resize_token_embeddings(rows, mean_resizing=False)
    small.save_pretrained(tmp_path)
    model, prompt = mirada.load(saved("llama")[0], draft=tmp_path), [reference.config.vocab_size - 1]
    assert model.generate(prompt, **LONG) == model.generate(prompt, speculate=False, **LONG)
    assert relative_runner(model).vocabulary == rows


def test_a_schemas_forced_tokens_share_a_step(saved):
    model = mirada.load(saved("llama")[0], precision="int8", draft=None)
    key = "a long key that no model would guess"
    schema = {
        "type": "object",
        "properties": {key: {"type": "boolean"}},
        "required": [key],
        "additionalProperties": False,
    }
    expected, steps = model.generate("a", schema=schema, speculate=False), spy_on_steps(model)
    assert model.generate("a", schema=schema) == expected
    assert len(steps) < len(expected.token_ids) / 2


@pytest.mark.parametrize(
    ("draft", "message"), [("t5", "must be decoders"), ("other words", "different vocabularies"), (3, "draft must be")]
)
def test_a_draft_that_cannot_work_is_refused_at_once(saved, tmp_path, draft, message):
    if draft == "other words":
        folder = tiny.edited(saved("llama")[0], tmp_path)
        text = (folder / "tokenizer.json").read_text("utf-8")
        (folder / "tokenizer.json").write_text(text.translate(str.maketrans("ĀāĂăĄąĆć", "ćĆąĄăĂāĀ")), "utf-8")
    with pytest.raises(mirada.InputError, match=message):
        mirada.load(saved("llama")[0], draft=saved(draft)[0] if draft == "t5" else tmp_path if draft != 3 else 3)


@pytest.fixture
def listed(saved, monkeypatch):
    """The tiny LLaMA is its own relative."""
    folder = str(saved("llama")[0])
    monkeypatch.setattr(relatives, "CANDIDATES", [relatives.Candidate("llama", tiny.VOCABULARY, 1, "base", folder)])
    return folder


def test_no_text_waits_for_a_download(listed, monkeypatch, capsys):
    model, arrived, locate = mirada.load(listed), threading.Event(), hub.locate

    def slowly(name, revision, check):
        if threading.current_thread().daemon:
            check(name)
            assert arrived.wait(60)
        return locate(name, revision, check)

    monkeypatch.setattr(hub, "locate", slowly)
    expected = model.generate("ab", **LONG)
    assert relative_runner(model) is None
    arrived.set()
    model._loaded.scheduler.batcher.drafters.source._thread.join()
    assert model.generate("ab", **LONG) == expected and relative_runner(model)
    assert f"Fetching {listed}" in capsys.readouterr().err


def test_offline_the_model_drafts_for_itself(listed, monkeypatch, capsys):
    def unreachable(name):
        raise hub.UnreachableError("no network")

    model = mirada.load(listed)
    monkeypatch.setattr(hub, "tokenizer_files", unreachable)
    steps = spy_on_steps(model)
    assert model.generate("ab", **LONG) == model.generate("ab", **LONG)
    assert -1 in steps and relative_runner(model) is None and "Fetching" not in capsys.readouterr().err


@pytest.mark.parametrize(("flag", "looks"), [([], True), (["--draft", "none"], False)])
def test_the_command_line_can_turn_it_off(listed, monkeypatch, flag, looks):
    asked = []
    monkeypatch.setattr(relatives, "relative_of", asked.append)
    assert run(["generate", "-m", listed, "ab", "--max-new-tokens", "2", *flag]) == 0
    assert bool(asked) == looks


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"hidden_size": 2048, "intermediate_size": 8192}, "HuggingFaceTB/SmolLM2-135M-Instruct"),
        ({"hidden_size": 960, "intermediate_size": 2560}, None),
        ({"hidden_size": 2048, "intermediate_size": 8192, "vocab_size": 32_000}, None),
    ],
)
def test_only_a_much_larger_model_gets_a_relative(saved, settings, expected):
    config = {"model_type": "llama", "vocab_size": 49_152, "num_hidden_layers": 24, "num_attention_heads": 32}
    files = {file.name: file.read_bytes() for file in saved("llama")[0].glob("tokenizer*")}
    checkpoint = relatives.Checkpoint.untrained("large", config | settings, files)
    assert relatives.relative_of(relatives.LoadedModel(checkpoint, None)) == expected
