"""What the routes work with, and the parameters that several of them share."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated
from urllib.parse import unquote

from fastapi import Depends, Path, Request

from cas.errors import BusyError, ConflictError
from cas.store.studies import Studies
from cas_api.data_root import DataRoot
from cas_api.lanes import Lanes, give_way
from cas_api.launcher import Launcher

if TYPE_CHECKING:
    from cas.inference.model import Model

PREFIX, OPENAI_PREFIX = "/api/v1", "/v1"
OWN = "default"
"""What OpenAI's clients may always call the server's own model."""
_KEPT_MODELS = 2


class ModelCache:
    """The server's own model, and the studies' last asked for. torch is imported on first need."""

    def __init__(
        self, studies: Studies, own: "Model | None", name: str = OWN, device: str = "auto"
    ) -> None:
        self._studies, self._own, self._device = studies, own and _yielding(own), device
        self.own_name = name
        self._recent: dict[str, tuple[object, Model]] = {}
        self._loading = threading.Lock()

    @property
    def has_own(self) -> bool:
        return self._own is not None

    def get(self, study: str | None) -> "Model":
        if study is not None:
            return self._best_of(study)
        if self._own is None:
            raise ConflictError(
                "This server has no model of its own. Name a study, or start the server "
                "with --model."
            )
        return self._own

    def _best_of(self, name: str) -> "Model":
        """Not through `cas.load`, to which a study's name could also be a folder or a Hub id."""
        study = self._studies.get(name)
        if study.best is None:
            raise ConflictError(f"The study {name!r} has no model yet: no trial has been scored.")
        with self._loading:
            best, model = self._recent.pop(study.key, (None, None))
            if model is None or best != study.best:
                from cas.exporting.study import load_study
                from cas.inference.model import Model
                from cas.model.devices import choose_device

                model = None  # Frees the old ones before the next is read.
                self._recent = dict(list(self._recent.items())[1 - _KEPT_MODELS :])
                loaded = load_study(self._studies, name, choose_device(self._device))
                model = _yielding(Model(loaded))
            self._recent[study.key] = study.best, model
            return model


def _yielding(model: "Model") -> "Model":
    for block in model._loaded.model.backbone.blocks:
        block.register_forward_pre_hook(give_way)
    return model


@dataclass(frozen=True, slots=True, kw_only=True)
class Service:
    studies: Studies
    launcher: Launcher
    models: ModelCache
    root: DataRoot
    lanes: Lanes = field(default_factory=Lanes)
    heavy: threading.Lock = field(default_factory=threading.Lock)
    """Held while a plan or an export is made."""
    upload_bytes: int = 100_000_000
    origins: tuple[str, ...] = ()
    """Of other sites' pages that may call the models."""
    ray_address: str | None = None
    token: str | None = field(default=None, repr=False)

    @contextmanager
    def alone(self) -> Iterator[None]:
        if not self.heavy.acquire(blocking=False):
            raise BusyError("The server is making another plan or export. Try again shortly.")
        try:
            yield
        finally:
            self.heavy.release()


async def _service(request: Request) -> Service:
    return request.app.state.service


async def _name(
    name: Annotated[str, Path(description="Percent-encoded, any slash included.")],
) -> str:
    """Undoes what `guards.Guard` left encoded."""
    return unquote(name)


TheService = Annotated[Service, Depends(_service)]
StudyName = Annotated[str, Depends(_name)]
