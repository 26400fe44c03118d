"""Adapters that `train` saves give the outputs of the merged model, in Mirada and in PEFT."""

import json
import warnings

import lessons
import numpy as np
import peft
import pytest
import torch
import transformers as hf
from test_adapters import IDS, TARGET, outputs
from test_decoder_heads import with_tower
from test_families import scores
from tiny import assert_close

import mirada
from mirada import InputError
from mirada.checkpoints import Checkpoint
from mirada.training.lora import Adapted

DATA = {"lm": lessons.text, "chat": lessons.chats, "classify": lessons.reviews, "entities": lessons.tagged}
DATA |= {"answer": lessons.questions, "summarize": lessons.summaries, "mlm": lessons.text}


def exported(task, start, folder):
    """An adapter with random changes, and the same changes merged into their base."""
    objective, learner = lessons.learner(task, DATA[task](folder, 8), folder, model=start, lora_rank=2, adapter=True)
    torch.manual_seed(0)
    for parameter in filter(lambda each: each.requires_grad, learner.network.parameters()):
        parameter.data.add_(torch.randn_like(parameter), alpha=0.1)
    layers = {layer.weight: layer for layer in learner.network.modules() if isinstance(layer, Adapted)}
    merged = {weight: layer.merged() for weight, layer in layers.items()}
    objective.model.checkpoint.save(folder / "merged", lambda x: merged.get(x, x.detach()), torch.float32, False)
    for parameter in filter(lambda each: not each.requires_grad, learner.network.parameters()):
        parameter.data.fill_(torch.nan)  # as with a rounded base, whose exact weights aren't there
    learner.export(folder / "adapter")
    return mirada.load(folder / "adapter"), mirada.load(folder / "merged")


def in_peft(folder, **head):
    settings = json.loads((folder / "adapter_config.json").read_text())
    kind = getattr(hf, settings["auto_mapping"]["base_model_class"])
    base = kind.from_pretrained(settings["base_model_name_or_path"], ignore_mismatched_sizes=True, **head)
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # as for a tensor that is missing, or a setting that it doesn't know
        return peft.PeftModel.from_pretrained(base, folder).eval()


def check(task, start, folder):
    ours, merged = exported(task, start, folder)
    arguments = (IDS, TARGET) if task == "summarize" else (IDS,)
    assert_close(ours.logits(*arguments), expected := merged.logits(*arguments))
    assert ours.info().get("labels") == merged.info().get("labels")
    head = {"num_labels": len(ours.info()["labels"])} if task in ("classify", "entities") else {}
    reference = in_peft(folder / "adapter", **head)
    target = {"decoder_input_ids": torch.tensor([TARGET])} if task == "summarize" else {}
    with torch.no_grad():
        assert_close(np.atleast_2d(scores(reference(input_ids=torch.tensor([IDS]), **target))[0]), expected)
    return ours


@pytest.mark.parametrize("name", ["llama", "gpt2", "falcon-grouped", "qwen3-moe", "qwen3.5-moe"])
def test_each_way_to_store_a_matrix(saved, tmp_path, name):
    model = check("lm", saved(name)[0], tmp_path)
    assert np.abs(model.logits(IDS) - outputs(saved(name)[1], IDS)).max() > 0.01


@pytest.mark.parametrize(
    ("task", "name"),
    [
        *(("classify", name) for name in ("bert", "mpnet-span", "deberta-absolute-span", "llama", "bart-sequence")),
        ("entities", "llama"),
        ("answer", "bert"),
        ("summarize", "t5"),
    ],
)
def test_heads_and_encoder_decoders(saved, tmp_path, task, name):
    check(task, saved(name)[0], tmp_path)
    configs = [Checkpoint(tmp_path / each).config.values for each in ("adapter", "merged")]
    for key in ("id2label", "problem_type", "mirada_entities", "task_specific_params", "max_length"):
        assert configs[0].get(key) == configs[1].get(key)


def test_a_base_that_also_holds_a_vision_tower(saved, tmp_path):
    with_tower(hf.Gemma3ForConditionalGeneration, tmp_path / "base")
    for file in saved("gemma3")[0].glob("tokenizer*"):
        (tmp_path / "base" / file.name).write_bytes(file.read_bytes())
    check("lm", tmp_path / "base", tmp_path)


def test_a_run_learns_the_same_whether_it_merges_or_not(saved, tmp_path):
    """The scores have a unit of their own, and each kind of folder replaces the other."""
    data = lessons.written(
        tmp_path / "scores.csv", ["text,score", *(f"{'a' * n},{100.5 + 7 * n}" for n in range(1, 9))]
    )
    options, found = {"model": saved("bert")[0], "steps": 3, "threads": 1, "overwrite": True}, []
    for kind in ("lora", "adapter", "lora"):
        folder = mirada.train("classify", data, tmp_path / "out", **options, **{kind: True}).folder
        assert (folder / "config.json").exists() == (folder / "model.safetensors").exists() == (kind == "lora")
        assert len(list(folder.glob("adapter_*"))) == 2 * (kind == "adapter")
        found.append(mirada.load(folder).classify("aaa")[0].score)
    assert found == pytest.approx([found[0]] * 3, rel=1e-5) and 100 < found[0] < 160


@pytest.mark.parametrize(
    ("task", "name", "cause"), [("mlm", "bert-words", "the head that mlm learns"), ("answer", "llama", "on a decoder")]
)
def test_what_peft_has_no_place_for_is_refused_before_training(saved, tmp_path, task, name, cause):
    with pytest.raises(InputError, match=cause):
        mirada.train(task, DATA[task](tmp_path, 8), tmp_path / "out", model=saved(name)[0], adapter=True)
    assert not (tmp_path / "out").exists()


def test_an_adapter_is_no_base(saved, tmp_path):
    exported("lm", saved("llama")[0], tmp_path)
    with pytest.raises(InputError, match="is an adapter; merge it first"):
        mirada.train("lm", tmp_path / "text.txt", tmp_path / "out", model=tmp_path / "adapter", adapter=True)
