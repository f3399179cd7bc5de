"""OpenAI's completions, and each model's tokenizer as lm-evaluation-harness asks for it."""

import secrets
import time
import uuid
from collections.abc import Callable
from functools import partial
from itertools import accumulate, product
from typing import TYPE_CHECKING, Annotated, Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import ConfigDict, Field, ValidationError, ValidationInfo, field_validator

from cas.errors import InputError
from cas.schemas.base import Body, Line, Number, View
from cas_api.model_routes import MAX_TEXTS, MAX_TOKENS, WRITING_SIZE, Text, with_model
from cas_api.problems import documented
from cas_api.service import OWN, Service, ServingCost, StudyName

if TYPE_CHECKING:
    from cas.inference.model import Model
    from cas.inference.token_by_token import Token

MAX_ALL_TOKENS = 50_000
"""That one request may have written, or echoed with their log-probabilities."""

Ids = Annotated[list[int], Field(max_length=25_000)]
Stop = Annotated[str, Field(max_length=100)]

router = APIRouter(tags=["OpenAI"], responses=documented(400, 404, 409, 413, 429))


class StreamOptions(Body):
    include_usage: bool | None = False
    include_obfuscation: bool | None = None
    continuous_usage_stats: bool | None = None


class CompletionRequest(Body):
    """What CAS cannot do is refused, unless it has its neutral value."""

    model_config = ConfigDict(
        json_schema_extra={"examples": [{"model": OWN, "prompt": "the company", "logprobs": 2}]}
    )

    model: Line | None = OWN
    """A study, or the server's own model: by its name, or as `default`."""
    prompt: Text | Ids | list[Text] | list[Ids] = ""
    max_tokens: int | None = Field(16, ge=0, le=MAX_TOKENS)
    temperature: float | None = Field(1.0, ge=0)
    top_p: float | None = Field(1.0, ge=0, le=1)
    n: int | None = Field(1, ge=1, le=128)
    logprobs: int | None = Field(None, ge=0, le=20)
    echo: bool | None = False
    stop: Stop | Annotated[list[Stop], Field(max_length=16)] | None = None
    seed: int | None = None
    stream: bool | None = False
    """The whole answer comes as one event."""
    stream_options: StreamOptions | None = None
    user: str | None = None
    best_of: int | None = None
    """Only if it equals `n`."""
    repetition_penalty: float | None = Field(1, ge=1, le=1)
    top_k: Literal[-1, 0] | None = None
    frequency_penalty: float | None = Field(0, ge=0, le=0)
    presence_penalty: float | None = Field(0, ge=0, le=0)
    logit_bias: Annotated[dict[str, float], Field(max_length=0)] | None = None
    suffix: Literal[""] | None = None

    @field_validator("prompt", mode="wrap")
    @classmethod
    def _one_of_four_forms(cls, given: object, validate: Callable[[object], Any]) -> Any:
        try:
            return validate("" if given is None else given)
        except ValidationError:
            raise ValueError(
                "give a text of up to 100,000 characters, up to 25,000 token ids, or a list of "
                "either"
            ) from None

    @field_validator("best_of")
    @classmethod
    def _all_are_returned(cls, given: int | None, others: ValidationInfo) -> int | None:
        if given not in (None, 1, others.data.get("n")):
            raise ValueError("CAS returns every sample, so it must equal n")
        return given

    @property
    def prompts(self) -> list[Any]:
        given: Any = self.prompt
        return (
            [given] if isinstance(given, str) or not given or isinstance(given[0], int) else given
        )

    @property
    def new_tokens(self) -> int:
        return 16 if self.max_tokens is None else self.max_tokens


class Logprobs(View):
    tokens: list[str]
    token_logprobs: list[Number | None]
    top_logprobs: list[dict[str, Number] | None]
    text_offset: list[int]

    @classmethod
    def of(cls, tokens: "list[Token]", offset: int) -> "Logprobs":
        return cls(
            tokens=[each.text for each in tokens],
            token_logprobs=[each.logprob for each in tokens],
            top_logprobs=[each.likeliest for each in tokens],
            text_offset=[*accumulate((len(each.text) for each in tokens), initial=offset)][:-1],
        )


class Choice(View):
    index: int
    text: str
    logprobs: Logprobs | None
    finish_reason: Literal["stop", "length"]


class Usage(View):
    prompt_tokens: int = 0
    completion_tokens: int = 0
    total_tokens: int = 0


class TextCompletion(View):
    id: str
    object: Literal["text_completion"] = "text_completion"
    created: int
    model: str
    choices: list[Choice]
    usage: Usage | None


class ListedModel(View):
    id: str
    object: Literal["model"] = "model"
    created: int = 0
    owned_by: str = "cas"


class ModelList(View):
    object: Literal["list"] = "list"
    data: list[ListedModel]


class ToTokenize(Body):
    prompt: str
    add_special_tokens: Literal[False] = False


class Tokenized(View):
    tokens: list[int]


class ToDetokenize(Body):
    tokens: Ids


class Detokenized(View):
    prompt: str


class TokenizerInfo(View):
    eos_token: str
    """The end mark's name. Tokenizing that alone gives its id."""


@router.get("/models")
def list_models(service: ServingCost) -> ModelList:
    """The server's own, and each study that has one."""
    own = [ListedModel(id=OWN)] * service.models.has_own
    studies = (each for each in service.studies.all() if each.best)
    return ModelList(
        data=own + [ListedModel(id=s.name, created=int(s.created_at)) for s in studies]
    )


@router.post("/completions", response_model=TextCompletion)
async def create_completion(
    body: CompletionRequest, service: ServingCost, request: Request
) -> Response:
    """Each prompt, as text or as token ids, is read from a fresh start."""
    copies, prompts = body.n or 1, body.prompts
    read = copies * sum(len(each) // 4 if isinstance(each, str) else len(each) for each in prompts)
    written = copies * len(prompts) * body.new_tokens
    if copies * len(prompts) > MAX_TEXTS or max(read, written) > MAX_ALL_TOKENS:
        raise InputError(
            f"A request can have {MAX_TEXTS:,} choices, and read or write {MAX_ALL_TOKENS:,} "
            "tokens in all. Send fewer prompts at a time."
        )
    size = 4 * read + WRITING_SIZE * written
    events = await _with_named(service, request, body.model, size, partial(_events, body))
    if not body.stream:
        return Response(events[0], media_type="application/json")
    stream = "".join(f"data: {event}\n\n" for event in [*events, "[DONE]"])
    return Response(stream, media_type="text/event-stream")


@router.post("/models/{name}", response_model=TextCompletion)
async def create_completion_by_name(
    name: StudyName, body: CompletionRequest, service: ServingCost, request: Request
) -> Response:
    """As `/completions`, at an address under which a client also finds the model's tokenizer."""
    return await create_completion(body.model_copy(update={"model": name}), service, request)


@router.get("/models/{name}/tokenizer_info")
async def tokenizer_info(name: StudyName, service: ServingCost, request: Request) -> TokenizerInfo:
    def end_mark(model: "Model") -> str:
        return model._pieces.name(model._loaded.lexicon.conventions.end_id)

    return TokenizerInfo(eos_token=await _with_named(service, request, name, 0, end_mark))


@router.post("/models/{name}/tokenize")
async def tokenize(
    name: StudyName, body: ToTokenize, service: ServingCost, request: Request
) -> Tokenized:
    """The ids that scoring gives a text, without end marks."""

    def ids(model: "Model") -> list[int]:
        from cas.inference.token_by_token import encode

        return encode(model._loaded, model._pieces, body.prompt)

    return Tokenized(tokens=await _with_named(service, request, name, len(body.prompt), ids))


@router.post("/models/{name}/detokenize")
async def detokenize(
    name: StudyName, body: ToDetokenize, service: ServingCost, request: Request
) -> Detokenized:
    def text(model: "Model") -> str:
        from cas.inference.token_by_token import decode

        return decode(model._loaded, model._pieces, body.tokens)

    return Detokenized(prompt=await _with_named(service, request, name, len(body.tokens), text))


async def _with_named(
    service: Service, request: Request, name: str | None, size: int, use: Callable[["Model"], Any]
) -> Any:
    is_own = service.models.has_own and name in (OWN, service.models.own_name)
    return await with_model(service, request, None if is_own else name, size, use)


def _events(body: CompletionRequest, model: "Model") -> list[str]:
    """The answer as JSON. Where a stream is to include its usage, that follows on its own."""
    answer = _answer(body, model)
    if not (body.stream and body.stream_options and body.stream_options.include_usage):
        return [answer.model_dump_json()]
    changes: list[dict[str, Any]] = [{"usage": None}, {"choices": []}]
    return [answer.model_copy(update=each).model_dump_json() for each in changes]


def _answer(body: CompletionRequest, model: "Model") -> TextCompletion:
    from cas.inference.token_by_token import continue_prompt
    from cas.inference.writing import Sampling

    stops = [body.stop] if isinstance(body.stop, str) else body.stop or []
    choices, usage = list[Choice](), Usage()
    for prompt, copy in product(body.prompts, range(body.n or 1)):
        sampling = Sampling(
            max_tokens=max(1, body.new_tokens),
            temperature=1 if body.temperature is None else body.temperature,
            top_p=1 if body.top_p is None else body.top_p,
            seed=secrets.randbits(63) if body.seed is None else (body.seed + copy) % 2**63,
        )
        done = continue_prompt(
            model._loaded,
            model._pieces,
            prompt,
            sampling if body.new_tokens else None,
            stops=stops,
            likeliest=body.logprobs or 0,
            echo=bool(body.echo) and body.logprobs is not None,
        )
        text, tokens, offset = done.text, done.tokens, len(done.prompt)
        if body.echo:
            text, tokens, offset = done.prompt + text, done.echoed + tokens, 0
        logprobs = None if body.logprobs is None else Logprobs.of(tokens, offset)
        choices.append(
            Choice(index=len(choices), text=text, logprobs=logprobs, finish_reason=done.finish)
        )
        usage.prompt_tokens += done.prompt_length * (not copy)
        usage.completion_tokens += len(done.tokens)
    usage.total_tokens = usage.prompt_tokens + usage.completion_tokens
    name, now = f"cmpl-{uuid.uuid4().hex}", int(time.time())
    return TextCompletion(
        id=name, created=now, model=body.model or OWN, choices=choices, usage=usage
    )
