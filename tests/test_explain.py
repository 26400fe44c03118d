"""An explanation is of what `generate` really does, and its numbers are those of transformers."""

import numpy as np
import pytest
import tiny
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st

import mirada
from mirada.interpret.runs import Run

OPTIONS = st.fixed_dictionaries(
    {"max_new_tokens": st.integers(0, 9), "seed": st.integers(0, 99)},
    optional={
        "temperature": st.sampled_from([0, 1e-40, 0.7, 1.5]),
        "top_k": st.integers(0, 30),
        "top_p": st.sampled_from([1e-4, 0.6, 0.95]),
        "min_p": st.sampled_from([0.05, 0.5]),
        "num_beams": st.integers(1, 4),
        "no_repeat_ngram_size": st.integers(1, 2),
        "repetition_penalty": st.sampled_from([0.7, 1.5]),
        "eos_token_id": st.lists(st.integers(0, 255), min_size=20, max_size=40),
        "stop": st.sampled_from(["e", "a"]),
        "length_penalty": st.sampled_from([0.0, 2.0]),
    },
)


@pytest.fixture(scope="module")
def models(saved, llama):
    return llama, mirada.load(saved("bart")[0])


@given(st.integers(0, 1), OPTIONS)
def test_an_explanation_is_of_what_generate_does(models, which, options):
    model = models[which]
    model._loaded.scheduler.batcher.prefixes.clear()  # an earlier chat's cache
    explanation = model.explain("Tea?", compare=False, **options)
    assert explanation.result == model.generate("Tea?", **options)
    assert [step.id for step in explanation.steps] == explanation.token_ids
    for step in explanation.steps:
        (chosen,) = (each for each in step.candidates if each.id == step.id)
        assert chosen.removed_by is None and chosen.probability == step.probability
        assert sum(cut.removed for cut in step.cuts) == (tiny.VOCABULARY - step.cuts[-1].left if step.cuts else 0)
    tree = explanation.tree
    assert all(tree[node.parent].state == "kept" for node in tree if node.parent is not None)
    if tree:
        assert [node.id for node in tree if node.best] == explanation.token_ids
        assert max(node.final for node in tree if node.final is not None) == explanation.result.score
    assert explanation.html() and str(explanation) and model._loaded.runner.slots_in_use == 0


def test_each_stage_removes_what_transformers_removes(saved, llama):
    ids, options = tiny.random_ids(6), {"repetition_penalty": 1.3, "temperature": 0.8, "top_k": 20, "top_p": 0.7}
    explanation = llama.explain(ids, max_new_tokens=4, min_p=0.45, seed=0, top=30, compare=False, **options)
    stages = {
        "top_k": hf.TopKLogitsWarper(20),
        "top_p": hf.TopPLogitsWarper(0.7),
        "min_p": hf.MinPLogitsWarper(0.45),
    }
    for step in explanation.steps:
        logits, seen = torch.tensor(tiny.reference_logits(saved("llama")[1], ids)[-1:]), torch.tensor([ids])
        scores = adjusted = hf.RepetitionPenaltyLogitsProcessor(1.3)(seen, logits.clone()) / 0.8
        removed_by, cuts = {}, []
        for name, stage in stages.items():
            before, scores = scores, stage(seen, scores)
            lost = (before.isfinite() & scores.isinf())[0].nonzero().flatten().tolist()
            removed_by |= dict.fromkeys(lost, name)
            cuts += [(name, len(lost), pytest.approx(float(before.softmax(-1)[0, lost].sum()), abs=1e-4))] * bool(lost)
        assert [(cut.by, cut.removed, cut.share) for cut in step.cuts] == cuts
        for each in step.candidates:
            theirs = [float(row.softmax(-1)[0, each.id]) for row in (logits, adjusted, scores)]
            assert [each.probability, each.adjusted, each.final] == pytest.approx(theirs, abs=1e-4)
            assert each.removed_by == removed_by.get(each.id)
        ids = [*ids, step.id]


def test_the_tree_holds_each_branch_with_its_log_probability(saved, llama):
    ids = tiny.random_ids(5)
    tree = llama.explain(ids, num_beams=3, max_new_tokens=3, compare=False).tree
    assert [node.state for node in tree] == (["kept"] * 3 + ["pruned"] * 3) * 2 + ["finished"] * 3 + ["pruned"] * 3
    paths = []
    for node in tree:
        before, score = (ids, 0) if node.parent is None else (paths[node.parent], tree[node.parent].score)
        paths.append([*before, node.id])
        gain = torch.tensor(tiny.reference_logits(saved("llama")[1], before)[-1]).log_softmax(-1)[node.id]
        assert node.score == pytest.approx(score + float(gain), abs=1e-3)


def test_strategies_are_compared_on_one_prompt(llama):
    runs = llama.explain("Tea", max_new_tokens=6, top_p=0.9, seed=3).runs
    assert [run.name for run in runs] == ["sampling, top_p=0.9, seed=3", "greedy", "beams, num_beams=5"]
    assert runs[2].result == llama.generate("Tea", max_new_tokens=6, num_beams=5)
    _, drawn = llama.explain("Tea", max_new_tokens=6, compare=[{"temperature": 1.2}]).runs
    assert drawn.result == llama.generate("Tea", max_new_tokens=6, **drawn.options)  # the seed that it shows repeats it
    assert len(llama.explain("Tea", min_new_tokens=50, compare=False).steps) == 40
    messages = [{"role": "user", "content": "Hi"}]
    assert llama.explain(messages, max_new_tokens=6).token_ids == llama.chat(messages, max_new_tokens=6).token_ids


@pytest.mark.parametrize(("ids", "share"), [([], 0), ([1, 2, 3, 4, 5], 0), ([1, 2] * 4, 3 / 5), ([7] * 13, 0.9)])
def test_repetition_is_the_share_of_four_token_runs_seen_before(ids, share):
    assert Run("greedy", {}, mirada.Generation("", ids, "", "length", 0.0), [], []).repetition == np.float64(share)


@pytest.mark.parametrize(
    ("prompt", "options", "words"),
    [
        (["a", "b"], {}, "one prompt"),
        ("a", {"num_beams": 17}, "up to 16 beams"),
        ("a", {"do_sample": True, "num_return_sequences": 2}, "one sample"),
        ("a", {"compare": "all"}, "compare must be"),
        ("a", {"temperatur": 1}, "did you mean temperature"),
        ("a", {"top": 0}, "top must be"),
    ],
)
def test_mistakes_are_named(llama, prompt, options, words):
    with pytest.raises(mirada.InputError, match=words):
        llama.explain(prompt, **options)
