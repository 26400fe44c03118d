"""Indexes: what they find, what an update does, and what a stop or a mistake leaves."""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import documents
import numpy as np
import pandas as pd
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from test_cli import assert_refused, cli, rows  # noqa: F401

import mirada
from mirada import InputError, catalogue
from mirada.checkpoints import hub
from mirada.retrieval import indexing, writing
from mirada.retrieval.encoder import Encoder
from mirada.retrieval.sources import Block

TEXTS = [f"Note {number} is about {['tea', 'rice', 'soup', 'cake'][number % 4]}." for number in range(12)]
BOILER = "La caldera se enciende con el botón rojo que está en la cocina."
KETTLE = "The kettle switches itself off when the water boils."


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(indexing, "SETTLING_SECONDS", -1)
    Path("docs").mkdir()


@pytest.fixture(scope="module")
def model(saved):
    return mirada.load(saved("bert")[0])


def write(name, *paragraphs):
    Path(name).write_text("\n\n".join(paragraphs), "utf-8")
    return name


def table(texts):
    return write("in.csv", "\n".join(["id,text", *(f"n{number},{text}" for number, text in enumerate(texts))]))


def contents(index):
    return sorted((hit.source, hit.text) for hit in index.search("tea", 10**6))


def test_a_running_head_is_indexed_once(model):
    def page(number):
        head = "The kettle" if number % 2 else "Acme and sons"
        return [[head], [f"Step {number} is easy."], [f"Total: {number * number * 7}"], [f"Page {number + 2} of 8"]]

    documents.pdf("docs/a.pdf", *map(page, range(1, 7)))
    text = "\n".join(text for _, text in contents(mirada.index("docs", "docs.index", model)))
    assert [text.count(each) for each in ("The kettle", "Acme", "of 8", "is easy", "Total")] == [1, 1, 1, 6, 6]


@pytest.mark.parametrize("measure", ["cosine", "dot", "euclidean", "manhattan"])
def test_scores_are_the_models_own_with_its_prompts_and_measure(saved, measure):
    folder = Path(shutil.copytree(saved("bert")[0], "model"))
    settings = {"prompts": {"query": "Find: ", "passage": "Text: "}, "similarity_fn_name": measure}
    (folder / "config_sentence_transformers.json").write_text(json.dumps(settings))
    mirada.index(table(TEXTS), "a.index", "model")
    hits, expected = mirada.Index("a.index").search("tea", 5), np.array(mirada.load(folder).similarity("tea", TEXTS))
    best = np.argsort(-expected)[:5]
    assert [(x.source, x.text, x.cells) for x in hits] == [
        (f"in.csv, line {at + 2}", TEXTS[at], {"id": f"n{at}"}) for at in best
    ]
    tiny.assert_close([hit.score for hit in hits], expected[best])


def test_a_list_own_prompts_and_several_queries(model):
    texts = pd.Series([TEXTS[0], None, TEXTS[1], TEXTS[0]])
    index = mirada.index(texts, "a.index", model, query_prompt="query: ", document_prompt="passage: ")
    assert contents(index) == [("row 1", TEXTS[0]), ("row 3", TEXTS[1]), ("row 4", TEXTS[0])]
    assert (len(index), index.changes.embedded) == (3, 2)
    index = mirada.index(TEXTS[:1], "a.index")
    expected = model.similarity("query: tea", f"passage: {TEXTS[0]}")
    first, missing = index.search(pd.Series(["tea", None]))
    assert [hit.score for hit in first] == [pytest.approx(expected, abs=1e-5)] and missing == []
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(index.search, TEXTS)) == list(map(index.search, TEXTS))


def test_passages_have_their_file_and_place(model, capsys):
    documents.pdf("docs/a.PDF", [["Kettles"], [KETTLE]], [[BOILER], ["2"]], [["3"]])
    documents.word("docs/b.docx", "Tea", "It is hot.", "Rice", "It is white.")
    Path("docs/sub").mkdir()
    write("docs/sub/c.md", "# Soup", "It is thin.", "# Cake", "It is sweet.")
    for name in ("docs/.hidden.txt", "docs/~$b.docx", "docs/photo.jpg", "docs/t.csv"):
        write(name, "text\nUnseen.")
    index = mirada.index("docs", "docs/own.index", model)
    assert contents(index) == [
        (f"docs{os.sep}a.PDF, page 1", f"Kettles\n{KETTLE}"),
        (f"docs{os.sep}a.PDF, page 2", BOILER),
        (f"docs{os.sep}b.docx, paragraph 1", "Tea\nIt is hot."),
        (f"docs{os.sep}b.docx, paragraph 3", "Rice\nIt is white."),
        (f"{Path('docs/sub/c.md')}, line 1", "# Soup\nIt is thin."),
        (f"{Path('docs/sub/c.md')}, line 5", "# Cake\nIt is sweet."),
    ]
    assert "(1 .jpg, 1 .csv). To read tables too" in capsys.readouterr().err
    assert mirada.index("docs", "docs/own.index", column="text").changes.embedded == 1


def test_plain_text_is_a_list_unless_it_has_paragraphs(model):
    assert len(mirada.index(write("list.txt", "\n".join(TEXTS)), "a.index", model)) == len(TEXTS)
    wrapped = "The kettle switches itself off when the\nwater boils, and so it can be left by\nitself."
    assert contents(mirada.index(write("prose.txt", wrapped), "b.index", model, truncate=True)) == [
        ("prose.txt, line 1", wrapped)
    ]
    assert len(mirada.index("prose.txt", "b.index", lines=True)) == 3


@pytest.fixture(scope="module")
def encoder(model, tmp_path_factory):
    return mirada.index(["Tea"], tmp_path_factory.mktemp("index") / "a.index", model)._encoder


@given(st.lists(st.sampled_from([*TEXTS[:3], " ", " ", "\n", "鰻" * 40, "word " * 30, "Dr. Ng"]), max_size=30))
def test_a_long_text_is_cut_into_passages_that_fit_and_lose_nothing(encoder, pieces):
    text = "".join(pieces).strip() + " " + "end " * 60 + "end."
    passages = list(encoder.passages(Block(text, "line", list(range(text.count("\n") + 1)))))
    assert "".join("".join(each.text for each in passages).split()) == "".join(text.split())
    assert max(len(each.text.encode()) for each in passages) <= 88
    assert all(each.text.split("\n")[0] in text.split("\n")[each.number] for each in passages)


def test_an_update_embeds_only_new_text_and_equals_a_fresh_index(model, monkeypatch):
    for number, text in enumerate(TEXTS[:4]):
        write(f"docs/{number}.txt", f"Part {number}", text, "Ending", KETTLE)
    opened = mirada.index("docs", "a.index", model)
    assert opened.changes.embedded == 5 and len(contents(opened)) == 8
    Path("docs/0.txt").unlink(), Path("docs/1.txt").rename("docs/moved.txt")
    write("docs/2.txt", "New", BOILER, "Part 2", TEXTS[2])
    changes = mirada.index("docs", "a.index").changes
    assert (changes.embedded, changes.removed) == (1, 1) and TEXTS[0].encode() not in Path("a.index").read_bytes()
    assert contents(opened) == contents(mirada.index("docs", "b.index", model))

    Path("docs").rename("papers")
    assert mirada.index("papers", "a.index").changes.embedded == 0
    assert opened.search("tea")[0].file.startswith("papers")
    monkeypatch.setattr(indexing, "Reading", None), monkeypatch.setattr(Encoder, "recorded", None)
    assert len(mirada.index("papers", "a.index")) == 6  # with nothing read or loaded


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_a_run_that_is_killed_in_mid_save_loses_nothing(model, capsys):
    before = contents(mirada.index(table(TEXTS[:2]), "a.index", model))
    table(TEXTS[::-1])
    script = """if True:
        import os, mirada
        from mirada.retrieval import store, writing
        writing.BATCH, calls, add = 4, [], store.Store.add_passage
        def add_or_die(self, *arguments):
            self._execute("PRAGMA cache_size = 1")  # so that the file itself is half written
            add(self, *arguments), calls.append(1), len(calls) == 9 and os.kill(os.getpid(), 9)
        store.Store.add_passage = add_or_die
        mirada.index("in.csv", "a.index")
    """
    assert subprocess.run([sys.executable, "-c", script]).returncode == -9
    assert contents(mirada.Index("a.index", model)) == before and "is unfinished" in capsys.readouterr().err
    resumed = mirada.index("in.csv", "a.index", model)
    assert resumed.changes.embedded == 3 and resumed.info()["finished"]
    assert contents(resumed) == contents(mirada.index("in.csv", "b.index", model))
    assert sorted(os.listdir()) == ["a.index", "b.index", "docs", "in.csv"]  # noqa: PTH208


def test_a_rebuild_leaves_the_old_index_until_it_is_complete(model, saved, monkeypatch):
    monkeypatch.setattr(writing, "BATCH", 4)
    before, other = contents(mirada.index(table(TEXTS), "a.index", model)), saved("distilbert")[0]
    with pytest.raises(InputError, match=r"was made with the model .*bert.*overwrite"):
        mirada.index("in.csv", "a.index", other)
    with pytest.raises(ZeroDivisionError):
        mirada.index("in.csv", "a.index", other, overwrite=True, progress=lambda _, done: 1 / (done < 7))
    assert contents(mirada.Index("a.index", model)) == before
    rebuilt = mirada.index("in.csv", "a.index", other, overwrite=True)
    assert (rebuilt.changes.embedded, rebuilt.info()["model"], contents(rebuilt)) == (5, str(other), before)


def test_of_two_runs_at_once_the_later_finishes(model, monkeypatch):
    monkeypatch.setattr(writing, "BATCH", 4)
    later = []

    def start_another(_, done):
        later.extend([mirada.index("in.csv", "a.index", model)] if done and not later else [])

    with pytest.raises(InputError, match="Another run"):
        mirada.index(table(TEXTS), "a.index", model, progress=start_another)
    assert len(later[0]) == len(TEXTS) and later[0].info()["finished"]


def test_a_file_that_breaks_is_reported_and_keeps_its_passages(cli):  # noqa: F811
    documents.word("docs/a.docx", KETTLE), write("docs/b.txt", BOILER)
    assert (
        cli("index docs --out a.index @bert").err
        == "a.index holds 2 passages from 2 files. This run embedded 2 and removed 0.\n"
    )
    write("docs/a.docx", "broken"), Path("docs/c.txt").write_bytes(BOILER.encode("cp1252")), write("docs/d.txt", "Tea")
    status, out, err = cli("index docs --out a.index --json")
    assert status == 1 and "a.docx is damaged" in err and "c.txt, line 1" in err
    assert json.loads(out).items() >= {"passages": 3, "embedded": 1, "failed": 2}.items()


def test_a_mistake_changes_nothing(model, saved):
    before = contents(mirada.index(table(TEXTS), "a.index", model))
    write("notes.txt", "Mine")
    with closing(sqlite3.connect("own.db")) as database:
        database.execute("CREATE TABLE mine (x)")
    for source, out, options, words in [
        ("in.csv", "a.index", {"column": "txet"}, "no column 'txet'"),
        ("in.csv", "new.index", {"column": "txet", "model": model}, "no column 'txet'"),
        ("in.csv", "a.index", {"document_prompt": "passage: "}, "other settings"),
        ("in.csv", "a.index", {"query_prompt": "qeury"}, "no prompt named"),
        ("in.csv", "a.index", {"colum": "text"}, "no option colum"),
        ("notes.txt", "a.index", {}, "is the index of in.csv"),
        ("docs", "a.index", {"overwrite": True}, "holds no PDF"),
        (write("empty.csv", "id,text"), "a.index", {"overwrite": True, "model": model}, "no text to index"),
        ("missing", "a.index", {}, "not a file or a folder"),
        ("in.csv", "notes.txt", {}, "not an index"),
        ("in.csv", "own.db", {}, "not an index"),
        ("in.csv", "in.csv", {"overwrite": True}, "also the input"),
        (".", "notes.txt", {"overwrite": True}, "also the input"),
        ("in.csv", "docs", {}, "not a file"),
        ("in.csv", "new.index", {"model": saved("gpt2")[0]}, "can't do embed"),
        (pd.DataFrame({"text": TEXTS}), "new.index", {}, "one column"),
    ]:
        with pytest.raises(InputError, match=words):
            mirada.index(source, out, **options)
    index = mirada.Index("a.index", model)
    assert contents(index) == before and index.info()["finished"] and index.info()["layout"] == {}
    assert Path("notes.txt").read_text() == "Mine" and not Path("new.index").exists()


def test_a_changed_model_a_newer_format_and_damage_are_refused(saved):
    mirada.index(TEXTS, "a.index", shutil.copytree(saved("bert")[0], "model")).close()
    Path("model").rename("moved")
    with pytest.raises(mirada.CheckpointError, match="name its new place"):
        mirada.Index("a.index").search("tea")
    assert mirada.Index("a.index", "moved").search("tea")
    tiny.edited(Path("moved"), Path("model"), hidden_act="relu")
    with pytest.raises(InputError, match="its files have changed"):
        mirada.Index("a.index").search("tea")
    Path("cut.index").write_bytes(Path("a.index").read_bytes()[:50_000])
    with closing(sqlite3.connect("a.index")) as database:
        database.execute("PRAGMA user_version = 2")
    for name, words in (("a.index", "newer version"), ("cut.index", "damaged"), ("docs", "not an index")):
        with pytest.raises(InputError, match=words):
            mirada.Index(name, "moved").search("tea")


def test_the_default_model_suits_the_documents_language(saved, monkeypatch, capsys):
    monkeypatch.setattr(hub, "locate", lambda name, *_: saved("bert" if "multilingual" in name else "distilbert")[0])
    english, others = (catalogue.FOR_TEXT["embed"][language] for language in ("en", "es"))
    documents.pdf("docs/a.pdf", [[KETTLE]])
    index = mirada.index("docs", "a.index")
    assert index.info()["model"] == english and index.search("How does it switch off?")
    assert "only English" not in capsys.readouterr().err
    index.search("¿Cómo se apaga el hervidor?")
    assert "query seems to be in Spanish" in capsys.readouterr().err
    documents.pdf("docs/b.pdf", [[BOILER]])
    mirada.index("docs", "a.index")
    assert "--language es --overwrite" in capsys.readouterr().err
    assert mirada.index("docs", "b.index").info()["model"] == others
    assert mirada.index("docs", "a.index", language="es", overwrite=True).info()["model"] == others


def test_searching_reranking_and_answering_with_the_default_models(cli, real):  # noqa: F811
    for task in ("rerank", "answer", "embed"):
        real(catalogue.FOR_TEXT[task]["en"])
    documents.pdf("docs/kettle.pdf", [[KETTLE]], [["The kettle has a guarantee of three years."]])
    documents.word("docs/oven.docx", "The oven has a guarantee of five years.")
    question, source = "How long is the kettle's guarantee?", f"docs{os.sep}kettle.pdf, page 2"
    assert cli("index docs --out a.index").status == 0
    assert cli(f'answer --index a.index "{question}"').out == f"three years\n    {source}\n"
    assert cli(f'search a.index "{question}" --top 1').out.endswith(
        f"  {source}\n    The kettle has a guarantee of three years.\n"
    )
    hits = json.loads(cli(f'search a.index "{question}" --rerank --json').out)
    ranked = real(catalogue.FOR_TEXT["rerank"]["en"]).rerank(question, [hit["text"] for hit in hits])
    assert [hit["score"] for hit in hits] == [round(each.score, 6) for each in ranked] and hits[0]["number"] == 2


def test_the_commands_write_tables_and_take_files_of_queries(cli, model):  # noqa: F811
    index = mirada.index(table(TEXTS), "a.index", model)
    assert cli("search a.index tea --top 2 --out hits.csv") == (0, "", "")
    assert [(row["id"], row["place"]) for row in rows("hits.csv")] == [
        (hit.cells["id"], hit.place) for hit in index.search("tea", 2)
    ]
    write("asked.csv", "question\ntea\nrice")
    assert cli("search a.index -i asked.csv -o found.csv").status == 0
    assert [row["source"] for row in rows("found.csv")] == [x[0].source for x in index.search(["tea", "rice"])]
    assert cli("answer @bert-span --index a.index -i asked.csv -o answers.csv").status == 0
    assert {"answer", "answer_source"} < rows("answers.csv")[1].keys()
    for line, words in [
        ("search a.index ' '", "query is empty"),
        ("search docs tea", "first make an index"),
        ("search a.index tea --out a.index --overwrite", "also the input"),
        ("search a.index tea @distilbert", "is another model"),
        ("answer Who? Tea --index a.index", "not both"),
        ("answer Who? Tea --rerank", "needs --index"),
    ]:
        assert_refused(cli(line), words)


def test_an_answer_in_a_models_own_words_names_all_that_it_read(model, saved):
    index = mirada.index(TEXTS, "a.index", model)
    (answer,) = index.answer("Who?", model=saved("t5")[0], passages=2, max_new_tokens=6)
    assert answer.sources == index.search("Who?", 2)
