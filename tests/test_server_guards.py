"""What a server on this machine refuses, and how the command starts and stops."""

import json
import os
import signal
import subprocess
import sys
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st
from serving import LETTERS, Gate, Site, serving, until

import mirada
from mirada.cli import run
from mirada.server import Access, limits
from mirada.server.completion_fields import ChatRequest, CompletionRequest
from mirada.server.guards import check_structure
from mirada.server.refusals import Refusal

HELLO = [{"role": "user", "content": "Hello"}]
ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text('a"\\[]{},\ud800', max_size=6),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text('1"\\[', max_size=3), inner, max_size=3),
    max_leaves=12,
)


@pytest.fixture(scope="module")
def models(saved):
    return {name: mirada.load(saved(name)[0], threads=1) for name in ("llama", "t5", "bert-words", "bart-sequence")}


@pytest.fixture(scope="module")
def site(models):
    with serving(models) as site:
        yield site


@pytest.mark.parametrize(
    ("route", "body", "status", "words"),
    [
        ("completions", {"model": "./llama"}, 404, "no model './llama'"),
        ("completions", {"model": "\ud800"}, 404, "no model"),
        ("completions", {"model": "bert-words"}, 400, "bert-words can't do generate"),
        ("completions", {"prompt": "x" * 300}, 400, "301 tokens, but the limit of llama is 200"),
        ("completions", {"prompt": "\ud800"}, 400, "surrogate"),
        ("completions", {"prompt": [263]}, 400, "id 263"),
        ("completions", {"prompt": [10**30]}, 400, "token ids"),
        ("completions", {"prompt": []}, 400, "prompt"),
        ("completions", {"prompt": ["a"] * 100, "n": 30}, 400, "at most 2,048"),
        ("completions", {"prompt": ["a"] * 2000, "num_beams": 9, "max_tokens": 99}, 400, "at most 1,048,576 tokens"),
        ("completions", {"num_beams": 65}, 400, "num_beams"),
        ("completions", {"num_beams": 2, "n": 3}, 400, "needs as many beams"),
        ("completions", {"num_beams": 2, "logprobs": 1}, 400, "no logprobs"),
        ("completions", {"temperature": -1}, 400, "temperature must be"),
        ("completions", {"temperature": "hot"}, 400, "temperature: Input should be"),
        ("completions", {"max_tokens": 3, "max_new_tokens": 4}, 400, "differ"),
        ("completions", {"suffix": "."}, 400, "support suffix"),
        ("completions", {"best_of": 3}, 400, "support best_of"),
        ("completions", {"mirostat": 2}, 400, "mirostat: This server has no such field"),
        ("completions", {"logit_bias": {"263": 1}}, 400, "id 263"),
        ("completions", {"model": "t5", "echo": True}, 400, "echo"),
        ("completions", {"schema": {"type": "kettle"}, "stream": True}, 400, "schema can't be used"),
        ("chat/completions", {}, 400, "messages: Field required"),
        ("chat/completions", {"messages": HELLO, "tools": [{"type": "function"}]}, 400, "Tool 1 needs a name"),
        ("chat/completions", {"messages": HELLO, "top_logprobs": 2}, 400, "needs logprobs"),
        ("chat/completions", {"messages": [{"role": "function", "content": ""}]}, 400, "messages.0.role"),
        (
            "chat/completions",
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            400,
            "content.0.type",
        ),
        ("embeddings", {"input": "a", "dimensions": 61}, 400, "only 60 dimensions"),
        ("embeddings", {"input": ["a"] * 2049}, 400, "2048"),
        ("embeddings", {"input": "a" * 2_000_001}, 400, "2,000,000 characters"),
        ("classify", {"input": "a" * 90_000, "labels": list("abcdefghijklmnopqrstuvwxyz")}, 400, "each label"),
        ("fill-mask", {"input": "<mask>" * 2049}, 400, "2,048 masks"),
        ("completions", "{", 400, "not JSON"),
        ("completions", "[]", 400, "The request"),
        ("completions", b'{"prompt": "\xff"}', 400, "body"),
        ("completions", "{}".encode("utf-16"), 400, "UTF-8"),
        ("completions", "[" * 100_000, 400, "nested at most 64"),
        ("completions", "[" + "[]," * 600_000, 413, "1,000,000 values"),
        ("images/generations", {}, 404, "/v1/chat/completions, /v1/completions"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_a_bad_request_is_told_why(site, route, body, status, words):
    response = site.ask(f"/v1/{route}", body)
    assert response.status == status and words in response.body["error"]["message"]
    assert response.body["error"].keys() == {"message", "type", "param", "code"}


def test_a_client_that_was_set_up_for_another_server_is_told_what_to_change(site):
    def message(path, **headers):
        return site.ask(path, {"messages": HELLO}, **headers).body["error"]["message"]

    base, page = f"base URL http://127.0.0.1:{site.port}/v1", "http://localhost:3000"
    assert message("/api/chat").endswith(f"not ollama's. Give an OpenAI client the {base}")
    assert message("/chat/completions").endswith(f"did you mean /v1/chat/completions? Give your client the {base}")
    assert message("/v1/chat/completions", Origin=page).endswith(f"--allow-origin {page}")
    assert site.post("chat/completions", messages=HELLO, max_tokens=1, keep_alive="5m")["choices"]


@pytest.mark.parametrize(("route", "request_"), [("completions", CompletionRequest), ("chat/completions", ChatRequest)])
def test_no_value_of_any_field_fails_the_server(site, route, request_):
    base = {"max_tokens": 2, "messages": HELLO} if "chat" in route else {"max_tokens": 2}
    for name in [field.alias or name for name, field in request_.model_fields.items()] + list(request_.neutral):
        for value in (-1, 10**400, 1e308, float("nan"), True, "\ud800", [], [[0]], {"\ud800": 1}):
            assert site.ask(f"/v1/{route}", base | {name: value}).status < 500, (name, value)


@given(ANY_JSON, st.integers(56, 66))
def test_nesting_is_measured_outside_strings(value, padding):
    def depth(value):
        inner = list(value.values()) if isinstance(value, dict) else value
        return 1 + max(map(depth, inner), default=0) if isinstance(inner, list) else 0

    try:
        check_structure(("[" * padding + json.dumps(value) + "]" * padding).encode())
    except Refusal:
        assert padding + depth(value) > 64
    else:
        assert padding + depth(value) <= 64


def test_a_body_is_limited_whether_it_states_its_length_or_not(site, monkeypatch):
    assert site.ask("/v1/completions", "{}", Content_Length="99000000").status == 413
    assert site.ask("/v1/completions", iter([b" " * 2**20] * 16)).status == 413
    monkeypatch.setattr(limits, "BODY_SECONDS", 0.05)
    assert site.ask("/v1/completions", "{", Content_Length="2").status == 408


def test_a_full_queue_refuses_at_once_and_recovers(site, monkeypatch):
    monkeypatch.setattr(limits, "REQUESTS", 1)
    gate = Gate(monkeypatch, site.scheduler("llama").runner)
    with closing(site.send("/v1/completions", {})) as first:
        until(lambda: gate.calls)
        refused = site.ask("/v1/completions", {})
        assert (refused.status, refused.headers["Retry-After"], site.ask("/health").status) == (429, "1", 200)
        gate.open()
        assert first.getresponse().status == 200
    until(lambda: site.ask("/v1/completions", {}).status == 200)


def test_no_web_page_can_drive_it(site):
    own = f"http://127.0.0.1:{site.port}"
    assert site.ask("/v1/completions", {}, Origin=own).status == 200
    for headers in ({"Origin": "http://other.test"}, {"Origin": "null"}, {"Host": f"other.test:{site.port}"}):
        assert site.ask("/v1/completions", {}, **headers).status == site.ask("/v1/models", **headers).status == 403
    assert site.ask("/v1/completions", {}, Content_Type="text/plain").status == 415


def test_the_key_and_allowed_origins(models):
    with serving({"llama": models["llama"]}, Access(key="sesame", origins=["https://App.test/"])) as site:
        for path in ("/v1/models", "/metrics", "/v1/models/docs"):
            for wrong in ({}, {"Authorization": "Bearer sésame"}, {"Authorization": "Basic sesame"}):
                assert site.ask(path, **wrong).body["error"]["code"] == "invalid_api_key"
        assert site.ask("/health").status == site.ask("/docs").status == 200
        page = {"Origin": "https://app.test"}
        asking = {"Access_Control_Request_Method": "POST", "Access_Control_Request_Headers": "authorization"}
        assert site.ask("/v1/completions", method="OPTIONS", **page, **asking).status == 200
        for key, status in (("sesame", 200), ("other", 401)):
            response = site.ask("/v1/completions", {}, Authorization=f"Bearer {key}", Host="app.test", **page)
            assert (response.status, response.headers["Access-Control-Allow-Origin"]) == (status, "https://app.test")
        assert site.ask("/v1/models", Authorization="Bearer sesame", Origin="https://other.test").status == 403


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--host", "0.0.0.0"], "needs --api-key"),
        (["--allow-origin", "*"], "needs --api-key"),
        (["--allow-origin", "app.test"], "takes a site"),
        (["--api-key", ""], "API key must be"),
        (["--alias", "a", "--alias", "b"], "more aliases"),
        (["-m", "./nowhere"], "name of its own"),
    ],
    ids=str,
)
def test_the_command_refuses_before_it_loads_or_listens(flags, words, capsys, monkeypatch):
    monkeypatch.delenv("MIRADA_API_KEY", raising=False)
    assert run(["serve", "-m", "./nowhere", *flags]) == 1 and words in capsys.readouterr().err


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_sigterm_lets_requests_finish_and_nothing_is_logged(saved):
    folder, key = str(saved("llama")[0]), {"Authorization": "Bearer sesame"}
    command = [
        sys.executable,
        "-m",
        "mirada",
        "serve",
        "-m",
        folder,
        "--alias",
        "tiny",
        "--port",
        "0",
        "--threads",
        "1",
    ]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, env=os.environ | {"MIRADA_API_KEY": "sesame"}
    ) as server:
        try:
            line = next(line for line in server.stderr if line.startswith("Serving tiny at http://127.0.0.1:"))
            site = Site(int(line.split(":")[2].split("/")[0]), None)
            assert site.ask("/v1/models").status == 401
            assert site.ask("/v1/completions", {"model": folder}, **key).status == 404
            body = {"prompt": ["secret"] * 100, "max_tokens": 150, "stream": True, **LETTERS}
            with closing(site.send("/v1/completions", body, **key)) as connection:
                response = connection.getresponse()
                server.terminate()
                events = response.read()
            assert events.count(b'"finish_reason":"length"') == 100 and events.endswith(b"[DONE]\n\n")
            assert server.wait(60) == 0 and not server.stderr.read()
        finally:
            server.send_signal(signal.SIGKILL)
