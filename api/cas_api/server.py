"""Putting the application together, and serving it."""

import gc
import mimetypes
import os
import socket
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from typing import Any

import uvicorn
from fastapi import Depends, FastAPI
from fastapi.security import HTTPBearer
from fastapi.staticfiles import StaticFiles
from fastapi_offline import FastAPIOffline
from pydantic import ByteSize

import cas
from cas.errors import InputError
from cas.machine import set_up_for_scoring
from cas.schemas.requests import ServeRequest
from cas.store.studies import open_studies
from cas.values import from_json
from cas_api import form_routes, model_routes, openai_routes, routes
from cas_api.dashboard import STATIC
from cas_api.data_root import DataRoot
from cas_api.guards import Guard, is_loopback, read_origin
from cas_api.launcher import Launcher
from cas_api.problems import documented, explain_errors
from cas_api.service import OPENAI_PREFIX, PREFIX, ModelCache, Service

_SHUTDOWN_SECONDS = 5


def create_app(service: Service) -> FastAPI:
    app = FastAPIOffline(
        title="CAS",
        version=version("cas-lm"),
        docs_url=None,
        redoc_url=None,
        servers=[{"url": "."}],  # Wherever the description itself was found.
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.service = service
    # The guard checks the token. Naming the scheme here lets the interactive docs send it.
    scheme = [Depends(HTTPBearer(auto_error=False))] if service.token else []
    responses = documented(401, 403, 422, 503)
    own = (routes.studies, routes.trials, form_routes.router, model_routes.router)
    for router in (*own, openai_routes.router):
        prefix = PREFIX if router in own else OPENAI_PREFIX
        app.include_router(router, prefix=prefix, dependencies=scheme, responses=responses)
    app.openapi = partial(_described, app.openapi, service)  # type: ignore[method-assign]
    app.include_router(routes.site)
    mimetypes.add_type("text/javascript", ".js")  # Some systems' tables say otherwise.
    app.mount("/static", StaticFiles(directory=STATIC))
    explain_errors(app)
    app.add_middleware(Guard, service=service)
    return app


def _described(describe: Callable[[], dict[str, Any]], service: Service) -> dict[str, Any]:
    """Where the server has no model of its own, the examples name the newest study's."""
    described = describe()
    names = () if service.models.has_own else (s.name for s in service.studies.all() if s.best)
    if name := next(iter(names), None):
        for schema in described["components"]["schemas"].values():
            keys = schema.get("properties", {}).keys()
            for example in schema.get("examples", ()) if "budget" not in keys else ():
                example.update(dict.fromkeys(keys & {"study", "model"}, name))
    return described


def listen(host: str, port: int, token: str | None) -> socket.socket:
    """Bound before anything slow is loaded, so that a mistake shows at once."""
    if token is None and not is_loopback(host):
        raise InputError(
            f"Other machines could reach {host!r}, so it needs a token: set CAS_TOKEN to a long "
            "random string, or leave out --host."
        )
    if token is not None and not (token.isascii() and token.isprintable()):
        raise InputError("CAS_TOKEN travels in a header, so it must be printable ASCII.")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:
        raise InputError(
            f"Cannot listen on {host}, port {port}: {error}. Choose another --host or --port."
        ) from None
    # Connections inherit this. Without it, an answer's body waits 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def address(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def serve(request: ServeRequest, say: Callable[[str], None]) -> None:
    token, root = os.environ.get("CAS_TOKEN", "").strip() or None, DataRoot.at(request.data_root)
    origins = tuple(read_origin(each, token) for each in request.allow_origin or ())
    upload_bytes = from_json(ByteSize, request.max_upload, "--max-upload")
    name, device, storage = request.model, request.device, request.storage
    with listen(request.host, request.port, token) as listener, open_studies(storage) as studies:
        own = cas.load(name, device=device, storage=storage) if name else None
        service = Service(
            studies=studies,
            launcher=Launcher(studies, request.max_searches),
            models=ModelCache(studies, own, name or "", device),
            upload_bytes=upload_bytes,
            origins=origins,
            root=root,
            ray_address=request.ray_address,
            token=token,
        )
        config = uvicorn.Config(
            create_app(service),
            log_level="warning",
            server_header=False,
            ws="none",
            timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        )
        set_up_for_scoring()
        gc.freeze()  # A collection would stall every request while it went through torch's objects.
        say(f"Serving {studies.database} at {address(listener)}")
        uvicorn.Server(config).run([listener])
