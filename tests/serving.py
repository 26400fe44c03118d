"""A real server on loopback, in this process, so that tests can also look at its schedulers."""

import http.client
import json
import threading
import time
from contextlib import closing, contextmanager

import openai
import uvicorn

from mirada.server import Access
from mirada.server.api import api_application
from mirada.server.listener import listen
from mirada.server.served import Models

LETTERS = {"suppress_tokens": list(range(94, 263))}  # the tiny models then write a character for each token


class Site:
    def __init__(self, port, models):
        self.port, self.models = port, models
        self.client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0, timeout=60)

    def send(self, path, body=None, method=None, **headers):
        """The connection, with its answer unread."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        headers = {"Content-Type": "application/json"} | {name.replace("_", "-"): x for name, x in headers.items()}
        body = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method or ("GET" if body is None else "POST"), path, body, headers)
        return connection

    def ask(self, path, body=None, **headers):
        with closing(self.send(path, body, **headers)) as connection:
            response = connection.getresponse()
            is_json, content = response.headers["content-type"] == "application/json", response.read()
        response.body = json.loads(content) if is_json else content.decode(errors="replace")
        return response

    def post(self, route, **body):
        response = self.ask(f"/v1/{route}", body)
        assert response.status == 200, response.body
        return response.body

    def scheduler(self, name):
        return self.models.named(name).scheduler


@contextmanager
def serving(models, access=None):
    with closing(Models(models)) as served, listen(Access(), 0) as listener:
        app = api_application(served, access or Access())
        server = uvicorn.Server(uvicorn.Config(app, log_level="critical", ws="none"))
        (thread := threading.Thread(target=server.run, args=[[listener]])).start()
        site = Site(listener.getsockname()[1], served)
        try:
            yield site
        finally:
            site.client.close()
            server.should_exit = server.force_exit = True
            thread.join()


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


class Gate:
    """Holds each call of a runner's method until the test lets it through, and notes its first argument."""

    def __init__(self, monkeypatch, runner, method="step"):
        self.calls, self._passes, self._open, real = [], threading.Semaphore(0), False, getattr(runner, method)

        def held(first, *others, **options):
            self.calls.append(first)
            assert self._open or self._passes.acquire(timeout=60)
            return real(first, *others, **options)

        monkeypatch.setattr(runner, method, held)

    def allow(self, calls):
        """And wait until the next one is held."""
        until(lambda: self.calls)
        expected = len(self.calls) + calls
        self._passes.release(calls)
        until(lambda: len(self.calls) == expected)

    def open(self):
        self._open = True
        self._passes.release()
