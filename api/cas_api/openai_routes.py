"""OpenAI's completions, and each model's tokenizer as lm-evaluation-harness asks for it."""

import asyncio
import time
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable
from contextlib import aclosing
from itertools import accumulate, product
from typing import TYPE_CHECKING, Annotated, Any, Literal

from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import ConfigDict, Field, ValidationError, field_validator, model_validator

from cas.errors import CasError, InputError, about
from cas.schemas.base import Body, Line, Number, View
from cas_api.model_routes import MAX_TEXTS, MAX_TOKENS, Caller, Text
from cas_api.problems import documented, explained
from cas_api.service import OWN, StudyName, TheService

if TYPE_CHECKING:
    from cas.inference.token_by_token import Continuation, Part, TokenByToken

MAX_ALL_TOKENS = 50_000
"""That one request may have written, or echoed with their log-probabilities."""

Ids = Annotated[list[int], Field(max_length=25_000)]
Stop = Annotated[str, Field(max_length=100)]

router = APIRouter(tags=["OpenAI"], responses=documented(400, 404, 409, 413, 429))


class CompletionRequest(Body):
    """What CAS cannot do is refused, unless it has its neutral value."""

    model_config = ConfigDict(
        json_schema_extra={"examples": [{"model": OWN, "prompt": "the company", "logprobs": 2}]}
    )

    model: Line = OWN
    """A study, or the server's own model: by its name, or as `default`."""
    prompt: Text | Ids | list[Text] | list[Ids] = ""
    max_tokens: int = Field(16, ge=0, le=MAX_TOKENS)
    temperature: float = Field(1.0, ge=0, allow_inf_nan=False)
    top_p: float = Field(1.0, ge=0, le=1)
    n: int = Field(1, ge=1, le=128)
    logprobs: int | None = Field(None, ge=0, le=20)
    echo: bool = False
    stop: Stop | Annotated[list[Stop], Field(max_length=16)] = ""
    seed: int | None = None
    stream: bool = False
    """Each token comes as an event of its own, as soon as it is drawn."""
    stream_options: dict[str, bool | None] = Field(default_factory=dict)
    user: str = ""
    best_of: int = 1
    """Only if it equals `n`."""
    repetition_penalty: float = Field(1, ge=1, le=1)
    top_k: Literal[-1, 0] = 0
    frequency_penalty: float = Field(0, ge=0, le=0)
    presence_penalty: float = Field(0, ge=0, le=0)
    logit_bias: dict[str, float] = Field(default_factory=dict, max_length=0)
    suffix: Literal[""] = ""

    @model_validator(mode="before")
    @classmethod
    def _null_is_the_default(cls, given: object) -> object:
        return (
            {k: v for k, v in given.items() if v is not None} if isinstance(given, dict) else given
        )

    @field_validator("prompt", mode="wrap")
    @classmethod
    def _one_of_four_forms(cls, given: object, validate: Callable[[object], Any]) -> Any:
        try:
            return validate(given)
        except ValidationError:
            raise ValueError(
                "give a text of up to 100,000 characters, up to 25,000 token ids, or a list of "
                "either"
            ) from None

    @property
    def prompts(self) -> list[Any]:
        given: Any = self.prompt
        is_one = isinstance(given, str) or not given or isinstance(given[0], int)
        return [given] if is_one else given


class Logprobs(View):
    tokens: list[str]
    token_logprobs: list[Number | None]
    top_logprobs: list[dict[str, Number] | None]
    text_offset: list[int]


class Choice(View):
    index: int
    text: str
    logprobs: Logprobs | None
    finish_reason: Literal["stop", "length"] | None
    """In a stream, null until the choice's last event."""


class Usage(View):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


class TextCompletion(View):
    id: str
    object: Literal["text_completion"] = "text_completion"
    created: int
    model: str
    choices: list[Choice]
    usage: Usage | None


class ToTokenize(Body):
    prompt: str
    add_special_tokens: Literal[False] = False


class ToDetokenize(Body):
    tokens: Ids


@router.get("/models")
def list_models(service: TheService) -> dict[str, Any]:
    """The server's own, and each study that has one."""
    found = [(OWN, 0.0)] * service.models.has_own
    found += [(each.name, each.created_at) for each in service.studies.all() if each.best]
    data = [{"id": n, "object": "model", "created": int(t), "owned_by": "cas"} for n, t in found]
    return {"object": "list", "data": data}


@router.post("/completions", response_model=TextCompletion)
async def create_completion(body: CompletionRequest, call: Caller) -> Response:
    """Each prompt, as text or as token ids, is read from a fresh start."""
    if body.best_of not in (1, body.n):
        with about("best_of"):
            raise InputError("best_of must equal n, since CAS returns every sample.")
    choices = body.n * len(body.prompts)
    read = body.n * sum(len(p) // 4 if isinstance(p, str) else len(p) for p in body.prompts)
    if choices > MAX_TEXTS or max(read, choices * body.max_tokens) > MAX_ALL_TOKENS:
        raise InputError(
            f"A request can have {MAX_TEXTS:,} choices, and read or write {MAX_ALL_TOKENS:,} "
            "tokens in all. Send fewer prompts at a time."
        )
    model, begun = await _with_tokens(call, body.model, 0, lambda m: (m, _begin(body, m)))
    answer, parts = _Answer(body, begun), call.write(model, begun)
    if body.stream:  # A refusal comes before the first part, and so can still have its status.
        events = answer.events(await anext(parts), parts, call.request)
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # Else nginx holds them.
        return StreamingResponse(events, media_type="text/event-stream", headers=headers)
    by_choice: list[list[Part]] = [[] for _ in begun]
    async for index, part in parts:
        by_choice[index].append(part)
    whole = await asyncio.to_thread(answer.json, enumerate(by_choice), has_usage=True)
    return Response(whole, media_type="application/json")


@router.post("/models/{name}", response_model=TextCompletion)
async def create_completion_by_name(
    name: StudyName, body: CompletionRequest, call: Caller
) -> Response:
    """As `/completions`, at an address under which a client also finds the model's tokenizer."""
    return await create_completion(body.model_copy(update={"model": name}), call)


@router.get("/models/{name}/tokenizer_info")
async def tokenizer_info(name: StudyName, call: Caller) -> dict[Literal["eos_token"], str]:
    """The end mark's name. Tokenizing that alone gives its id."""
    return {"eos_token": await _with_tokens(call, name, 0, lambda model: model.end_mark)}


@router.post("/models/{name}/tokenize")
async def tokenize(name: StudyName, body: ToTokenize, call: Caller) -> dict[str, list[int]]:
    """The `tokens` that scoring gives a text, without end marks."""
    text = body.prompt
    return {"tokens": await _with_tokens(call, name, len(text), lambda model: model.encode(text))}


@router.post("/models/{name}/detokenize")
async def detokenize(name: StudyName, body: ToDetokenize, call: Caller) -> dict[str, str]:
    """The `prompt` that the tokens spell."""
    ids = body.tokens
    return {"prompt": await _with_tokens(call, name, len(ids), lambda model: model.decode(ids))}


async def _with_tokens(
    call: Caller, name: str, size: int, use: Callable[["TokenByToken"], Any]
) -> Any:
    models = call.service.models
    is_own = models.has_own and name in (OWN, models.own_name)
    return await call(None if is_own else name, size, lambda model: use(model._tokens))


def _begin(body: CompletionRequest, model: "TokenByToken") -> list["Continuation"]:
    options = body.model_dump(include={"max_tokens", "temperature", "top_p", "echo"})
    stops = [body.stop] if isinstance(body.stop, str) else body.stop
    seeds = [None if body.seed is None else (body.seed + copy) % 2**63 for copy in range(body.n)]
    with about("prompt"):
        return [
            model.begin(prompt, seed, stops=stops, likeliest=body.logprobs, **options)
            for prompt, seed in product(body.prompts, seeds)
        ]


class _Answer:
    """As JSON: all of it at once, or an event for each part."""

    def __init__(self, body: CompletionRequest, begun: list["Continuation"]) -> None:
        self._body, self._begun = body, begun
        self._head: Any = {"id": f"cmpl-{uuid.uuid4().hex}", "created": int(time.time())}
        self._offsets = [0 if body.echo else len(each.prompt_text) for each in begun]

    async def events(
        self, first: tuple[int, "Part"], rest: AsyncGenerator[Any, None], request: Request
    ) -> AsyncIterator[str]:
        """A failure half way is an event too, on which OpenAI's clients raise their error."""
        try:
            async with aclosing(rest):
                yield f"data: {self.json([(first[0], [first[1]])])}\n\n"
                async for index, part in rest:
                    yield f"data: {self.json([(index, [part])])}\n\n"
        except Exception as error:
            yield f"data: {bytes(explained(request, error).body).decode()}\n\n"
            if not isinstance(error, CasError):
                raise  # For the server's log.
            return
        if self._body.stream_options.get("include_usage"):
            yield f"data: {self.json([], has_usage=True)}\n\n"
        yield "data: [DONE]\n\n"

    def json(self, parts: Iterable[tuple[int, list["Part"]]], has_usage: bool = False) -> str:
        choices, usage = [self._choice(*each) for each in parts], None
        if has_usage:
            read = sum(len(each.prompt) + each.is_marked for each in self._begun[:: self._body.n])
            new = sum(len(each.ids) for each in self._begun)
            usage = Usage(prompt_tokens=read, completion_tokens=new, total_tokens=read + new)
        answer = TextCompletion(**self._head, model=self._body.model, choices=choices, usage=usage)
        return answer.model_dump_json()

    def _choice(self, index: int, parts: list["Part"]) -> Choice:
        tokens = [token for part in parts for token in part.tokens]
        lengths = (len(each.text) for each in tokens)
        *offsets, self._offsets[index] = accumulate(lengths, initial=self._offsets[index])
        logprobs = Logprobs(
            tokens=[each.text for each in tokens],
            token_logprobs=[each.logprob for each in tokens],
            top_logprobs=[each.likeliest for each in tokens],
            text_offset=offsets,
        )
        text, reason = "".join(part.text for part in parts), parts[-1].finish_reason
        asked = None if self._body.logprobs is None else logprobs
        return Choice(index=index, text=text, logprobs=asked, finish_reason=reason)
