"""Who may use a server. Any web page that the user has open can send requests to loopback, and must get nothing."""

import hashlib
import hmac
import ipaddress
import re
import secrets
import socket
from collections.abc import Iterable
from urllib.parse import urlsplit

from starlette.requests import Request

from mirada.errors import InputError, first_line
from mirada.server.refusals import Refusal

LOCAL = "127.0.0.1"
LOOPBACK = re.compile(r"localhost|127(\.\d{1,3}){3}|\[::1\]")
ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://([a-z0-9_.-]+|\[[0-9a-f:]+\])(:\d{1,5})?")
WITHOUT_KEY = re.compile(r"/health|/openapi\.json|/docs(/[\w./-]*)?")
OWN_PAGES = "This server answers only its own pages"


class Access:
    """The address to listen on, the key that clients must show, and the other sites whose pages may be clients."""

    def __init__(self, host: str = LOCAL, key: str | None = None, origins: Iterable[str] = ()) -> None:
        try:
            found = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            raise InputError(f"Can't listen on {host!r}: {first_line(error)}") from None
        self.family, self.address = min((family, str(address[0])) for family, *_, address in found)  # IPv4 first
        self._local = ipaddress.ip_address(self.address).is_loopback
        self.origins = [origin.lower().rstrip("/") for origin in origins]
        if key is not None and not re.fullmatch(r"[!-~]+", key):
            raise InputError("The API key must be ASCII letters, digits or signs, without spaces")
        if key is None and (not self._local or "*" in self.origins):
            opening = "--allow-origin '*' lets in every web page" if self._local else f"Other machines can reach {host}"
            raise InputError(f"{opening}, so it needs --api-key or MIRADA_API_KEY")
        for origin in self.origins:
            if origin != "*" and not ORIGIN.fullmatch(origin):
                raise InputError(f"--allow-origin takes a site such as https://example.org:8443, not {origin!r}")
        self.has_key, self._key = key is not None, _digest(key or "")
        self._names = {urlsplit(origin).hostname for origin in self.origins if origin != "*"}  # for a reverse proxy

    def check(self, request: Request) -> None:
        host, origin = request.headers.get("host", "").lower(), request.headers.get("origin")
        name = re.sub(r":\d{1,5}$", "", host)  # any port, for tunnels
        if self._local and not LOOPBACK.fullmatch(name) and name not in self._names:  # a name made to resolve here
            raise Refusal("This server answers only at localhost", 403)
        if origin is not None and not {origin.lower(), "*"} & {f"http://{host}", *self.origins}:
            raise Refusal(self._foreign_page(origin), 403)
        self._authenticate(request)

    def _foreign_page(self, origin: str) -> str:
        advice = f"; to let in {origin}, start it with --allow-origin {origin}"
        return OWN_PAGES + advice * bool(ORIGIN.fullmatch(origin) and len(origin) < 200)

    def _authenticate(self, request: Request) -> None:
        if self.has_key and not WITHOUT_KEY.fullmatch(request.scope["path"]):
            scheme, _, shown = request.headers.get("authorization", "").partition(" ")
            if not self._is_key(shown.strip()) or scheme.lower() != "bearer":
                raise Refusal("Send the API key, as Authorization: Bearer KEY", 401, code="invalid_api_key")

    def _is_key(self, shown: str) -> bool:
        return hmac.compare_digest(_digest(shown), self._key)


class TokenAccess(Access):
    """For a page on loopback, which the machine's other users can reach too. Every address must hold the token.

    A cookie would not do: a browser sends it to every port of the host, and so to those users' own servers.
    """

    def __init__(self, token: str | None = None) -> None:
        token = token or secrets.token_hex(24)
        super().__init__(key=token)
        self.query = f"?token={token}"

    def _foreign_page(self, origin: str) -> str:
        return OWN_PAGES

    def _authenticate(self, request: Request) -> None:
        if not self._is_key(request.query_params.get("token", "")):
            raise Refusal("Open the address that the command printed, with its token. Each start has a new one", 403)


def _digest(key: str) -> bytes:
    """Digests are equally long, so comparing them doesn't even give the key's length away."""
    return hashlib.sha256(key.encode()).digest()
