"""The routes that call a model. They wait in the event loop, and so hold no thread."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import TYPE_CHECKING, Annotated, Any, Literal

from fastapi import APIRouter, Depends, Request, Response
from pydantic import ConfigDict, Field

from cas.errors import InputError
from cas.schemas.base import Body, Line
from cas.schemas.requests import Completing, Predicting, Sampling
from cas.schemas.results import Completion, Prediction, Score
from cas_api.lanes import Task
from cas_api.problems import documented
from cas_api.service import Service, TheService

if TYPE_CHECKING:
    from cas.inference.model import Model
    from cas.inference.token_by_token import Continuation, Part, TokenByToken

MAX_TEXTS, MAX_TOKENS = 1000, 2000
MAX_READ_CHARACTERS = 2_000_000
"""In one request, with a context counted for each text."""
WRITING_SIZE = 30
"""Writing a token takes about as long as reading so many characters."""
_WRITING_BATCH_SIZE = 60_000
"""Larger than for scoring, since a token costs far less in a batch than alone."""

Text = Annotated[str, Field(max_length=100_000)]

router = APIRouter(tags=["models"], responses=documented(400, 404, 409, 413, 429))


def _example(**values: Any) -> ConfigDict:
    return ConfigDict(json_schema_extra={"examples": [values]})


class ForModel(Body):
    study: Line | None = None
    """Use this study's best model so far, and not the server's `--model`."""


class ToScore(ForModel):
    model_config = _example(texts=["the company said it will sell the unit"])

    texts: list[Text] = Field(max_length=MAX_TEXTS)
    per_word: bool = False
    context: Text = ""
    """Read before each text, and not charged for."""


class ToContinue(ForModel, Predicting):
    model_config = _example(text="the company said")

    text: Text


class ToComplete(ToContinue, Completing):
    model_config = _example(text="the company sa", max_words=2)


class ToGenerate(ForModel, Sampling):
    model_config = _example(text="the company said", max_tokens=30)

    text: Text = ""
    max_tokens: int = Field(100, ge=1, le=MAX_TOKENS)


@dataclass
class _Caller:
    """Runs a request's work on a model, in the lane for its size."""

    service: Service
    request: Request

    async def __call__(self, study: str | None, size: int, use: Callable[["Model"], Any]) -> Any:
        return await self.run(Task(lambda _: [use(self.service.models.get(study))], None, size))

    async def run(self, task: Task) -> Any:
        return await self.service.lanes.run(task, self.request.is_disconnected)

    async def method(self, name: str, body: ToContinue, written: int) -> Any:
        """The model's method `name`, with the body's keys as its keywords."""
        size, given = len(body.text) + WRITING_SIZE * written, body.model_dump(exclude={"study"})
        return await self(body.study, size, lambda model: getattr(model, name)(**given))

    async def write(
        self, model: "TokenByToken", begun: list["Continuation"]
    ) -> AsyncGenerator[tuple[int, "Part"], None]:
        """Each part as it is written, with its text's index. Waiting requests share a batch."""
        loop, parts = asyncio.get_running_loop(), asyncio.Queue[Any]()

        def deliver(index: int, part: "Part") -> None:
            loop.call_soon_threadsafe(parts.put_nowait, (index, part))

        readers = {each: partial(deliver, index) for index, each in enumerate(begun)}
        size = sum(4 * len(each.prompt) + WRITING_SIZE * each.max_tokens for each in begun)
        task = Task(partial(_write, model), readers, size, model, _WRITING_BATCH_SIZE)
        running, left = asyncio.create_task(self.run(task)), len(begun)
        running.add_done_callback(lambda _: parts.put_nowait(None))
        try:
            while left:
                index, part = await parts.get() or running.result()  # Which raises its failure.
                left -= part.finish_reason is not None
                yield index, part
        finally:
            running.cancel()
            for each in begun:  # If the client has gone, they leave the batch.
                each.is_done = True


def _write(model: "TokenByToken", requests: Sequence[dict["Continuation", Any]]) -> list[None]:
    readers = dict(chain.from_iterable(each.items() for each in requests))
    for each, part in model.write([*readers]):
        readers[each](part)
    return [None] * len(requests)


async def _caller(service: TheService, request: Request) -> _Caller:
    return _Caller(service, request)


Caller = Annotated[_Caller, Depends(_caller)]


def _scores(service: Service, bodies: Sequence[ToScore]) -> list[str]:
    """As JSON, which for a large request would hold up the event loop."""
    texts = [*chain.from_iterable(each.texts for each in bodies)]
    contexts = [each.context for each in bodies for _ in each.texts]
    model = service.models.get(bodies[0].study)
    scores = iter(model.score(texts, bodies[0].per_word, context=contexts))
    rows = ((Score(**s).model_dump_json() for s in islice(scores, len(b.texts))) for b in bodies)
    return [f"[{','.join(own)}]" for own in rows]


@router.post("/score", response_model=list[Score])
async def score(body: ToScore, call: Caller) -> Response:
    """One score for each text, in order, each read from a fresh start."""
    size = sum(len(body.context) + len(text) + 5 for text in body.texts)
    if size > MAX_READ_CHARACTERS:
        raise InputError(
            f"With the context before each, the texts have over {MAX_READ_CHARACTERS:,} "
            "characters. Send fewer at a time."
        )
    task = Task(partial(_scores, call.service), body, size, batch=(body.study, body.per_word))
    return Response(await call.run(task), media_type="application/json")


@router.post("/predict")
async def predict(body: ToContinue, call: Caller) -> list[Prediction]:
    """The likeliest whole words after the text, likeliest first."""
    return await call.method("predict", body, body.count)


@router.post("/complete")
async def complete(body: ToComplete, call: Caller) -> list[Completion]:
    """Phrases that begin with the word being typed, or else with the next word."""
    return await call.method("complete", body, body.count * body.max_words)


@router.post("/generate")
async def generate(body: ToGenerate, call: Caller) -> dict[Literal["text"], str]:
    """The text, and a continuation that is sampled up to an end mark."""
    model, begun = await call(body.study, 0, lambda m: (m._tokens, m._begin(body.text, body)))
    return {"text": begun.whole([part async for _, part in call.write(model, [begun])])}
