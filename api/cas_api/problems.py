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
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, Response
from starlette.types import Scope

from cas.errors import BusyError, CasError, ConflictError, InputError, NotFoundError
from cas.schemas.base import key_at_fault
from cas.values import explain
from cas_api.service import OPENAI_PREFIX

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


def problem(
    scope: Scope,
    status: int,
    detail: str,
    headers: Mapping[str, str] | None = None,
    key: str | None = None,
) -> Response:
    body: dict[str, Any] = {"detail": _writable(detail)}
    body |= {"key": _writable(key[:100])} if key else {}
    if f"{scope['path']}/".startswith(f"{OPENAI_PREFIX}/"):
        kind = _OPENAI_TYPES.get(
            status, "invalid_request_error" if status < 500 else "server_error"
        )
        error = {"message": body["detail"], "type": kind, "param": body.get("key"), "code": None}
        body["error"], status = error, 400 if status == 422 else status
    return JSONResponse(body, status, headers)


def _writable(text: str) -> str:
    return text.encode(errors="replace").decode()


def documented(*statuses: int) -> dict[int | str, dict[str, Any]]:
    return {status: {"model": Problem, "description": _MEANINGS[status]} for status in statuses}


def explain_errors(app: FastAPI) -> None:
    outages = sa.exc.OperationalError, sa.exc.TimeoutError
    requests = RequestValidationError, HTTPException, ClientDisconnect
    for kind in (CasError, OSError, *requests, *outages, Exception):
        app.add_exception_handler(kind, explained)


def explained(request: Request, error: Exception) -> Response:
    scope, service = request.scope, request.app.state.service
    if isinstance(error, HTTPException):  # An unknown path, a wrong method or an unreadable body.
        return problem(scope, error.status_code, error.detail, error.headers)
    if isinstance(error, sa.exc.SQLAlchemyError):
        return problem(scope, 503, "The database does not answer. Try again when it is back.")
    if isinstance(error, RequestValidationError):
        # FastAPI's own answer repeats the input, which JSON may be unable to hold.
        first = error.errors()[0]
        where, *keys = first["loc"]
        whole = [] if first["type"] == "value_error" else [where]
        keys = [] if first["type"] == "json_invalid" else keys
        return problem(scope, 422, explain(first, keys or whole), key=key_at_fault(first, keys))
    if not isinstance(error, CasError | OSError):
        return problem(
            scope, 500, "CAS has failed on this request. The server's log has the cause."
        )
    status = next((status for kind, status in _STATUSES if isinstance(error, kind)), 500)
    detail = service.root.shown(service.studies.database.hide_password(str(error)))
    headers = {"Retry-After": "1"} if status == 429 else None
    return problem(scope, status, detail, headers, getattr(error, "key", None))
