"""`mirada serve`: models behind an OpenAI-compatible API."""

import gc
import sys
from contextlib import closing, suppress
from typing import Annotated

from typer import Option

from mirada import catalogue
from mirada.cli.flags import Device, Draft, DraftedModelFlags, Precision, Threads, flag
from mirada.cli.terminal import tell
from mirada.errors import InputError

SHUTDOWN_SECONDS = 25  # Kubernetes kills a process 30 seconds after SIGTERM
SWITCH_SECONDS = 0.0005  # a step takes the interpreter back dozens of times, and by default each may wait 5 ms


def serve(
    model: Annotated[
        list[str] | None,
        flag("--model", "-m", help="A Hub name, a folder or a GGUF file. May be repeated.  [default: the chat model]"),
    ] = None,
    alias: Annotated[
        list[str] | None,
        flag(help="The name by which clients ask for a model. The first alias names the first --model, and so on."),
    ] = None,
    host: Annotated[
        str, Option(help="The address to listen on. One that other machines can reach needs --api-key.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="The port to listen on; 0 takes any free one.")] = 8000,
    api_key: Annotated[str | None, Option(envvar="MIRADA_API_KEY", help="The key that clients must send.")] = None,
    allow_origin: Annotated[
        list[str] | None,
        flag(help="A site whose web pages may call the API, such as http://localhost:3000. May be repeated."),
    ] = None,
    shutdown_timeout: Annotated[
        int, Option(min=0, max=86_400, help="Seconds that running requests get to finish after SIGTERM or Ctrl-C.")
    ] = SHUTDOWN_SECONDS,
    language: Annotated[
        str | None, flag(help="The language that picks the default model: en, es or ca.  [default: en]")
    ] = None,
    precision: Precision = "float32",
    device: Device = "auto",
    threads: Threads = None,
    draft: Draft = "auto",
) -> None:
    """Serve models over an OpenAI-compatible API.

    Give a client the base URL http://127.0.0.1:8000/v1. All the models are loaded at the start, and a request can
    name only those. The second example stands in for ollama behind an OpenAI client.

    Examples:
      mirada serve
      mirada serve -m HuggingFaceTB/SmolLM2-1.7B-Instruct --precision int4 --alias smollm2 --port 11434
    """
    from mirada.inputs import languages
    from mirada.machine import share_one_heap
    from mirada.server import Access, exit_soon
    from mirada.server import serve as listen

    share_one_heap()  # requests' threads take turns to grow the key-value cache
    access = Access(host, api_key, allow_origin or ())
    sources = _by_name(model or [catalogue.default_model("chat", languages.code(language or "en"))], alias or [])
    loaded = {
        name: DraftedModelFlags(source, None, precision, device, threads, draft=draft).load("chat")
        for name, source in sources.items()
    }

    from mirada.server.api import api_application
    from mirada.server.served import Models

    def ready(address: str) -> None:
        gc.freeze()  # or each full collection would stall all streams while it looks through the libraries
        tell(f"Serving {', '.join(loaded)} at {address}v1 (documentation at /docs; Ctrl-C stops it).")

    sys.setswitchinterval(SWITCH_SECONDS)
    with closing(Models(loaded)) as models, suppress(KeyboardInterrupt):
        listen(api_application(models, access), access, port, ready, lambda: exit_soon(0), shutdown_timeout)


def _by_name(sources: list[str], aliases: list[str]) -> dict[str, str]:
    if len(aliases) > len(sources):
        raise InputError("Each --alias names one --model, and there are more aliases than models")
    names = aliases + sources[len(aliases) :]
    if not all(name.strip() and name.isprintable() for name in names) or len(set(names)) < len(names):
        raise InputError("Each model needs a name of its own; give it one with --alias")
    return dict(zip(names, sources, strict=True))
