"""Every error as `{"detail": SENTENCE}`, with the status that suits it.

Under `/v1` it also has OpenAI's `error`, and a mistake in the request is a 400, as there.
"""

from collections.abc import Mapping
from typing import Any

import sqlalchemy as sa
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from cas.errors import BusyError, CasError, ConflictError, InputError, NotFoundError
from cas.schemas.base import key_at_fault
from cas.values import explain
from cas_api.service import OPENAI_PREFIX, Service

_STATUSES = ((NotFoundError, 404), (ConflictError, 409), (InputError, 422), (BusyError, 429))
_OPENAI_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_MEANINGS = {
    400: "The body cannot be read, or under /v1, has a mistake that the detail names.",
    401: "The server has a token, and the request does not bear it.",
    403: "The request's Host or Origin is not this server's.",
    404: "There is no such study or trial.",
    409: "The study's state, or the limit on searches, rules it out.",
    413: "The body is too large.",
    422: "The request has a mistake, which the detail names.",
    429: "Too much is waiting already. Try again shortly.",
    503: "The database does not answer.",
}


class Problem(BaseModel):
    detail: str
    key: str | None = None
    """The part of the request that is at fault, where that is known."""


class _ProblemResponse(JSONResponse):
    """Takes OpenAI's shape if it turns out to answer a request under `/v1`."""

    def __init__(
        self, status: int, body: dict[str, str], headers: Mapping[str, str] | None
    ) -> None:
        super().__init__(body, status, headers)
        kind = _OPENAI_TYPES.get(
            status, "invalid_request_error" if status < 500 else "server_error"
        )
        error = {"message": body["detail"], "type": kind, "param": body.get("key"), "code": None}
        status = 400 if status == 422 else status
        self._for_openai = JSONResponse(body | {"error": error}, status, headers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if f"{scope['path']}/".startswith(f"{OPENAI_PREFIX}/"):
            return await self._for_openai(scope, receive, send)
        return await super().__call__(scope, receive, send)


def problem(
    status: int,
    detail: str,
    headers: Mapping[str, str] | None = None,
    key: str | None = None,
    for_openai: bool = False,
) -> Response:
    body = {"detail": _writable(detail)} | ({"key": _writable(key[:100])} if key else {})
    return _ProblemResponse(status, body, headers)


def _writable(text: str) -> str:
    return text.encode(errors="replace").decode()


def documented(*statuses: int) -> dict[int | str, dict[str, Any]]:
    return {status: {"model": Problem, "description": _MEANINGS[status]} for status in statuses}


def explain_errors(app: FastAPI) -> None:
    for kind in (CasError, OSError):
        app.add_exception_handler(kind, _known)
    app.add_exception_handler(RequestValidationError, _invalid)
    app.add_exception_handler(HTTPException, _refused)
    for outage in (sa.exc.OperationalError, sa.exc.TimeoutError):
        app.add_exception_handler(outage, _no_database)


def _known(request: Request, error: Exception) -> Response:
    service: Service = request.app.state.service
    status = next((status for kind, status in _STATUSES if isinstance(error, kind)), 500)
    detail = service.root.shown(service.studies.database.hide_password(str(error)))
    headers = {"Retry-After": "1"} if status == 429 else None
    key = error.key if isinstance(error, InputError) else None
    return problem(status, detail, headers, key)


def _invalid(request: Request, error: Exception) -> Response:
    """FastAPI's own answer repeats the input, which JSON may be unable to hold."""
    assert isinstance(error, RequestValidationError)
    first = error.errors()[0]
    where, *keys = first["loc"]
    whole = [] if first["type"] == "value_error" else [where]
    keys = [] if first["type"] == "json_invalid" else keys
    detail = explain(first, keys or whole)
    return problem(422, detail, None, key_at_fault(first, keys))


def _refused(_: Request, error: Exception) -> Response:
    """By the framework: an unknown path, a wrong method, or a body that cannot be read."""
    assert isinstance(error, HTTPException)
    return problem(error.status_code, error.detail, error.headers)


def _no_database(*_: object) -> Response:
    return problem(503, "The database does not answer. Try again when it is back.")
