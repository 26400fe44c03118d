"""`train embed` and `evaluate retrieval`, against sentence-transformers and the definitions."""

import json
import math

import lessons
import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from sentence_transformers import SentenceTransformer
from sklearn.metrics import ndcg_score

import mirada
from mirada import InputError
from mirada.evaluation import Layout, evaluate, metrics, read_examples

PAIRS = [{"query": f"the {word}", "document": f"el {other}"} for word, other in lessons.CATALAN.items()]
TEXTS = ["the cat", "el gos i el gat"]
UNEVEN = [
    {"query": "cat", "positive": "gat", "negative": ["gos", "sol i mar"]},
    {"query": "a small cat", "positive": "gat", "negative": None},
    {"query": "cat", "positive": "moix", "negative": "pa"},
    {"query": "night " * 30, "positive": "nit", "negative": "gos"},  # in several windows
    {"query": "gos", "positive": "dog", "negative": None},
]


def step(rows, start, folder, **options):
    data = lessons.written(folder / "pairs.jsonl", map(json.dumps, rows))
    _, learner = lessons.learner("embed", data, folder, model=start, **{"dropout": 0} | options)
    loss = learner.gradient(0)
    return learner, loss, {name: each.grad for name, each in learner.network.named_parameters() if each.requires_grad}


@pytest.mark.parametrize(("name", "options"), [("bert-words", {}), ("llama", {}), ("bert", {"adapter": True})])
def test_it_learns_and_sentence_transformers_gives_the_same_vectors(saved, tmp_path, name, options):
    options = options | {"query_prompt": "q: ", "document_prompt": "d: ", "steps": 25, "learning_rate": 0.003}
    options |= {"validate_every": 25, "threads": 1}
    result = mirada.train("embed", PAIRS, tmp_path / "out", model=saved(name)[0], valid=PAIRS, dropout=0, **options)
    model, theirs = mirada.load(result), SentenceTransformer(str(result.folder))
    assert result.scores["accuracy_at_1"] == evaluate(model, "retrieval", PAIRS)["accuracy_at_1"] == 100
    tiny.assert_close(model.embed(TEXTS, prompt="query"), theirs.encode_query(TEXTS))
    tiny.assert_close(model.embed(TEXTS, prompt="document"), theirs.encode_document(TEXTS))
    tiny.assert_close(model.embed(TEXTS, prompt="query"), model.embed([f"q: {text}" for text in TEXTS]))


@pytest.mark.parametrize("pooling", ["mean", "cls", "max", "weightedmean"])
def test_the_loss_is_that_of_the_saved_models_vectors_without_false_negatives(saved, tmp_path, pooling):
    learner, *_ = step(UNEVEN, saved("bert")[0], tmp_path, query_prompt="q: ")
    learner.export(start := tmp_path / "start")
    (start / "1_Pooling/config.json").write_text(json.dumps({"pooling_mode": pooling, "include_prompt": False}))
    model = mirada.load(start)
    wrong = [
        ["gos", "sol i mar", "pa", "nit", "dog"],  # not "moix", which another row gives to this query
        ["gos", "sol i mar", "moix", "pa", "nit", "dog"],
        ["gos", "sol i mar", "pa", "nit", "dog"],
        ["gat", "gos", "sol i mar", "moix", "pa", "dog"],
        ["gat", "sol i mar", "moix", "pa", "nit"],  # nor the query itself
    ]
    losses = []
    for row, others in zip(UNEVEN, wrong, strict=True):
        logits = model.embed([row["positive"], *others]) @ model.embed(row["query"].strip(), prompt="query") / 0.05
        losses.append(-torch.from_numpy(logits).log_softmax(0)[0])
    assert step(UNEVEN, start, tmp_path)[1] == pytest.approx(np.mean(losses), rel=1e-3)


def test_the_gradient_does_not_depend_on_how_a_step_is_split(saved, tmp_path):
    (_, loss, whole), (_, other, split) = (step(UNEVEN, saved("bert")[0], tmp_path, accumulate=n) for n in (1, 3))
    assert other == pytest.approx(loss, rel=1e-5)
    torch.testing.assert_close(split, whole, rtol=0, atol=1e-5 * max(float(x.abs().max()) for x in whole.values()))


def test_a_split_steps_two_passes_drop_out_the_same_numbers(saved, tmp_path):
    """So its gradient is that of its loss, as a difference quotient shows."""
    learner, _, gradients = step(UNEVEN, saved("bert")[0], tmp_path, accumulate=2, dropout=0.3, temperature=1)
    name = "encoder.embedding.norm.bias"
    direction, bias, losses = gradients[name].clone(), learner.network.get_parameter(name), []
    for move in (0.01, -0.02):
        bias.data += move * direction / direction.norm()
        losses.append(learner.gradient(0))
    assert (losses[0] - losses[1]) / 0.02 == pytest.approx(float(direction.norm()), rel=0.02)


@pytest.mark.parametrize(
    ("lines", "layout", "expected"),
    [
        (["id;Anchor;Positive;negative_1;negative_2", "7;a;b;c;", ""], {}, [("a", ("b", "c"))]),
        (["english,catalan", "cat,gat"], {}, [("cat", ("gat",))]),
        ([",english,catalan", "0,cat,gat"], {}, [("cat", ("gat",))]),  # as pandas writes its index
        (["0,1", "cat,gat"], {}, [("cat", ("gat",))]),  # as pandas names columns
        (["words,words", "cat,gat"], {}, [("cat", ("gat",))]),
        (["a b,c d,e f"], {"header": False}, [("a b", ("c d", "e f"))]),
        (["query,pos,neg", """a,"['b', 'c']",[1] d [2]"""], {}, [("a", ("b", "[1] d [2]")), ("a", ("c", "[1] d [2]"))]),
        (["query,document,bad", "a,b,c"], {"negative_column": "bad"}, [("a", ("b", "c"))]),
        (["sentence1,sentence2,score", "a,b,4.5", "a,c,0.5"], {}, "line 3: the column 'score' seems to grade"),
        (["a b,c d,4.5"], {"header": False}, "line 1: the column '3' seems to grade"),
        (["query,document", "a,b", "c,"], {}, "line 3: the column 'document' is empty"),
    ],
)
def test_reading_pairs(tmp_path, lines, layout, expected):
    data = lessons.written(tmp_path / "pairs.csv", lines)
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            read_examples("retrieval", data, Layout(**layout))
    else:
        assert [each[1:] for each in read_examples("retrieval", data, Layout(**layout))] == expected


@given(st.lists(st.booleans(), min_size=2, max_size=30).filter(any))
def test_ndcg_is_scikit_learns(relevant):
    places = [place for place, is_right in enumerate(relevant, 1) if is_right]
    expected = 100 * ndcg_score([relevant], [range(len(relevant), 0, -1)], k=10)
    assert math.isclose(metrics.retrieval([places])["ndcg_at_10"], expected, abs_tol=1e-9)


def test_what_cannot_be_learnt_is_refused(saved, tmp_path):
    start = tiny.edited(saved("bert")[0], tmp_path / "dense")
    (start / "modules.json").write_text(json.dumps([{"type": "sentence_transformers.models.Dense", "path": "2_Dense"}]))
    for rows, options, cause in (
        (PAIRS, {"model": start}, "has a Dense module"),
        (PAIRS, {"batch_size": 1}, "no wrong document"),
        (PAIRS[:1], {}, "data has only one document"),
    ):
        with pytest.raises(InputError, match=cause):
            mirada.train("embed", rows, tmp_path / "out", **{"model": saved("bert")[0]} | options)


@pytest.mark.parametrize(
    ("file", "text"),
    [("modules.json", "{"), ("modules.json", "[1]"), ("config_sentence_transformers.json", '{"prompts": [1]}')],
)
def test_a_damaged_embedder_is_refused(saved, tmp_path, file, text):
    start = tiny.edited(saved("bert")[0], tmp_path / "start")
    for name, content in ({"modules.json": "[]"} | {file: text}).items():
        (start / name).write_text(content)
    with pytest.raises(mirada.CheckpointError, match="Can't use the sentence-transformers files"):
        mirada.train("embed", PAIRS, tmp_path / "out", model=start)
