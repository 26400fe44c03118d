"""The models that a server was started with, and one request's use of one."""

import asyncio
import copy
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar, cast

from mirada.decoding import Search
from mirada.model import Model
from mirada.runtime.scheduler import Listener, Owner, Scheduler
from mirada.runtime.seat import Seat
from mirada.server import limits
from mirada.server.refusals import Refusal
from mirada.tasks.abilities import abilities, require
from mirada.tasks.loaded import Loaded
from mirada.tasks.routing import Named

Result = TypeVar("Result")
PICTURES_AT_ONCE = 4  # requests; a decoded photograph takes hundreds of megabytes


class Served:
    def __init__(self, name: str, model: Model) -> None:
        self.name, self.started = name, int(time.time())
        self.loaded, self.tasks = copy.copy(model._loaded), abilities(model._loaded)
        self.loaded.name = name  # so that no message shows a folder that an alias hides
        if self.loaded.has_tokenizer:
            _ = self.loaded.tokenizer  # now, so that a damaged one stops the start and not a request
        self.scheduler = Scheduler(self.loaded.engine, "generate" in self.tasks, self._tell)
        # Each task prepares its input on a thread of its own, and then sleeps while the scheduler works.
        self.threads = ThreadPoolExecutor(PICTURES_AT_ONCE if self.loaded.sees_images else limits.REQUESTS)
        self.event_loop: asyncio.AbstractEventLoop | None = None

    def close(self) -> None:
        self.scheduler.close()
        self.threads.shutdown(cancel_futures=True)

    def _tell(self, listeners: list[Listener]) -> None:
        """One hand-over for each step, however many streams there are."""
        assert self.event_loop
        with suppress(RuntimeError):  # a forced stop closes the loop in mid-step
            self.event_loop.call_soon_threadsafe(lambda: [listener() for listener in listeners])


class Seated:
    """The one loaded model, with a request's seat for its engine."""

    def __init__(self, loaded: Loaded, seat: Seat) -> None:
        self._loaded, self.engine = loaded, seat

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loaded, name)


class Visit:
    """To the tasks, `model` and `loaded` are an ordinary model. Its work joins that of all other requests."""

    def __init__(self, served: Served, cache_scope: bytes) -> None:
        self.name, self.owner, self.began = served.name, Owner(cache_scope), time.monotonic()
        self._threads, self._seat = served.threads, Seat(served.scheduler, self.owner)
        served.event_loop = asyncio.get_running_loop()
        self.loaded = cast(Loaded, Seated(served.loaded, self._seat))
        self.model = Model(Named(self.loaded))

    async def call(self, work: Callable[..., Result], *arguments: Any) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self._threads, work, *arguments)

    def decode(self, searches: Iterable[Search], listener: Listener | None = None) -> asyncio.Future[None]:
        return asyncio.wrap_future(self._seat.decode(searches, listener))

    def usage(self) -> dict[str, int]:
        prompt, written = self.owner.tokens["prompt"], self.owner.tokens["generated"]
        return {"prompt_tokens": prompt, "completion_tokens": written, "total_tokens": prompt + written}


class Models:
    def __init__(self, models: Mapping[str, Model]) -> None:
        self.served = {name: Served(name, model) for name, model in models.items()}

    def named(self, name: str) -> Served:
        """A request's name is only ever a key here, never a path or an address."""
        if name not in self.served:
            message = f"There is no model {name[:100]!r} here; this server has {', '.join(self.served)}"
            raise Refusal(message, 404, "model", "model_not_found")
        return self.served[name]

    def visit(self, name: str | None, task: str, cache_scope: bytes) -> Visit:
        """With no name, the first model that can do the task."""
        able = (served for served in self.served.values() if task in served.tasks)
        served = next(able, next(iter(self.served.values()))) if name is None else self.named(name)
        if task not in served.tasks:
            require(served.loaded, task)
        return Visit(served, cache_scope)

    def close(self) -> None:
        for served in self.served.values():
            served.close()
