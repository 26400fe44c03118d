"""An application whose errors are one line of JSON, and the server that runs it."""

import os
import socket
from collections.abc import Callable

import uvicorn
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse

from mirada.errors import MiradaError, ResourceError
from mirada.server.guards import Guards

HOST = "127.0.0.1"


def new_application(largest_body: int) -> FastAPI:
    app = FastAPI(openapi_url=None)  # its pages of documentation would load scripts from elsewhere
    app.add_middleware(Guards, largest_body=largest_body)

    @app.exception_handler(MiradaError)
    def refuse(_: Request, error: MiradaError) -> JSONResponse:
        return JSONResponse({"error": str(error).encode(errors="replace").decode()}, 400)

    @app.exception_handler(RequestValidationError)
    def refuse_malformed(request: Request, error: RequestValidationError) -> JSONResponse:
        first = error.errors()[0]
        return refuse(request, MiradaError(f"{'.'.join(map(str, first['loc']))}: {first['msg']}"))

    return app


def serve(app: FastAPI, port: int, ready: Callable[[str], object]) -> None:
    """Until interrupted. Port 0 is any that is free. `ready` gets the address once connections are accepted."""
    try:
        listener = socket.create_server((HOST, port))
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise ResourceError(f"Can't listen on port {port} ({reason}); choose another with --port") from None
    with listener:
        ready(f"http://{HOST}:{listener.getsockname()[1]}/")
        config = uvicorn.Config(app, log_level="warning", ws="none", proxy_headers=False, timeout_graceful_shutdown=2)
        uvicorn.Server(config).run([listener])
