"""Servers on loopback, each in a process of its own, and a client that takes little of the cores that it shares."""

import asyncio
import json
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from benchmarks.places import CACHE

MIRADA = [sys.executable, "-m", "mirada", "serve"]


@dataclass
class Server:
    port: int
    process: subprocess.Popen[bytes]

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def get(self, path: str) -> str:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(self.url + path, timeout=60) as response:
            return response.read().decode()

    def metric(self, name: str, **labels: str) -> float:
        samples = (each for family in text_string_to_metric_families(self.get("/metrics")) for each in family.samples)
        return sum(each.value for each in samples if each.name == name and labels.items() <= each.labels.items())

    @asynccontextmanager
    async def posted(self, path: str, body: Any) -> AsyncIterator[asyncio.StreamReader]:
        """Leaving the block hangs up."""
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port, limit=2**22)
        head = f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nConnection: close\r\nContent-Type: application/json\r\n"
        writer.write(f"{head}Content-Length: {len(content)}\r\n\r\n".encode() + content)
        try:
            yield reader
        finally:
            writer.close()

    async def ask(self, path: str, body: Any) -> tuple[int, bytes]:
        async with self.posted(path, body) as reader:
            head, _, content = (await reader.read()).partition(b"\r\n\r\n")
        return int(head.split()[1]), content


@contextmanager
def started(command: list[Any], log: str) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    (CACHE / "logs").mkdir(parents=True, exist_ok=True)
    with (CACHE / "logs" / f"{log}.log").open("wb") as file:
        process = subprocess.Popen([*map(str, command), "--port", str(port)], stdout=file, stderr=file)
        try:
            server = Server(port, process)
            while not _answers(server):
                if process.poll() is not None:
                    raise RuntimeError(f"The server ended as it started; see {file.name}")
                time.sleep(0.1)
            yield server
        finally:
            process.kill()
            process.wait()


def _answers(server: Server) -> bool:
    try:
        return bool(server.get("/health"))
    except OSError:
        return False
