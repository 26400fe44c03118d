"""The readers, the metrics against figures worked out on paper, and the command on tiny checkpoints."""

import json
import math
import re
from types import SimpleNamespace

import pytest
import tiny
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.stats import pearsonr, spearmanr
from sklearn.metrics import accuracy_score, f1_score

from mirada import Answer, Entity, InputError, Label
from mirada.cli import run
from mirada.evaluation import Layout, Span, default_model, evaluate, metrics, read_examples
from mirada.evaluation.conll import spans_of

CONLL = "-DOCSTART- O\n\n# id = 1\nAda B-PER\nKing I-PER\nsaw O\n@Lleida B-LOC\n\t\n#fog O\nÈze B-LOC\n"
QUESTIONS = [{"question": "Who?", "answers": [{"text": "Zoë"}, {"text": "Zoë Mas"}]}]
SQUAD = json.dumps({"data": [{"paragraphs": [{"context": "Zoë Mas rows.", "qas": QUESTIONS}]}]}, indent=1)
FILES = {
    "classify": ("a.csv", "text,label\ngood,1\nbad,Negative\n", [("good", "1"), ("bad", "Negative")]),
    "similarity": ("a.csv", 'a b,"c, d",4.5\ne,f,0\n', [(("a b", "c, d"), 4.5), (("e", "f"), 0)]),
    "answer": ("a.json", SQUAD, [(("Who?", "Zoë Mas rows."), ["Zoë", "Zoë Mas"])]),
    "translate": ("a.tsv", "source\ttarget\ncat\tgat\n", [("cat", "gat")]),
    "perplexity": ("a.txt", "One.\n\nTwo.\n", [("One.\n\nTwo.", None)]),
    "entities": (
        "a.conll",
        CONLL,
        [(["Ada", "King", "saw", "@Lleida"], [(0, 2, "PER"), (3, 4, "LOC")]), (["#fog", "Èze"], [(1, 2, "LOC")])],
    ),
}
SAVED_AS = {
    "plain": lambda text: text,
    "windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "padded": lambda text: "\n" + text + "\n\n",
    "unended": str.rstrip,
}


@pytest.fixture
def write(tmp_path):
    def save(name, text):
        (tmp_path / name).write_bytes(text.encode())
        return tmp_path / name

    return save


def fake(labels=(), **methods):
    return SimpleNamespace(info=lambda: {"name": "fake", "labels": list(labels)}, **methods)


def parrot(*labels):
    """Gives each text as its label."""
    return fake(labels, classify=lambda texts: [[Label(text, 1.0)] for text in texts])


def contents(*arguments):
    return [(example.input, example.gold) for example in read_examples(*arguments)]


@pytest.mark.parametrize("saved_as", SAVED_AS)
@pytest.mark.parametrize("task", FILES)
def test_a_file_reads_the_same_however_it_was_saved(task, saved_as, write):
    name, text, expected = FILES[task]
    assert contents(task, write(name, SAVED_AS[saved_as](text))) == expected


@pytest.mark.parametrize(
    ("task", "name", "text", "expected"),
    [
        ("classify", "a.tsv", "label\tpremise\thypothesis\n0\tp\th\n", (("p", "h"), "0")),
        ("classify", "a.jsonl", '{"text": "t", "label": 0}\n', ("t", "0")),
        ("classify", "a.tsv", "t\t0\n", ("t", "0")),
        ("similarity", "a.csv", "score;sentence1;sentence2\n;;\n4,5;a;b\n", (("a", "b"), 4.5)),
        ("answer", "a.json", '{"question": "q", "context": "c", "answers": {"text": ["a"]}}', (("q", "c"), ["a"])),
        ("answer", "a.csv", 'context,question,answer\nc,q,"[""a"", ""b""]"\n', (("q", "c"), ["a", "b"])),
    ],
)
def test_other_table_layouts(task, name, text, expected, write):
    assert contents(task, write(name, text)) == [expected]


@pytest.mark.parametrize(
    ("task", "name", "text", "message"),
    [
        ("classify", "a.csv", "text,label\na,1\nb,\n", "line 3: the column 'label' is empty"),
        ("classify", "a.csv", "text,label\na,1\nb,c,1\n", "line 3: it has 3 cells"),
        ("classify", "a.csv", "text,label\n", "holds no examples"),
        ("similarity", "a.csv", "a,b,1\nc,d,nan\n", "line 2: the score 'nan' is not a number"),
        ("entities", "a.conll", "a O\nb\n", "line 2: expected a word and its tag"),
        ("entities", "a.conll", "a O NN\n", "line 1: 'NN' is not a tag"),
        ("entities", "a.conll", "1 a O\n2 b O\n3 c O\n", "--column 2"),
        ("answer", "a.json", '{\n"data": [\n}', "line 3: it is not valid JSON"),
        ("answer", "a.json", SQUAD.replace('"Who?"', "null"), "data[0].paragraphs[0].qas[0]: 'question' is missing"),
        ("translate", "a.en", "cat\n", "--reference"),
        ("detect", "a.csv", "", "choose from classify"),
    ],
)
def test_bad_data_is_reported_before_any_model_is_touched(task, name, text, message, write):
    with pytest.raises(InputError, match=re.escape(message)) as caught:
        evaluate(None, task, write(name, text))
    assert "\n" not in str(caught.value)


def test_parallel_files_must_line_up(write):
    source = write("a.en", "cat\n\ndog\n")
    assert contents("translate", source, Layout(reference=write("a.ca", "gat\n\ngos\n\n")), 1) == [("cat", "gat")]
    for text, message in [("gat\ngos\n", "has 3 lines, but .* has 2"), ("\nx\ngos", "a.ca, line 1: it is empty")]:
        with pytest.raises(InputError, match=message):
            read_examples("translate", source, Layout(reference=write("a.ca", text)))


def test_picture_classes_take_turns_and_are_checked(tmp_path, write):
    for name in ("cat/1.png", "cat/2.png", "dog/1.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.new("RGB", (4, 4)).save(tmp_path / name)
    examples = read_examples("classify", tmp_path, limit=2)
    assert [example.gold for example in examples] == ["cat", "dog"]
    assert "vit" in default_model("classify", examples, None)
    write("dog/2.png", "damaged")
    with pytest.raises(InputError, match=r"2\.png is not a picture"):
        read_examples("classify", tmp_path)


@pytest.mark.parametrize("tags", ["B-X I-X B-X O B-Y", "I-X I-X B-X O I-Y", "B-X E-X S-X O S-Y", "B-X L-X U-X O U-Y"])
def test_tagging_schemes(tags):
    assert spans_of(tags.split()) == [Span(0, 2, "X"), Span(2, 3, "X"), Span(4, 5, "Y")]


def test_gold_labels_are_names_in_any_case_or_numbers(write):
    path = write("a.csv", "text,label\nNEG,neg\nPOS,1.0\nPOS,0\nPOS,happy\n")
    with pytest.raises(InputError, match="line 5: the model has no label 'happy'; it has 0 'NEG', 1 'POS'"):
        evaluate(parrot("NEG", "POS"), "classify", path)
    done = []
    scores = evaluate(parrot("NEG", "POS"), "classify", path, rename={"happy": "pos"}, progress=done.append)
    assert (scores["accuracy"], scores["macro_f1"], done) == (75, pytest.approx(50 * (2 / 3 + 4 / 5)), [4])


@pytest.mark.parametrize(("labels", "gold"), [(["1 star", "2 stars"], "1"), (["tabby, tabby cat", "pug"], "Tabby_cat")])
def test_labels_that_are_numbered_or_list_synonyms(labels, gold, write):
    assert evaluate(parrot(*labels), "classify", write("a.tsv", f"text\tlabel\n{labels[0]}\t{gold}"))["accuracy"] == 100


def test_entities_count_by_the_files_words(write, capsys):
    found = {"Ada": [Entity("Ada", "PER", 0, 3, 1), Entity("Lleida", "LOC", 14, 20, 1)], "#fo": []}
    model = fake(["O", "B-PER", "B-LOC"], entities=lambda texts: [found[text[:3]] for text in texts])
    scores = evaluate(
        model, "entities", write("a.conll", CONLL.replace("LOC", "location").replace("#fog O", "#fog B-x"))
    )
    assert (scores["precision"], scores["recall"]) == (50, 25)
    assert scores["f1_by_label"] == {"LOC": pytest.approx(200 / 3), "PER": 0, "x": 0}
    assert "no entity type x" in capsys.readouterr().err
    with pytest.raises(InputError, match="line 1: the model has no entity type gene; it has PER, LOC"):
        evaluate(model, "entities", write("a.conll", "Ada B-gene"))


def test_squad_ignores_case_articles_and_punctuation(write):
    scores = metrics.squad([["x", "The Ebro"], ["red wine vinegar"], ["y"]], ["ebro!", "a red wine", ""])
    assert scores == pytest.approx({"exact_match": 100 / 3, "f1": (100 + 80) / 3})
    model = fake(answer=lambda questions, contexts: [[Answer(text[:3], 0, 3, 1)] for text in contexts])
    assert evaluate(model, "answer", write("a.json", SQUAD))["exact_match"] == 100


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(1, 7)), min_size=1, max_size=40))
def test_scores_equal_those_of_scikit_learn_and_scipy(pairs):
    gold, predicted = zip((0, 2), (1, 1), *pairs, strict=True)
    f1 = f1_score(gold, predicted, average="macro", zero_division=0)
    expected = accuracy_score(gold, predicted), f1, spearmanr(gold, predicted)[0], pearsonr(gold, predicted)[0]
    scores = metrics.classification(gold, predicted) | metrics.correlation(gold, predicted)
    assert [score / 100 for score in scores.values()] == pytest.approx(expected, abs=1e-9)


def test_correlation_and_bleu(write):
    model = fake(similarity=lambda firsts, seconds: [len(text) ** 2 for text in firsts])
    scores = evaluate(model, "similarity", write("a.csv", "a,x,1\nbb,x,2\nccc,x,3\n"))
    assert (scores["spearman"], scores["pearson"]) == pytest.approx((100, 98.974), abs=1e-3)
    with pytest.raises(InputError, match="two different scores"):
        metrics.correlation([1, 1], [1, 2])
    model = fake(translate=lambda texts, target: [SimpleNamespace(text=text) for text in texts])
    scores = evaluate(model, "translate", write("a", "a b c d"), reference=write("b", "a b c d e"), target="de")
    assert scores["bleu"] == pytest.approx(100 * math.exp(1 - 5 / 4))  # only the brevity penalty


def test_rouge_counts_wide_characters_and_keeps_marks_in_their_words():
    assert metrics.rouge(["北京下雨"], ["北京下雪。"])["rouge1"] == 75
    assert metrics.rouge(["किताब"], ["कुतुब"])["rouge1"] == 0


def test_perplexity_weighs_rows_by_their_tokens(llama, write):
    scores = evaluate(llama, "perplexity", write("a.csv", "text\nab\ncdefgh\n"))
    assert scores["perplexity"] == pytest.approx(llama.perplexity("ab") ** 0.25 * llama.perplexity("cdefgh") ** 0.75)
    with pytest.raises(InputError, match=r"^(?!.*line).*can't do classify"):
        evaluate(llama, "classify", write("a.csv", "text,label\na,0\n"))


def test_the_command(tmp_path, write, capsys):
    config = hf.BertConfig(**tiny.COMMON, intermediate_size=8, id2label={0: "sad", 1: "glad"})
    hf.BertForSequenceClassification(config).save_pretrained(tmp_path / "bert")
    tiny.save_tokenizer(tmp_path / "bert")
    data = str(write("a.csv", "text,label\nsame,SAD\nsame,1\nother,angry\n"))
    command = ["evaluate", "classify", "-m", str(tmp_path / "bert")]
    assert run([*command, data, "--limit", "2", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["accuracy"] == 50
    assert run([*command, "--input", data, "--rename", "angry=sad", "--out", str(tmp_path / "scores.csv")]) == 0
    assert "task,model,examples,accuracy,macro_f1" in (tmp_path / "scores.csv").read_text("utf-8")
    for extra, message in [
        ([data], "line 4: the model has no label"),
        ([], "--input"),
        ([data, "--to", "de"], "is for"),
    ]:
        assert run([*command, *extra]) == 1
        assert message in capsys.readouterr().err
