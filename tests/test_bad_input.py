"""Damaged checkpoints and absurd arguments: each works, or is refused in one line."""

import json
import math
import random
import shutil
from contextlib import suppress

import numpy as np
import pytest
import tiny
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

import mirada
from mirada import CheckpointError, InputError, MiradaError, ResourceError, machine, nn
from mirada.inputs import template_process
from mirada.storage import as_path

PICTURE, TEXT, BRIEF = Image.new("RGB", (40, 30), "red"), "the cat sat.", {"max_new_tokens": 2}
ABSURD = [None, 0, -1, 2**14, 2**24, 10**400, 1e308, math.nan, "x\n\ud800", [], [[1]], {"a": []}, True]
USES = {
    "gpt2": lambda model: model.perplexity(TEXT),
    "llama-yarn": lambda model: model.next_tokens(TEXT)[0].score,
    "falcon-alibi": lambda model: model.generate(TEXT, **BRIEF).score,
    "bert": lambda model: model.embed(TEXT).sum(),
    "bert-span": lambda model: model.answer("who", TEXT)[0].score,
    "esm-words": lambda model: model.fill_mask("a<mask>")[0][0].score,
    "t5": lambda model: model.generate(TEXT, **BRIEF).score,
    "marian": lambda model: model.generate(TEXT, **BRIEF).score,
    "bart-sequence": lambda model: model.classify(TEXT)[0].score,
    "dinov2-classifier": lambda model: model.classify(PICTURE)[0].score,
}


@pytest.mark.parametrize("name", USES)
def test_any_value_in_a_config(saved, tmp_path, name):
    draw, source = random.Random(0), saved(name)[0]
    keys = sorted(json.loads((source / "config.json").read_text()))
    for key in keys:
        with suppress(MiradaError):
            model = mirada.load(tiny.edited(source, tmp_path, **{key: draw.choice(ABSURD)}))
            assert not math.isnan(USES[name](model)), key


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("marian", {"d_model": 2**14, "max_position_embeddings": 2**16}),
        ("falcon-alibi", {"max_position_embeddings": 2**24}),
        ("falcon-alibi", {"num_attention_heads": 2**24}),
        ("t5", {"relative_attention_max_distance": 2**24}),
        ("gpt2", {"layer_norm_epsilon": 10**400}),
        ("gpt2", {"resid_pdrop": 2}),
    ],
)
def test_an_absurd_size_is_refused_by_name_before_a_table_is_made(saved, tmp_path, name, changes):
    with pytest.raises(CheckpointError, match=next(iter(changes))):
        mirada.load(tiny.edited(saved(name)[0], tmp_path, **changes))


@pytest.mark.parametrize("name", USES)
def test_weights_that_are_not_numbers_give_no_result(saved, tmp_path, name):
    folder = shutil.copytree(saved(name)[0], tmp_path / "model")
    stored = load_file(saved(name)[0] / "model.safetensors")
    save_file({k: v * math.nan if v.ndim == 1 else v for k, v in stored.items()}, folder / "model.safetensors")
    with pytest.raises(CheckpointError, match="not finite"):
        USES[name](mirada.load(folder))


@pytest.mark.parametrize("spoil", [torch.Tensor.to_sparse, lambda x: x.to("meta")])
def test_a_pickled_tensor_without_plain_memory_never_reaches_a_kernel(saved, tmp_path, spoil):
    shutil.copy(saved("gpt2")[0] / "config.json", tmp_path)
    stored, name = saved("gpt2")[1].state_dict(), "transformer.h.0.mlp.c_fc.weight"
    torch.save(stored | {name: spoil(stored[name]), 3: torch.ones(1)}, tmp_path / "pytorch_model.bin")
    with pytest.raises(CheckpointError, match="without values"):
        mirada.load(tmp_path)


@pytest.mark.parametrize("shard", ["../model.safetensors", "/model.safetensors", "a\0b", "\ud800", "x" * 300, 3])
def test_an_index_names_only_files_beside_it(saved, tmp_path, shard):
    shutil.copy(saved("gpt2")[0] / "config.json", tmp_path)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": shard}}))
    with pytest.raises(CheckpointError, match="same folder"):
        mirada.load(tmp_path)


@pytest.mark.parametrize("changes", [{"image_std": 0}, {"image_mean": 10**400}, {"rescale_factor": math.nan}])
def test_preprocessing_must_give_finite_pixels(saved, tmp_path, changes):
    model = mirada.load(tiny.edited(saved("dinov2-classifier")[0], tmp_path, "preprocessor_config.json", **changes))
    with pytest.raises(CheckpointError, match="preprocessor_config"):
        model.classify(PICTURE)


DOUBLING = "{{% set n = namespace(x={}) %}}{{% for _ in range(99) %}}{{% set n.x = n.x {} n.x %}}{{% endfor %}}"


@pytest.mark.parametrize(
    "template",
    [
        "{% set r = range(99999) | list %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
        "{{ ('x' * 10**10) | length }}",
        "{{ 9 ** (9 ** 9) }}",
        "{{ lipsum(10**8) }}",
        "{{ 'x'.ljust(10**9) | length }}",
        DOUBLING.format("'x'", "+"),
        DOUBLING.format("'x'", "~"),
        DOUBLING.format(9, "*"),
    ],
)
def test_a_chat_template_has_a_budget(template, monkeypatch):
    monkeypatch.setattr(template_process, "MAX_SECONDS", 0.2)
    monkeypatch.setattr(template_process, "MAX_MEMORY", 2**28)
    with pytest.raises(CheckpointError, match="chat template failed"):
        template_process.run_template(template, {})


def test_any_prompt_and_any_option(llama):
    arrays = [np.ones(3), np.ones((2, 2, 2), int), torch.empty(2, dtype=torch.long, device="meta")]
    for value in [*ABSURD, *arrays, "", "\0", b"a", [-1], [263], [2**63], {263: 1}, {-1: 1}, ("a", None)]:
        calls = [(value, {}), *((TEXT, {name: value}) for name in ("temperature", "early_stopping", "logit_bias"))]
        for prompt, options in [*calls, (TEXT, {"template": value}), (TEXT, {"top_k": value})]:
            for method in (llama.generate, llama.chat):
                try:
                    method(prompt, **BRIEF, **options)
                except MiradaError as error:
                    assert "\n" not in str(error)


def test_a_word_is_not_taken_for_a_yes(saved, tmp_path):
    model = mirada.load(saved("bert")[0])
    with pytest.raises(InputError, match="truncate must be True or False"):
        model.embed(TEXT, truncate="no")
    with pytest.raises(InputError, match="overwrite must be True or False"):
        model.save(tmp_path, overwrite="no")


def test_a_message_is_one_line_that_keeps_its_ends():
    message = str(InputError(f"Not {np.ones((900, 1))!r}; try less"))
    assert message.startswith("Not array([[1.], [1.],") and message.endswith("; try less") and len(message) < 2100


@pytest.mark.parametrize("value", [None, 3, "a\0b", "x" * 300])
def test_a_path_that_cannot_be(llama, value):
    with pytest.raises(InputError, match="path"):
        llama.save(value)


def test_a_name_may_start_with_a_tilde_or_be_as_long_as_the_system_allows(llama, tmp_path):
    assert str(as_path("~draft of mine.csv")) == "~draft of mine.csv"
    llama.save(tmp_path / ("x" * 250))
    assert mirada.load(tmp_path / ("x" * 250)).perplexity(TEXT) == llama.perplexity(TEXT)


def test_wrong_arguments_to_the_layers():
    x = np.ones((3, 4))
    for options in ({"scale": [1, 2, 3]}, {"scale": 10**400}, {"causal": x}):
        with pytest.raises(InputError):
            nn.attention(x, x, x, **options)
    with pytest.raises(InputError):
        nn.positional_encoding("8", 4)
    with pytest.raises(ResourceError):
        nn.positional_encoding(10**400, 4)


def test_free_memory_stays_under_a_limit_on_addresses(monkeypatch):
    if not hasattr(machine, "resource"):
        pytest.skip("only Linux enforces one")
    monkeypatch.setattr(machine.resource, "getrlimit", lambda _: (1000, 1000))
    assert machine.free_memory() == 0


@pytest.mark.parametrize("edit", [lambda x: x[:-1], lambda x: x[..., :-1], lambda x: x[:0], lambda x: x[0]])
@pytest.mark.parametrize("path", ["embedding.tokens", "score_bias", "norm", "blocks.0.feed_forward.up"])
def test_a_shape_that_does_not_fit_is_neither_run_nor_saved(saved, tmp_path, path, edit):
    model = mirada.load(saved("t5")[0])
    layer = model.network.decoder.get_submodule(path)
    layer.weight = torch.nn.Parameter(edit(layer.weight.data))
    with pytest.raises(InputError, match="config describes"):
        model.save(tmp_path)
    with pytest.raises(InputError, match=r"The parameter|don't fit"):
        model.freeze().generate(TEXT, **BRIEF)


def test_a_pruned_feed_forward_layer_runs_on_the_kernels(saved):
    model = mirada.load(saved("t5")[0])
    layer = model.network.decoder.blocks[0].feed_forward
    layer.up.weight.data, layer.down.weight.data = layer.up.weight.data[:9], layer.down.weight.data[:, :9]
    expected = model.logits(TEXT)
    tiny.assert_close(model.freeze().logits(TEXT), expected)


def test_a_table_that_grows_after_it_was_packed_never_reaches_the_kernels(saved):
    model = mirada.load(saved("gpt2")[0])
    tokens = model.network.decoder.embedding.tokens
    model.freeze()
    tokens.weight.data = torch.zeros(10_000, 42)
    assert model.generate([9999], **BRIEF).token_ids and "PyTorch" in repr(model)
    with pytest.raises(InputError, match="The parameter"):
        model.freeze()
