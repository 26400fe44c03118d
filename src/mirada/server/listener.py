"""Running an application on a port, and stopping it in bounded time."""

import asyncio
import logging
import os
import socket
import sys
import threading
import time
from collections.abc import Callable

import uvicorn
from fastapi import FastAPI

from mirada.errors import ResourceError
from mirada.server import limits
from mirada.server.access import Access

KEEP_ALIVE_SECONDS = 75  # longer than clients keep an idle connection, so that none is closed as they reuse it
EXIT_SECONDS = 3
LOG = logging.getLogger("uvicorn.error")


def serve(
    app: FastAPI,
    access: Access,
    port: int,
    ready: Callable[[str], object],
    stopped: Callable[[], object],
    shutdown_timeout: float,
) -> None:
    """Until interrupted, and then for up to `shutdown_timeout` seconds while requests finish.

    Port 0 is any that is free. `ready` gets the address once connections are accepted. `stopped` is called once the
    last is closed, which may be long before this returns: a request's thread can't be interrupted.
    """
    with listen(access, port) as listener:
        host = f"[{access.address}]" if access.family == socket.AF_INET6 else access.address
        ready(f"http://{host}:{listener.getsockname()[1]}/")
        config = uvicorn.Config(
            app,
            log_level="warning",
            ws="none",
            lifespan="off",
            proxy_headers=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
        )
        LOG.addFilter(_is_not_cancellation)
        Server(config, stopped, shutdown_timeout).run([listener])


def exit_soon(status: int) -> None:
    """End the process even if a thread is still at work, perhaps on a download, for a client that is gone."""
    timer = threading.Timer(EXIT_SECONDS, os._exit, [status])
    timer.daemon = True
    timer.start()


def listen(access: Access, port: int) -> socket.socket:
    """Each connection inherits the options of this socket."""
    try:
        listener = socket.create_server((access.address, port), family=access.family, backlog=2048)
    except OSError as error:
        place, reason = f"port {port} of {access.address}", os.strerror(error.errno or 0)
        raise ResourceError(f"Can't listen on {place} ({reason}); choose another with --port") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or a token may wait 40 ms for the next
    if sys.platform == "linux":  # or a client that stops reading would keep its place in the queue for ever
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(limits.UNREAD_SECONDS * 1000))
    return listener


class Server(uvicorn.Server):
    """Uvicorn's own deadline leaves the connections open, so a client that doesn't read can still hold it up."""

    def __init__(self, config: uvicorn.Config, stopped: Callable[[], object], shutdown_timeout: float) -> None:
        super().__init__(config)
        self._stopped, self._shutdown_timeout = stopped, shutdown_timeout

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        draining, deadline = asyncio.create_task(super().shutdown(sockets)), time.monotonic() + self._shutdown_timeout
        while True:  # polls, because a second Ctrl-C only sets force_exit
            await asyncio.wait([draining], timeout=0.1)
            if draining.done() or self.force_exit or time.monotonic() >= deadline:
                break
        if unfinished := list(self.server_state.connections):
            LOG.warning("Stopping; unfinished answers that were cut off: %d", len(unfinished))
        for connection in unfinished:
            connection.transport.abort()  # to the application this is a hang-up, so the work stops too
        self.force_exit = True
        await draining
        self._stopped()


def _is_not_cancellation(record: logging.LogRecord) -> bool:
    """A forced stop cancels the running requests, which is no fault to show a traceback for."""
    return not (record.exc_info and isinstance(record.exc_info[1], asyncio.CancelledError))
