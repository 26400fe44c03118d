"""What every request must pass before the application sees it: who sends it, and how large it is."""

import asyncio

import numpy as np
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mirada.machine import size
from mirada.server import limits
from mirada.server.access import Access
from mirada.server.refusals import Refusal, Shape, response

NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))


class Guards:
    def __init__(self, app: ASGIApp, access: Access, largest_body: int, shape: Shape) -> None:
        self._app, self._access, self._largest_body, self._shape = app, access, largest_body, shape
        self._inside = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        posted = scope["method"] == "POST"
        self._inside += posted
        try:
            self._access.check(request := Request(scope, receive))
            receive = _replaying(await self._body(request), receive) if posted else receive
        except Refusal as refusal:
            await response(refusal, self._shape)(scope, receive, send)
        except ClientDisconnect:
            pass
        else:
            await self._app(scope, receive, send)
        finally:
            self._inside -= posted

    async def _body(self, request: Request) -> bytes:
        # A form can post to another site, but it can't post JSON.
        if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise Refusal("The request must be JSON, with the header Content-Type: application/json", 415)
        if self._inside > limits.REQUESTS:
            raise Refusal(f"The server is busy with {limits.REQUESTS} requests; try again soon", 429, code="queue_full")
        self._check_size(int(request.headers.get("content-length", 0)))
        body = bytearray()
        try:
            async with asyncio.timeout(limits.BODY_SECONDS):
                async for chunk in request.stream():
                    body += chunk
                    self._check_size(len(body))
        except TimeoutError:
            raise Refusal(f"The request didn't arrive within {limits.BODY_SECONDS} seconds", 408) from None
        check_structure(whole := bytes(body))
        return whole

    def _check_size(self, length: int) -> None:
        if length > self._largest_body:
            raise Refusal(f"A request may have at most {size(self._largest_body)}", 413)


def check_structure(body: bytes) -> None:
    """Before parsing, which takes a stack frame for each level and a Python object for each value."""
    if b"\0" in body[:4]:
        raise Refusal("The request must be in UTF-8")
    signs = body.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, NOT_STRUCTURE)
    if len(signs) <= limits.NESTING:
        return
    codes = np.frombuffer(signs, np.uint8)
    codes = codes[~np.logical_xor.accumulate(quotes := codes == ord('"')) & ~quotes]  # those outside strings
    opens, commas = (codes == ord("[")) | (codes == ord("{")), codes == ord(",")
    if max(int(np.count_nonzero(opens | commas)), len(codes) // 2) > limits.VALUES:
        raise Refusal(f"A request may have at most {limits.VALUES:,} values", 413)
    if np.cumsum(2 * opens[~commas] - 1).max(initial=0) > limits.NESTING:
        raise Refusal(f"A request may be nested at most {limits.NESTING} deep")


def _replaying(body: bytes, receive: Receive) -> Receive:
    unread = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    return replay
