"""An application behind its guards, whose errors are JSON."""

from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from mirada.errors import MiradaError
from mirada.server.access import Access
from mirada.server.guards import Guards
from mirada.server.refusals import Refusal, Shape, one_line, response

CODES = {"missing": "missing_required_parameter", "extra_forbidden": "unknown_parameter"}  # Pydantic's, and OpenAI's


def new_application(largest_body: int, access: Access, shape: Shape = one_line, app: FastAPI | None = None) -> FastAPI:
    app = app or FastAPI(openapi_url=None)
    app.add_middleware(Guards, access=access, largest_body=largest_body, shape=shape)
    if access.origins:
        app.add_middleware(CORSMiddleware, allow_origins=access.origins, allow_methods=["*"], allow_headers=["*"])

    @app.exception_handler(Exception)
    @app.exception_handler(MiradaError)
    async def refuse(_: Request, error: Exception) -> Response:
        return response(Refusal.of(error), shape)

    @app.exception_handler(HTTPException)
    async def refuse_route(request: Request, error: HTTPException) -> Response:
        message = error.detail
        if error.status_code == 404 and app.openapi_url:
            message += f"; {_directions(request, list(app.openapi()['paths']))}"
        return response(Refusal(message, error.status_code), shape, error.headers)

    @app.exception_handler(RequestValidationError)
    async def refuse_malformed(_: Request, error: RequestValidationError) -> Response:
        # Of the forms that a field may take, the one that fitted furthest is the one that was meant.
        faults = [each for each in error.errors() if each["loc"][:2] == error.errors()[0]["loc"][:2]]
        fault = max(faults, key=lambda each: (not each["type"].endswith("_type"), len(each["loc"])))
        return response(_malformed(fault), shape)

    return app


def _directions(request: Request, routes: list[str]) -> str:
    """For a client that asked for a route that we lack."""
    path, base = request.scope["path"], f"{request.base_url}v1"
    if path.startswith("/api/"):
        return f"this server speaks OpenAI's API, not ollama's. Give an OpenAI client the base URL {base}"
    if f"/v1{path}" in routes:
        return f"did you mean /v1{path}? Give your client the base URL {base}"
    return f"this server has {', '.join(routes)}"


def _malformed(fault: Mapping[str, Any]) -> Refusal:
    if fault["type"] == "json_invalid":
        return Refusal(
            f"The request is not JSON: {fault['ctx']['error']} at character {fault['loc'][1]}", code="invalid_json"
        )
    if isinstance(cause := fault.get("ctx", {}).get("error"), Refusal):
        return cause
    # Pydantic also lists the form that it tried, by the name of a type.
    path = [str(part)[:60] for part in fault["loc"][1:] if not _names_type(str(part))] or ["The request"]
    reason = "This server has no such field" if fault["type"] == "extra_forbidden" else fault["msg"]
    code = CODES.get(fault["type"], "invalid_type" if fault["type"].endswith("_type") else "invalid_value")
    return Refusal(f"{'.'.join(path)}: {reason}", field=path[0] if fault["loc"][1:] else None, code=code)


def _names_type(part: str) -> bool:
    return part in ("str", "int", "bool", "constrained-str", "constrained-int") or "[" in part or part[:1].isupper()
