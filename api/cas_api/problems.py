"""Every error as `{"detail": SENTENCE}`, with the status that suits it."""

from collections.abc import Mapping
from typing import Any

import sqlalchemy as sa
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.responses import JSONResponse, Response

from cas.errors import BusyError, CasError, ConflictError, InputError, NotFoundError
from cas.schemas import key_at_fault
from cas.values import explain
from cas_api.service import OPENAI_PREFIX, Service

_STATUSES = ((NotFoundError, 404), (ConflictError, 409), (InputError, 422), (BusyError, 429))
_MEANINGS = {
    400: "The body cannot be read.",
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
    status: int,
    detail: str,
    headers: Mapping[str, str] | None = None,
    key: str | None = None,
    for_openai: bool = False,
) -> Response:
    """OpenAI's clients read only `error`."""
    body: dict[str, Any] = {"detail": _writable(detail)} | (
        {"key": _writable(key[:100])} if key else {}
    )
    if for_openai:
        body["error"] = {"message": body["detail"], "param": body.get("key"), "code": status}
    return JSONResponse(body, status, headers)


def _writable(text: str) -> str:
    return text.encode(errors="replace").decode()


def _is_openai(request: Request) -> bool:
    return request.scope["path"].startswith(OPENAI_PREFIX)


def documented(*statuses: int) -> dict[int | str, dict[str, Any]]:
    return {status: {"model": Problem, "description": _MEANINGS[status]} for status in statuses}


def explain_errors(app: FastAPI) -> None:
    for kind in (CasError, OSError):
        app.add_exception_handler(kind, _known)
    app.add_exception_handler(RequestValidationError, _invalid)
    for outage in (sa.exc.OperationalError, sa.exc.TimeoutError):
        app.add_exception_handler(outage, _no_database)


def _known(request: Request, error: Exception) -> Response:
    service: Service = request.app.state.service
    status = next((status for kind, status in _STATUSES if isinstance(error, kind)), 500)
    detail = service.root.shown(service.studies.database.hide_password(str(error)))
    headers = {"Retry-After": "1"} if status == 429 else None
    key = error.key if isinstance(error, InputError) else None
    return problem(status, detail, headers, key, _is_openai(request))


def _invalid(request: Request, error: Exception) -> Response:
    """FastAPI's own answer repeats the input, which JSON may be unable to hold."""
    assert isinstance(error, RequestValidationError)
    first = error.errors()[0]
    where, *keys = first["loc"]
    whole = [] if first["type"] == "value_error" else [where]
    keys = [] if first["type"] == "json_invalid" else keys
    detail = explain(first, keys or whole)
    return problem(422, detail, None, key_at_fault(first, keys), _is_openai(request))


def _no_database(*_: object) -> Response:
    return problem(503, "The database does not answer. Try again when it is back.")
