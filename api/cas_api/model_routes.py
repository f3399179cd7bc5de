"""The routes that call a model. They wait in the event loop, and so hold no thread."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain, islice
from typing import TYPE_CHECKING, Annotated, Any

from fastapi import APIRouter, Request, Response
from pydantic import ConfigDict, Field

from cas.errors import InputError
from cas.schemas.base import Body, Line, Number, View
from cas_api.lanes import Task
from cas_api.problems import documented
from cas_api.service import Service, ServingCost

if TYPE_CHECKING:
    from cas.inference.model import Model

MAX_TEXTS, MAX_TOKENS = 1000, 2000
MAX_READ_CHARACTERS = 2_000_000
"""In one request, with a context counted for each text."""
WRITING_SIZE = 30
"""Writing a token takes about as long as reading so many characters."""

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


class ToContinue(ForModel):
    model_config = _example(text="the company said")

    text: Text
    count: int = Field(5, ge=1)


class ToComplete(ToContinue):
    model_config = _example(text="the company sa", max_words=2)

    max_words: int = Field(1, ge=1)


class ToGenerate(ForModel):
    model_config = _example(text="the company said", max_tokens=30)

    text: Text = ""
    max_tokens: int = Field(100, ge=1, le=MAX_TOKENS)
    temperature: float = Field(1.0, ge=0)
    top_p: float = Field(0.95, ge=0, le=1)
    seed: int = Field(0, ge=0, lt=2**63)


class WordScore(View):
    word: str
    logprob: Number


class Score(View):
    logprob: Number
    """The natural logarithm, the end mark included."""
    words: int
    tokens: int
    unknown: int
    perplexity: Number | None
    empty: bool
    """Whether there was no text. If so, it has no perplexity."""
    per_word: list[WordScore] | None = Field(None, exclude_if=lambda value: value is None)
    """If asked for. It ends with the end mark, and sums to `logprob`."""


class Prediction(View):
    word: str
    probability: Number


class Completion(View):
    text: str
    probability: Number
    needs_space: bool
    """Whether a space has to go between the punctuation mark that ends the prompt, and this."""


class Generated(View):
    text: str
    """The prompt, and what follows it."""


async def with_model(
    service: Service, request: Request, study: str | None, size: int, use: Callable[["Model"], Any]
) -> Any:
    task = Task(lambda _: [use(service.models.get(study))], None, size)
    return await service.lanes.run(task, request.is_disconnected)


def _scores(service: Service, bodies: Sequence[ToScore]) -> list[str]:
    """As JSON, which for a large request would hold up the event loop."""
    texts = [*chain.from_iterable(each.texts for each in bodies)]
    contexts = [each.context for each in bodies for _ in each.texts]
    scores = iter(
        service.models.get(bodies[0].study).score(texts, bodies[0].per_word, context=contexts)
    )
    rows = ((Score(**s).model_dump_json() for s in islice(scores, len(b.texts))) for b in bodies)
    return [f"[{','.join(own)}]" for own in rows]


@router.post("/score", response_model=list[Score])
async def score(body: ToScore, service: ServingCost, request: Request) -> Response:
    """One score for each text, in order, each read from a fresh start."""
    size = sum(len(body.context) + len(text) + 5 for text in body.texts)
    if size > MAX_READ_CHARACTERS:
        raise InputError(
            f"With the context before each, the texts have over {MAX_READ_CHARACTERS:,} "
            "characters. Send fewer at a time."
        )
    task = Task(partial(_scores, service), body, size, batch=(body.study, body.per_word))
    scores = await service.lanes.run(task, request.is_disconnected)
    return Response(scores, media_type="application/json")


@router.post("/predict")
async def predict(body: ToContinue, service: ServingCost, request: Request) -> list[Prediction]:
    """The likeliest whole words after the text, likeliest first."""
    size = len(body.text) + WRITING_SIZE * body.count
    return await with_model(
        service, request, body.study, size, lambda model: model.predict(body.text, body.count)
    )


@router.post("/complete")
async def complete(body: ToComplete, service: ServingCost, request: Request) -> list[Completion]:
    """Phrases that begin with the word being typed, or else with the next word."""
    size = len(body.text) + WRITING_SIZE * body.count * body.max_words
    given = body.text, body.count, body.max_words
    return await with_model(service, request, body.study, size, lambda m: m.complete(*given))


@router.post("/generate")
async def generate(body: ToGenerate, service: ServingCost, request: Request) -> Generated:
    """The text, and a continuation that is sampled up to an end mark."""
    size, given = (
        len(body.text) + WRITING_SIZE * body.max_tokens,
        body.model_dump(exclude={"study"}),
    )
    text = await with_model(service, request, body.study, size, lambda m: m.generate(**given))
    return Generated(text=text)
