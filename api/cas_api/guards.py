"""What every request passes before it reaches a route."""

import ipaddress
import re
import secrets
from urllib.parse import unquote, urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from cas.errors import InputError
from cas_api.problems import problem
from cas_api.service import OPENAI_PREFIX, PREFIX, Service

MAX_BODY_BYTES = 1 << 20

_TOO_LARGE = "This request's body can have at most {} bytes. Send less, or compress an upload."
_FOREIGN = (
    "This server takes no requests from other sites' pages. Behind a proxy, set CAS_TOKEN. "
    "For a page of your own to call a model, use --allow-origin."
)
_SHARED = {
    *(f"{PREFIX}/{name}" for name in ("score", "predict", "complete", "generate")),
    *(f"{OPENAI_PREFIX}/{name}" for name in ("completions", "models")),
}
"""What `--allow-origin` opens."""
_PREFLIGHT = {"Access-Control-Allow-Methods": "GET, POST", "Access-Control-Max-Age": "600"}
_HEADERS = {
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}


def read_origin(given: str, token: str | None) -> str:
    """As a browser sends it."""
    if given == "*" and token is None:
        raise InputError("--allow-origin '*' would let every site call the models: set CAS_TOKEN.")
    if not (match := re.fullmatch(r"(\*|https?://[^/*\s]+)/?", given.lower())):
        raise InputError(f"--allow-origin takes a site, as https://example.org, not {given!r:.60}.")
    return re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", match[1])


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class Guard:
    """Refuses other sites' pages, requests without the token, and large bodies.

    A page can point its own host name at loopback, so without a token only loopback's names are
    served. With one, any Host and Origin are, as a proxy needs: other pages do not have the token.
    """

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app, self._token, self._service = app, service.token, service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        scope = _keeping_encoded_slashes(scope)
        path, headers, shared = scope["path"], Headers(scope=scope), dict[str, str]()
        origin, allowed = headers.get("origin", ""), self._service.origins
        if origin and path in _SHARED and (origin.lower() in allowed or "*" in allowed):
            shared = {"Access-Control-Allow-Origin": origin, "Vary": "Origin"}
        is_upload = path == f"{PREFIX}/uploads"
        most_bytes = self._service.upload_bytes if is_upload else MAX_BODY_BYTES
        answer: ASGIApp = self._refusal(scope, bool(shared), most_bytes) or self._app
        if shared and scope["method"] == "OPTIONS":  # A browser asks first, without the token.
            wanted = headers.get("access-control-request-headers", "")
            answer = Response(None, 204, _PREFLIGHT | {"Access-Control-Allow-Headers": wanted})
        return await answer(scope, _limited(receive, most_bytes), _with_headers(send, shared))

    def _refusal(self, scope: Scope, is_shared: bool, most_bytes: int) -> Response | None:
        headers = Headers(scope=scope)
        is_api = scope["path"].startswith((PREFIX, f"{OPENAI_PREFIX}/"))
        if self._token is None and not is_loopback(_host_name(headers)):
            return problem(scope, 403, "Without CAS_TOKEN, this server answers only as localhost.")
        if self._token is None and not is_shared and _is_foreign(headers, is_api):
            return problem(scope, 403, _FOREIGN)
        if is_api and self._token is not None and not _bears(headers, self._token):
            message = "Send the server's CAS_TOKEN in the header `Authorization: Bearer TOKEN`."
            return problem(scope, 401, message, {"WWW-Authenticate": "Bearer"})
        if int(headers.get("content-length", 0)) > most_bytes:
            return problem(scope, 413, _TOO_LARGE.format(most_bytes))
        return None


def _bears(headers: Headers, token: str) -> bool:
    scheme, _, given = headers.get("authorization", "").partition(" ")
    matches = secrets.compare_digest(given.strip().encode(), token.encode())
    return scheme.lower() == "bearer" and matches


def _host_name(headers: Headers) -> str:
    try:
        return urlsplit(f"//{headers.get('host', '')}").hostname or ""
    except ValueError:
        return ""


def _is_foreign(headers: Headers, is_api: bool) -> bool:
    """An image or a script tag sends no Origin, but browsers still say whose page it is on."""
    if (origin := headers.get("origin")) is not None:
        host = headers.get("host", "").lower()
        return origin.lower() not in (f"http://{host}", f"https://{host}")
    return is_api and headers.get("sec-fetch-site") in ("cross-site", "same-site")


def _limited(receive: Receive, most_bytes: int) -> Receive:
    """A chunked body declares no length, so it is counted as it arrives."""
    received_bytes = 0

    async def counting() -> Message:
        nonlocal received_bytes
        message = await receive()
        received_bytes += len(message.get("body", b""))
        if received_bytes > most_bytes:
            raise HTTPException(413, _TOO_LARGE.format(most_bytes))
        return message

    return counting


def _with_headers(send: Send, more: dict[str, str]) -> Send:
    async def adding(message: Message) -> None:
        if message["type"] == "http.response.start":
            headers = MutableHeaders(scope=message)
            for name, value in (_HEADERS | more).items():
                headers.setdefault(name, value)
        await send(message)

    return adding


def _keeping_encoded_slashes(scope: Scope) -> Scope:
    """Servers decode `%2F` before routing, which would split a study's name in two."""
    parts = (unquote(part).replace("%", "%25") for part in scope["raw_path"].split(b"/"))
    return {**scope, "path": "/".join(part.replace("/", "%2F") for part in parts)}
