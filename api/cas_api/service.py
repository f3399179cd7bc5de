"""What the routes work with, and the parameters that several of them share."""

from dataclasses import dataclass, field
from typing import Annotated
from urllib.parse import unquote

from fastapi import Depends, Path, Request

from cas.app.confinement import DataRoot
from cas.app.launcher import Launcher
from cas.app.serving import ServedModels
from cas.store.studies import Studies

PREFIX = "/api/v1"


@dataclass(frozen=True, slots=True, kw_only=True)
class Service:
    studies: Studies
    launcher: Launcher
    models: ServedModels
    root: DataRoot
    ray_address: str | None = None
    token: str | None = field(default=None, repr=False)


async def _service(request: Request) -> Service:
    return request.app.state.service


async def _name(
    name: Annotated[str, Path(description="Percent-encoded, any slash included.")],
) -> str:
    """Undoes what `guards.KeepEncodedSlashes` left encoded."""
    return unquote(name)


Serving = Annotated[Service, Depends(_service)]
StudyName = Annotated[str, Depends(_name)]
