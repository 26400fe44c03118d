"""Each page's samples run from top to bottom, beside the files that they name, and its links lead somewhere."""

import json
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from urllib.request import Request, urlopen

import documents
import gguf_files
import lessons
import openpyxl
import pytest
import typer
from downloads import skip_if_unreachable
from PIL import Image
from serving import serving

import mirada
from mirada.checkpoints import hub
from mirada.cli import run
from mirada.cli.app import app
from mirada.training.plan import Plan

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(python|sh|console)\n(.*?)^```", re.MULTILINE | re.DOTALL)
WITH_SAMPLES = [page for page in PAGES if BLOCK.search(page.read_text("utf-8"))]
# These wait, take minutes, or would empty the cache of whoever runs the tests.
ONLY_PARSED = re.compile(r"mirada (lab|compare)\b|mirada serve$|mirada chat$|mirada cache .*--clear|torchrun")
ADDRESS = "127.0.0.1:8000"
SMALLER = {
    "HuggingFaceTB/SmolLM2-360M": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolLM2-360M-Instruct": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "distilbert/distilbert-base-uncased": "sentence-transformers/all-MiniLM-L6-v2",
    "Helsinki-NLP/opus-mt-en-de": "google-t5/t5-small",
    "HuggingFaceTB/SmolLM2-1.7B-Instruct": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolLM3-3B": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "gpt2": "openai-community/gpt2",
    "ibm-granite/granite-3.1-1b-a400m-instruct": "HuggingFaceTB/SmolLM2-135M-Instruct",
}


def workbook(name, *rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    book.save(name)


@pytest.fixture
def desk(tmp_path, monkeypatch, saved):
    """The samples' files. Large models give way to small ones, and training stops after two steps."""
    monkeypatch.chdir(tmp_path)
    Path("dev.csv").write_bytes(lessons.reviews(tmp_path, 8).read_bytes())
    Path("dev.conll").write_bytes(lessons.tagged(tmp_path, 3).read_bytes())
    lessons.written(Path("r.csv"), ["id,text", "1,I love it"])
    lessons.written(Path("dev.tsv"), ["sentence\tlabel", "I love it\t1", "I hate it\t0"])
    lessons.written(Path("stsb-en-dev.csv"), ["A cat.,A kitten.,4.0", "A cat.,A lorry.,0.2", "Rain.,It rains.,4.5"])
    for name in ("train", "val"):
        lessons.written(Path(f"{name}.en"), ["The house is small.", "The cat is black."])
        lessons.written(Path(f"{name}.de"), ["Das Haus ist klein.", "Die Katze ist schwarz."])
    workbook("reviews.xlsx", ["id", "text"], [1, "I love this kettle"])
    workbook("encuesta.xlsx", ["id", "Edad", "Opinión"], [1, 30, "Me gusta mucho la casa."])
    for name in ("photos", "corpus"):
        Path(name).mkdir()
    lessons.text(Path("corpus"), 20)
    documents.manuals("manuals")
    lessons.written(Path("faq.csv"), ["id,text", "7,Refunds take a week.", "8,We deliver on weekdays."])
    for name in ("coffee.png", "cat.png", "photos/a.png"):
        Image.new("RGB", (200, 30), "teal").save(name)
    gguf_files.write(Path("model.gguf"), *gguf_files.converted(saved("llama-biased")[1]))

    stand_ins = {**SMALLER, "Helsinki-NLP/opus-mt-es-en": saved("marian")[0]}

    def locate(name, revision, check, locate=hub.locate):
        with skip_if_unreachable(name):
            return locate(stand_ins.get(name, name), revision, check)

    monkeypatch.setattr(hub, "locate", locate)
    monkeypatch.setattr(Plan, "progress", lambda self, step, *_: min(1.0, step / 2))
    monkeypatch.setattr("webbrowser.open", lambda address: True)


class Reader:
    """Follows one page. A server that it starts stays up, on a free port in place of the page's."""

    def __init__(self, stack):
        self.stack, self.names, self.address = stack, {}, ADDRESS

    def python(self, code):
        exec(code.replace(ADDRESS, self.address), self.names)

    def shell(self, line):
        words = shlex.split(line, comments=True)
        if words[:2] == ["python", "-X"]:
            subprocess.run(line.replace("python", shlex.quote(sys.executable), 1), shell=True, check=True)
        elif words[:1] == ["curl"]:
            request = Request(words[1].replace(ADDRESS, self.address), words[5].encode(), dict([words[3].split(": ")]))
            assert json.load(urlopen(request))["data"]
        elif words[:1] in (["mirada"], ["torchrun"]):
            name, *arguments = words[words.index("mirada") + 1 :]
            if ONLY_PARSED.match(" ".join(words)):
                parsed(name, arguments)
            elif name == "serve":
                self.serve(parsed(name, arguments))
            else:
                assert run([name, *arguments]) == 0, line

    def serve(self, flags):
        names = [*(aliases := flags["alias"]), *flags["model"][len(aliases) :]]
        site = self.stack.enter_context(serving(dict(zip(names, map(mirada.load, flags["model"]), strict=True))))
        self.address = f"127.0.0.1:{site.port}"


def parsed(name, arguments):
    return typer.main.get_command(app).commands[name].make_context(name, arguments).params


@pytest.mark.parametrize("page", WITH_SAMPLES, ids=lambda page: page.stem)
def test_samples_run(page, desk):
    with ExitStack() as stack:
        reader = Reader(stack)
        for language, code in BLOCK.findall(page.read_text("utf-8")):
            if language == "python":
                reader.python(code)
            for line in code.replace("\\\n", " ").splitlines():
                if language == "sh" or line.startswith("$ "):
                    reader.shell(line.removeprefix("$ "))


def test_examples_in_help_are_valid_commands():
    for name, command in typer.main.get_command(app).commands.items():
        shown = command.get_help(command.make_context(name, [], resilient_parsing=True)).splitlines()
        for line in command.examples:
            assert f"  {line}" in shown and shlex.split(line)[:2] == ["mirada", name]
            command.make_context(name, shlex.split(line)[2:])


def test_quoted_lines_are_in_the_source():
    """A block marked `py` is quoted, not run. A comment above each paragraph names its file."""
    (quoted,) = re.findall(r"^```py\n(.*?)^```", (ROOT / "docs/teaching.md").read_text("utf-8"), re.M | re.S)
    for comment, *lines in map(str.splitlines, quoted.split("\n\n")):
        source = (ROOT / "src/mirada/nn" / comment.split()[1].rstrip(":")).read_text("utf-8")
        assert lines and all(line in source for line in lines), comment


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", BLOCK.sub("", page.read_text("utf-8"))):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings]
