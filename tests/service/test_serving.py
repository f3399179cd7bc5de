"""The model's routes under load, from other sites, and as OpenAI's client calls them."""

import asyncio
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from random import Random
from types import SimpleNamespace

import httpx
import openai
import pytest

import cas
from cas.errors import BusyError, InputError
from cas.inference.model import Model
from cas_api import lanes
from cas_api.guards import read_origin
from tests import tiny
from tests.service.servers import in_thread, until

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # The client's, of the route.
SITE = "https://mine.example"


@pytest.fixture(scope="module")
def model(tiny_base):
    return cas.load(tiny_base("gpt2"))


@pytest.fixture
def client(studies, model):
    with in_thread(studies, token="sesame", model=model, origins=(SITE,)) as connected:
        yield connected


@pytest.fixture
def completions(client):
    http = httpx.Client(trust_env=False)
    with openai.OpenAI(base_url=f"{client.base_url}/v1", api_key="sesame", http_client=http) as api:
        assert [each.id for each in api.models.list()] == ["default"]
        yield lambda **given: api.completions.create(**{"model": "default"} | given)


def test_completing_and_generating_answer_as_in_python(client, model):
    found = client.post("/api/v1/complete", json={"text": "the c", "max_words": 2}).json()
    assert found == [pytest.approx(each) for each in model.complete("the c", max_words=2)]
    written = client.post("/api/v1/generate", json={"text": "the", "seed": 3, "max_tokens": 9})
    assert written.json() == {"text": model.generate("the", seed=3, max_tokens=9)}


def test_an_echo_has_the_log_probabilities_that_scoring_has(completions, model):
    text, lexicon = "the cat sat on the mat " * 30, model._loaded.lexicon
    ids, end = lexicon.spell(text.split()).ids, lexicon.conventions.end_id
    words = model.score(text, per_word=True)[0]["per_word"]
    for prompt in (text, ids, [[end, *ids]]):
        answer = completions(prompt=prompt, echo=True, logprobs=1, max_tokens=1, temperature=0)
        found = answer.choices[0].logprobs
        scored = [each for each in found.token_logprobs if each is not None]
        assert len(scored) == len(ids) + 1 == answer.usage.total_tokens - (prompt[0] == [end, *ids])
        assert sum(scored[:-1]) == pytest.approx(sum(w["logprob"] for w in words[:-1]), abs=1e-2)
        assert found.top_logprobs[-2][found.tokens[-2]] == found.token_logprobs[-2]


def test_openai_s_options_are_honoured_or_refused_by_name(completions, model):
    given = {"prompt": "the", "seed": 3, "max_tokens": 9, "top_p": 0.95}
    first, second = completions(**given, n=2).choices
    assert "the" + first.text == model.generate("the", seed=3, max_tokens=9) != "the" + second.text
    (stopped,) = completions(**given, stop=first.text[3:6]).choices
    assert (stopped.text, stopped.finish_reason) == (
        first.text.partition(first.text[3:6])[0],
        "stop",
    )
    for wrong in (
        {"presence_penalty": 1},
        {"logit_bias": {"1": 2}},
        {"best_of": 3, "n": 2},
        {"repetition_penalty": 1.1},
        *({"prompt": ids} for ids in ([10**6], [-1], [[1], [-1]], [None, 1], [10**30])),
    ):
        with pytest.raises(openai.BadRequestError) as refusal:
            completions(**given, extra_body=wrong)
        assert (refusal.value.param, refusal.value.type) == (
            next(iter(wrong)),
            "invalid_request_error",
        )
    with pytest.raises(openai.NotFoundError, match="no study named 'gpt-4'"):
        completions(**given, model="gpt-4")


def test_neutral_options_are_accepted(completions):
    given = {"prompt": "the", "max_tokens": 9}
    greedy = completions(**given, temperature=0).choices[0].text
    answer = completions(**given, top_p=0, n=2, best_of=2, extra_body={"repetition_penalty": 1})
    assert [each.text for each in answer.choices] == [greedy] * 2
    *text, last = completions(**given, top_p=0, stream=True, stream_options={"include_usage": True})
    assert "".join(each.choices[0].text for each in text) == greedy
    assert ({each.usage for each in text}, last.choices) == ({None}, [])
    assert last.usage.completion_tokens == len(text) == 9


@pytest.mark.parametrize("family", ["gpt2", "bert"])
def test_a_stream_adds_up_to_the_whole_answer(studies, tiny_base, family):
    """Random weights write parts of characters, lone apostrophes and the starts of stops."""
    random = Random(0)
    with in_thread(studies, model=cas.load(tiny_base(family))) as client:
        for seed in range(6):
            body = {
                "prompt": ["the", "my card "],
                "n": 2,
                "seed": seed,
                "max_tokens": 25 * (seed > 0),
            }
            body |= {"echo": seed % 3 == 0, "logprobs": 1}
            text = client.post("/v1/completions", json=body).json()["choices"][0]["text"]
            body["stop"] = [text[(start := random.randrange(60)) : start + 6], "e!", " q"]
            whole = client.post("/v1/completions", json=body).json()["choices"]
            events = client.post("/v1/completions", json=body | {"stream": True}).text.split("\n\n")
            assert events[-2:] == ["data: [DONE]", ""]
            parts = [json.loads(each.removeprefix("data: "))["choices"][0] for each in events[:-2]]
            for choice in whole:
                *own, last = (each for each in parts if each["index"] == choice["index"])
                assert "".join(each["text"] for each in (*own, last)) == choice["text"]
                assert not any(each["finish_reason"] for each in own)
                assert last["finish_reason"] == choice["finish_reason"]
                for key in ("tokens", "text_offset"):
                    found = [one for each in (*own, last) for one in each["logprobs"][key]]
                    assert found == choice["logprobs"][key]


@pytest.fixture
def steps(model):
    """The rows of each step, which waits for its `permits`, and raises any `failure`."""
    seen = SimpleNamespace(rows=[], permits=threading.Semaphore(0), failure=None)

    def step(_, given):
        seen.rows.append(len(given[0]))
        assert seen.permits.acquire(timeout=60)
        if seen.failure:
            raise seen.failure

    model.generate("the", max_tokens=1)  # So that this prompt takes no step.
    with model._loaded.model.register_forward_pre_hook(step):
        yield seen


def test_a_token_is_sent_before_the_next_is_drawn_and_a_failure_follows_it(completions, steps):
    stream = completions(prompt="the", temperature=0, stream=True)
    assert next(stream).choices[0].finish_reason is None
    steps.failure = RuntimeError("a path of the server's")
    steps.permits.release(2)
    with pytest.raises(openai.APIError, match="server's log"):
        next(stream)
    with pytest.raises(openai.InternalServerError) as failure:
        steps.permits.release(9)
        completions(prompt="the", temperature=0)
    assert failure.value.type == "server_error"


def test_requests_that_wait_together_are_written_in_one_batch(client, model, steps):
    def ask(seed):
        body = {"text": "the", "seed": seed, "max_tokens": 40}
        return client.post("/api/v1/generate", json=body).json()["text"]

    with ThreadPoolExecutor(4) as pool:
        asked = [pool.submit(ask, 0)]
        until(lambda: steps.rows)
        asked += [pool.submit(ask, seed) for seed in range(1, 4)]
        time.sleep(1)
        steps.permits.release(1000)
    assert max(steps.rows) == 3
    alone = [model.generate("the", seed=seed, max_tokens=40) for seed in range(4)]
    assert [each.result() for each in asked] == alone


def test_the_text_before_the_cursor_is_read_once(client, model):
    text, read = " ".join(tiny.sentences(30)), []
    client.post("/api/v1/complete", json={"text": text})
    with model._loaded.model.register_forward_pre_hook(lambda _, ids: read.append(ids[0].shape[1])):
        for typed in (text[:-8], f"{text} m", f"{text} my", f"{text} my c"):
            assert client.post("/api/v1/complete", json={"text": typed}).status_code == 200
    assert 0 < max(read) <= model._loaded.model.spec.window < len(text.split())
    assert sum(each > 16 for each in read) <= 4  # Only where a new window opens.


def test_equal_prompts_give_independent_samples_unless_seeded(completions):
    given = {"prompt": ["the"] * 4, "n": 2, "max_tokens": 12}
    assert len({each.text for each in completions(**given).choices}) > 6
    assert completions(**given, seed=1).choices == completions(**given, seed=1).choices


@pytest.mark.parametrize("family", ["gpt2", "bert"])
def test_greedy_tokens_are_the_best_of_their_own_top_logprobs(studies, published, family):
    model = cas.load(published(family))
    model._loaded.model.vocabulary.bias.data[model._loaded.lexicon.conventions.unknown_id] = 50
    prompts = ["he is unbel", "he is ", "a 62-year-", "I don'", "我的", ""]
    with in_thread(studies, model=model) as client:
        body = {"prompt": prompts, "temperature": 0, "logprobs": 3, "max_tokens": 3}
        choices = client.post("/v1/completions", json=body).json()["choices"]
    for prompt, choice in zip(prompts, choices, strict=True):
        found = choice["logprobs"]
        assert found["tokens"] == [max(top, key=top.get) for top in found["top_logprobs"]]
        written = model.generate(prompt, temperature=0, max_tokens=3)
        assert (prompt + choice["text"]).lstrip() == written
        assert family == "bert" or "".join(found["tokens"]) == choice["text"]


def test_every_error_under_v1_has_openai_s_shape(client):
    route, json_type = "/v1/completions", {"Content-Type": "application/json"}
    for status, answer in (
        (400, client.post(route, content="{", headers=json_type)),
        (400, client.post(route, json={"max_token": 1})),
        (401, client.post(route, json={}, headers={"Authorization": "Bearer no"})),
        (404, client.post("/v1/chat/completions", json={})),
        (405, client.get(route)),
        (413, client.post(route, json={"prompt": "a" * 2**20})),
    ):
        assert answer.status_code == status
        assert answer.json()["error"].keys() == {"message", "type", "param", "code"}
    own = client.post("/api/v1/score", json={})
    assert (own.status_code, "error" in own.json()) == (422, False)


def test_a_users_own_page_may_call_the_models_and_nothing_else(studies, model):
    asking = {"Origin": SITE, "Access-Control-Request-Headers": "content-type"}
    with in_thread(studies, model=model, origins=(read_origin(f"{SITE}:443/", None),)) as client:
        allowed = client.options("/api/v1/score", headers=asking).headers
        assert allowed["Access-Control-Allow-Headers"] == "content-type"
        answer = client.post("/v1/completions", json={}, headers=asking)
        assert (answer.status_code, answer.headers["Access-Control-Allow-Origin"]) == (200, SITE)
        assert client.get("/api/v1/studies", headers=asking).status_code == 403
        assert client.post("/v1/completions", headers={"Origin": f"{SITE}.org"}).status_code == 403
    for wrong in ("*", "mine.example", f"{SITE}/page"):
        with pytest.raises(InputError, match="--allow-origin"):
            read_origin(wrong, None)


def test_waiting_requests_are_batched_and_too_many_are_refused(client, model, monkeypatch):
    score, batches, gate = Model.score, [], threading.Event()

    def held(self, texts, *more, **named):
        batches.append(len(texts))
        gate.wait(60)
        return score(self, texts, *more, **named)

    def ask(count):
        return client.post(
            "/api/v1/score", json={"texts": ["cat " * count], "context": "the" * count}
        )

    monkeypatch.setattr(Model, "score", held)
    monkeypatch.setattr(lanes, "LANES", ((1000, 5), *lanes.LANES[1:]))
    with ThreadPoolExecutor(7) as pool:
        asked = [pool.submit(ask, 1)]
        until(lambda: batches)
        asked += [pool.submit(ask, count) for count in range(2, 8)]
        refused = until(lambda: next((each for each in asked if each.done()), None)).result()
        assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
        assert client.get("/health").status_code == 200
        gate.set()
    assert batches == [1, 5]
    for count, answer in enumerate((each.result() for each in asked), 1):
        wanted = score(model, "cat " * count, context="the" * count)[0]["logprob"]
        assert answer is refused or answer.json()[0]["logprob"] == pytest.approx(wanted, abs=1e-3)


def test_a_long_task_gives_way_and_is_dropped_when_its_client_goes():
    queue, blocks, is_gone, ended = lanes.Lanes(), [], [], threading.Event()

    def endless(_):
        try:
            while not ended.wait(0.001):
                lanes.give_way()
                blocks.append(1)
        finally:
            ended.set()

    def short(_):
        before = len(blocks)
        ended.wait(0.2)
        return [len(blocks) - before]

    async def gone():
        return bool(is_gone)

    async def both():
        long = asyncio.create_task(queue.run(lanes.Task(endless, None, 10**6), gone))
        while not blocks:
            await asyncio.sleep(0.01)
        assert await queue.run(lanes.Task(short, None, 10), gone) <= 2
        is_gone.append(True)
        with pytest.raises(BusyError):
            await long

    asyncio.run(both())
    assert ended.wait(30)
