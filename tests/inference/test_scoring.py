import json
import math
import random
import select
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

import cas as library
from cas.data.reading.rows import Row
from cas.data.records import read_ahead
from cas.errors import InputError
from cas.inference.model import Model
from cas.model.evaluation import evaluate
from tests import tiny
from tests.model.models import tokens_of

AWKWARD = ["", "   ", "\u200b", "😀 😀", "สวัสดีครับ", "[SEP] </s> <|endoftext|>", "<unk>"]
LONG = " ".join(tiny.sentences(30, seed=5))


def logprobs(scores):
    return [score["logprob"] for score in scores]


@pytest.mark.parametrize("family", tiny.SAMPLED)
def test_lines_total_what_evaluation_gives_for_documents(pinned, learned, family):
    texts, loaded = [*tiny.sentences(20, seed=1), LONG, *AWKWARD], learned(family)
    scores = Model(loaded).score(texts)
    metrics = evaluate(loaded.model, tokens_of(pinned(family), texts, "documents")).metrics
    assert -sum(logprobs(scores)) == pytest.approx(metrics.nats, rel=1e-6)
    assert sum(score["words"] for score in scores) == metrics.words
    assert sum(score["tokens"] for score in scores) == metrics.tokens


@pytest.mark.parametrize("family", ["bert", "gpt2", "xlnet"])
def test_a_score_does_not_depend_on_the_other_lines(learned, family):
    model, rng = Model(learned(family)), random.Random(0)
    texts = [" ".join(LONG.split()[start:][: rng.randrange(40)]) for start in range(200)]
    together = logprobs(model.score(texts))
    for size in (1, 7, 64):
        order = rng.sample(range(200), 200 if size > 1 else 20)
        for start in range(0, len(order), size):
            rows = order[start : start + size]
            alone = logprobs(model.score([texts[row] for row in rows]))
            assert alone == pytest.approx([together[row] for row in rows], abs=1e-4, rel=1e-6)


@pytest.mark.parametrize("family", ["bert", "gpt2", "transfo-xl"])
@given(text=st.text(st.characters(), max_size=30))
def test_words_sum_to_the_total_and_end_with_the_end_mark(learned, family, text):
    (score,) = Model(learned(family)).score([text], per_word=True)
    assert -math.inf < score["logprob"] < 0
    assert sum(logprobs(score["per_word"])) == pytest.approx(score["logprob"])
    assert len(score["per_word"]) == score["words"]
    assert score["per_word"][-1]["word"] == "</s>"


@pytest.mark.parametrize("family", tiny.SAMPLED)
def test_unspellable_text_is_not_fluent(learned, family):
    fluent, *others = Model(learned(family)).score(["my card was declined", *AWKWARD[2:6]])
    for other in others:
        assert other["logprob"] / other["words"] < fluent["logprob"] / fluent["words"] - 1


def test_the_surprise_falls_on_the_odd_word(learned):
    (score,) = Model(learned()).score("My card was 😀", per_word=True)
    assert [each["word"] for each in score["per_word"]] == ["My", "card", "was", "😀", "</s>"]
    assert min(score["per_word"], key=lambda each: each["logprob"])["word"] == "😀"
    assert score["unknown"] == 1


def test_what_is_not_text_is_refused(learned):
    with pytest.raises(InputError, match="must be a string, not float"):
        Model(learned()).score(["a", math.nan])


def test_the_command_answers_every_line_and_agrees_with_eval(cas, exported, tmp_path):
    texts = [*tiny.sentences(5), "", LONG, *AWKWARD[2:]]
    table = tmp_path / "rows.jsonl"
    table.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts if text))
    piped = cas("score", exported(), "--per-word", input="\n".join(texts)).stdout
    scores = [json.loads(line) for line in piped.splitlines()]
    expected = library.load(exported()).score(texts)
    assert logprobs(scores) == pytest.approx(logprobs(expected), rel=1e-5)
    rows = [json.loads(line) for line in cas("score", exported(), table).stdout.splitlines()]
    assert list(rows[0]) == ["logprob", "words", "tokens", "unknown", "perplexity", "empty"]
    nats = cas.json("eval", exported(), "--data", table)["nats"]
    assert -sum(logprobs(rows)) == pytest.approx(nats, rel=1e-6)


def test_a_pipe_is_answered_while_it_is_open_and_a_reader_may_leave(cas, exported):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(cas.command("score", exported(), "-"), bufsize=0, **pipes) as process:
        for words in (3, 1):
            process.stdin.write(b"card " * words + b"\n")
            assert select.select([process.stdout], [], [], 300)[0]
            assert json.loads(process.stdout.readline())["words"] == words + 1
        process.stdout.close()
        process.stdin.write(b"unread\n")
        assert process.wait(300) in (0, 1)
        assert process.stderr.read() == b""


@pytest.mark.parametrize(("length", "count"), [(100, 100_000), (100_000, 300)])
def test_a_pipe_is_read_only_a_bounded_way_ahead(length, count):
    taken = 0

    def lines():
        nonlocal taken
        for taken in range(count):
            yield Row(str(taken).ljust(length), taken)
        raise InputError("broken")

    seen = 0
    with pytest.raises(InputError, match="broken"):
        for burst in read_ahead(lines()):
            for line in burst:
                assert line.line == seen and (taken - seen) * length < 1_200_000
                seen += 1
    assert seen == count


def test_a_missing_file_is_refused_before_the_model_is_looked_for(cas, tmp_path):
    assert "absent.txt" in cas("score", "no-model", tmp_path / "absent.txt", status=2).stderr


def test_using_a_folder_imports_neither_ray_nor_optuna_and_opens_no_database(exported, fresh_home):
    code = (
        "import sys, cas; model = cas.load(sys.argv[1]);"
        "model.score(['a']), model.predict('a'), model.generate('a');"
        "print(sorted({'ray', 'optuna', 'transformers'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code, exported()], text=True) == "[]\n"
    assert not (fresh_home / "cas.db").exists()
