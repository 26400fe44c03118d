"""Clients that mean another tokenizer, that must not see each other's prompts, or that stop reading."""

import http.client
import json
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import closing, contextmanager
from urllib.parse import urlsplit

import openai
import pytest
from serving import LETTERS, Site, serving, until
from tiktoken.model import MODEL_PREFIX_TO_ENCODING, MODEL_TO_ENCODING

import mirada
from mirada.server import limits
from mirada.server.completion_fields import OPENAI_MODEL

HELLO = [{"role": "user", "content": "Hello"}]
# A stream of some megabytes, which is more than the system holds for a connection.
LARGE = {"prompt": ["a" * 190] * 100, "max_tokens": 0, "echo": True, "logprobs": 20, "stream": True}

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # as the client calls /v1/completions


@pytest.fixture(scope="module")
def site(saved):
    names = {"llama": "llama", "gpt-4o-mini": "llama", "bert": "bert", "text-embedding-ada-002": "bert"}
    with serving({name: mirada.load(saved(tiny)[0], threads=1) for name, tiny in names.items()}) as site:
        yield site


@pytest.mark.parametrize("name", ["text-embedding-ada-002", "bert"])
@pytest.mark.parametrize("ids", [[[40, 11, 30], [32, 13]], [32, 13], [[9906, 1917]]], ids=str)
def test_ids_are_not_embedded_unless_they_are_said_to_be_the_models(site, name, ids):
    """LangChain sends lists of OpenAI's ids, whatever the model's name, and many are in any model's range."""
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False") as caught:
        site.client.embeddings.create(model=name, input=ids)
    assert (caught.value.param, caught.value.code) == ("input", "foreign_token_ids")


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("completions", {"prompt": [[40, 11]], "echo": True, "logprobs": 1}),
        ("completions", {"prompt": [40, 11]}),
        ("completions", {"prompt": "a", "logit_bias": {"40": 100}}),
        ("chat/completions", {"messages": HELLO, "logit_bias": {"40": 100}}),
    ],
    ids=str,
)
def test_ids_that_come_with_the_name_of_an_openai_model_are_taken_for_openais(site, route, body):
    body = body | {"max_tokens": 2}
    assert site.ask(f"/v1/{route}", body | {"model": "gpt-4o-mini"}).body["error"]["code"] == "foreign_token_ids"
    expected = site.post(route, model="llama", **body)["choices"]
    assert site.post(route, model="gpt-4o-mini", model_token_ids=True, **body)["choices"] == expected


def test_embeddings_take_a_prompt_by_its_name_or_its_text(saved, tmp_path):
    folder = shutil.copytree(saved("bert")[0], tmp_path / "prompted")
    (folder / "config_sentence_transformers.json").write_text(json.dumps({"prompts": {"query": "Find: "}}))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling" / "config.json").write_text(json.dumps({"pooling_mode": "mean"}))
    modules = [
        {"path": path, "type": f"sentence_transformers.models.{path[2:] or 'Transformer'}"}
        for path in ("", "1_Pooling")
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    model = mirada.load(folder, threads=1)
    with serving({"bert": model}) as site:
        for prompt, text in (("query", "Find: tea"), ("Say: ", "Say: tea"), (None, "tea")):
            (reply,) = site.post("embeddings", input="tea", prompt=prompt, normalize=False)["data"]
            assert reply["embedding"] == model.embed(text).tolist()
        for prompt, words in (("qeury", "no prompt named qeury"), ("a " * 500, "prompt counted for each text")):
            response = site.ask("/v1/embeddings", {"input": ["tea"] * 2048, "prompt": prompt})
            assert response.status == 400 and words in response.body["error"]["message"]


def test_text_needs_no_such_statement(site):
    assert site.post("completions", model="gpt-4o-mini", prompt=["a"], logit_bias={}, max_tokens=1)["choices"]


def test_the_names_are_those_for_which_tiktoken_has_a_vocabulary_of_its_own():
    names = [*MODEL_TO_ENCODING, *(prefix + "1" for prefix in MODEL_PREFIX_TO_ENCODING)]
    other_routes, open_weights = ("embedding", "similarity", "search", "edit"), ("gpt2", "gpt-2", "gpt-oss")
    names = [name for name in names if not any(word in name for word in other_routes + open_weights)]
    assert len(names) > 20 and all(map(OPENAI_MODEL.fullmatch, names))
    assert not any(
        map(OPENAI_MODEL.fullmatch, ["gpt2", "openai-community/gpt2", "chat", "ada-tuned", "olmo", "text-1"])
    )


def stalled(site, body):
    """A connection whose answer has begun, and of which no more is read."""
    connection = site.send("/v1/completions", body)
    connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    response = connection.getresponse()
    assert response.status == 200
    return closing(response)


@pytest.mark.skipif(sys.platform != "linux", reason="needs TCP_USER_TIMEOUT")
def test_a_client_that_stops_reading_loses_its_place(llama, monkeypatch):
    monkeypatch.setattr(limits, "REQUESTS", 1)
    monkeypatch.setattr(limits, "UNREAD_SECONDS", 0.5)
    with serving({"llama": llama}) as site, stalled(site, LARGE) as response:
        until(lambda: site.ask("/v1/completions", {"max_tokens": 1}).status == 200)
        with pytest.raises((ConnectionError, http.client.IncompleteRead)):
            response.read()


@contextmanager
def command(folder, seconds):
    flags = ["-m", str(folder), "--port", "0", "--threads", "1", "--shutdown-timeout", seconds]
    with subprocess.Popen(
        [sys.executable, "-m", "mirada", "serve", *flags], stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            line = next(line for line in server.stderr if line.startswith("Serving"))
            yield server, Site(int(line.split("127.0.0.1:")[1].split("/")[0]), None)
        finally:
            server.kill()


def is_closed(site):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", site.port)) != 0


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize(("seconds", "interrupts"), [("1", False), ("3600", True)])
def test_no_client_can_keep_the_server_from_stopping(saved, seconds, interrupts):
    with (
        command(saved("llama")[0], seconds) as (server, site),
        closing(site.send("/v1/completions", "{", Content_Length="2")),
        stalled(site, LARGE) as response,
        closing(site.send("/v1/completions", {"prompt": ["a"] * 2048, "max_tokens": 190, **LETTERS})) as running,
    ):
        until(lambda: 'state="waiting"} 0.0' not in site.ask("/metrics").body)
        server.terminate()
        if interrupts:
            until(lambda: is_closed(site))
            server.send_signal(signal.SIGINT)
        assert server.wait(50) == 0
        (line,) = server.stderr.read().splitlines()
        assert line.endswith("cut off: 3")
        for read in (response.read, running.getresponse):  # neither can take part of an answer for the whole
            with pytest.raises((ConnectionError, http.client.IncompleteRead)):
                read()


NEVER_ENDS = """
import sys, threading, mirada.cli, mirada.model, mirada.server.listener
def stuck(*arguments, **options):
    print("stuck", file=sys.stderr)
    threading.Event().wait()
mirada.model.Model.trace = mirada.model.Model.fill_mask = stuck
mirada.server.listener.EXIT_SECONDS = 0.2
mirada.cli.main()
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize(
    ("line", "path", "status"), [("serve --shutdown-timeout 0", "/v1/fill-mask", 0), ("lab", "/api/trace", 130)]
)
def test_work_that_cannot_be_interrupted_does_not_keep_the_process(saved, line, path, status):
    folder = str(saved("bert-words")[0])
    words = [sys.executable, "-c", NEVER_ENDS, *line.split(), "-m", folder, "--port", "0", "--threads", "1"]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as server:
        try:
            address = urlsplit(next(word for each in server.stderr for word in each.split() if word.startswith("http")))
            with closing(
                Site(address.port, None).send(f"{path}?{address.query}", {"model": folder, "input": "<mask>"})
            ):
                assert "stuck\n" in server.stderr
                server.terminate()
                assert server.wait(50) == status
        finally:
            server.kill()
