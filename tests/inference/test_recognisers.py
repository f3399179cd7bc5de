"""The same lists as each tool writes them."""

import json

import numpy as np
import pytest

from cas.errors import InputError
from cas.inference.model import Model
from cas.inference.rescore.lists import read_lists
from tests.data.reading import as_lines, saved, zipped
from tests.inference.test_rescoring import lists

LISTS = {"u-a": [("my cart", -1.0), ("my card", -1.5)], "u-b": [("a dog", -0.5), ("", -2.25)]}
REFS = {"u-a": "my card", "u-b": "a dog"}
FLAT = [
    (n, key, rank + 1, *hyp) for n, key in enumerate(LISTS) for rank, hyp in enumerate(LISTS[key])
]


def espnet(folder):
    for job, key, rank, text, score in FLAT:
        own = folder / "logdir" / f"output.{job + 1}" / f"{9 * rank - 7}best_recog"
        saved(own / "text", f"{key} {text}\n")
        saved(own / "score", f"{key} tensor({score:.4f}" + ", device='cuda:0'" * job + ")\n")
    saved(folder / "text", "u-a my cart\n")
    return folder


def kaldi(folder):
    files = {
        "words_text": lambda t, _: t,
        "acwt": lambda _, s: -10 * (s + 0.25),
        "lmwt.withlm": lambda *_: 0.25,
    }
    for name, value in files.items():
        saved(
            folder / "archives.1" / name,
            as_lines(f"{key}-{rank} {value(t, s)} " for _, key, rank, t, s in FLAT),
        )
    return folder


def nemo(folder):
    return saved(folder / "beams.tsv", as_lines(f"{text}\t{score}" for *_, text, score in FLAT))


def moses(folder):
    return saved(
        folder / "best.txt",
        as_lines(f"{n} ||| {t}  ||| LM0= -4 ||| {s} ||| 0-0" for n, _, _, t, s in FLAT),
    )


def hyporadise(folder):
    rows = [{"input": [t for t, _ in own], "score": [s for _, s in own]} for own in LISTS.values()]
    return saved(folder / "test.json", json.dumps(rows, indent=1))


def mlm_scoring(folder):
    whole = {
        key: {f"hyp_{r}": {"text": t, "score": s} for r, (t, s) in ((10, own[1]), (1, own[0]))}
        for key, own in LISTS.items()
    }
    return saved(folder / "dev.am.json", json.dumps(whole, indent=1))


@pytest.mark.parametrize("write", [espnet, kaldi, nemo, moses, hyporadise, mlm_scoring])
def test_each_tools_lists_and_references_are_read(tmp_path, write):
    has_ids = write in (espnet, kaldi, mlm_scoring)
    lines = [f"{key} {REFS[key]}" for key in reversed(REFS)] if has_ids else list(REFS.values())
    if write is nemo:
        lines = [json.dumps({"audio_filepath": "a.wav", "text": line}) for line in lines]
    path, refs = write(tmp_path / "lists"), saved(tmp_path / "refs", as_lines(lines))
    for given in (None, refs):
        found = list(read_lists(path, refs=given))
        assert [[(hyp.text, hyp.score) for hyp in each.hyps] for each in found] == list(
            LISTS.values()
        )
    assert [each.ref for each in found] == list(REFS.values())


def test_what_is_unclear_names_its_remedy(tmp_path, caplog):
    with pytest.raises(InputError, match="--beam-size"):
        list(read_lists(saved(tmp_path / "a.tsv", "a\t-3\nb\t-2\nc\t-4\n")))
    with pytest.raises(InputError, match="starts with a list's id"):
        list(read_lists(espnet(tmp_path / "e"), refs=saved(tmp_path / "r", "my card\na dog\n")))
    with pytest.raises(InputError, match="1 references for 2 lists"):
        list(read_lists(moses(tmp_path), refs=saved(tmp_path / "r", "my card\n")))
    (one,) = read_lists(saved(tmp_path / "h.json", '[{"input": ["a", "b"], "output": "b"}]'))
    assert [hyp.score for hyp in one.hyps] == [0, -1] and "minus its rank" in caplog.text


def test_tuned_weights_can_be_given_back_and_every_form_keeps_the_users_keys(learned):
    model, given = Model(learned()), [each | {"speaker": "é", "text": "x"} for each in lists(1)]
    tuned = model.rescore(given, tune_on=lists(2))
    weights = {key: tuned[key] for key in ("weight", "length_bonus")}
    found = {
        form: model.rescore(given, write=form, **weights)["chosen"]
        for form in ("jsonl", "nbest", "kaldi", "trn")
    }
    assert found["jsonl"] == tuned["chosen"]
    for choice, whole, line, trn in zip(*found.values(), strict=True):
        assert (choice["speaker"], choice["input_text"], whole["speaker"]) == ("é", "x", "é")
        assert whole["hyps"][0]["index"] == choice["index"]
        assert (line, trn) == (
            f"{choice['id']} {choice['text']}",
            f"{choice['text']} ({choice['id']})",
        )
    assert model.rescore(found["nbest"], **weights)["wer_after"] == tuned["wer_after"]
    for wrong in ({}, {"tune_on": given, "weight": 1}, {"weight": float("nan")}):
        with pytest.raises(InputError, match="--weight"):
            model.rescore(given, **wrong)


def test_the_gains_interval_is_a_bootstraps(learned):
    model, given = Model(learned()), lists(1, count=150)
    figures, rows = model.rescore(given, weight=1), []
    for each, choice in zip(read_lists(given), figures["chosen"], strict=True):
        errors, first = each.word_errors(), np.argmax([hyp.score for hyp in each.hyps])
        rows.append((errors[first] - errors[choice["index"]], len(each.ref.split())))
    drawn = np.random.default_rng(0).choice(rows, (2000, len(rows))).sum(1)
    bounds = np.percentile(drawn[:, 0] / drawn[:, 1], [2.5, 97.5])
    assert figures["wer_gain_interval"] == pytest.approx(bounds, abs=0.05 * np.ptp(bounds))


@pytest.mark.parametrize(
    ("pairs", "errors", "length", "unit"),
    [
        ([("今天天气很好。", "今天 天汽很号。")], 2, 7, "character"),
        ([("这个 project 的deadline是周五", "这个project的 dead line 是周四")], 3, 8, "mixed"),
        ([("今天很好", "今天很号"), ("my card", "my cart")], 2, 6, "mixed"),
        ([("my card", "mycard")], 2, 2, "word"),
    ],
)
def test_errors_are_counted_in_words_and_in_the_characters_of_unspaced_scripts(
    learned, pairs, errors, length, unit
):
    given = [{"ref": ref, "hyps": [{"text": text, "score": 0}]} for ref, text in pairs]
    result = Model(learned()).rescore(given, weight=0)
    assert (result["wer_before"], result["unit"]) == (errors / length, unit)


def numbered_json(folder):
    rows = ({"id": n, "hyps": [{"text": "a", "score": 0}]} for n in range(2))
    return saved(folder / "a.jsonl", as_lines(map(json.dumps, rows)))


@pytest.mark.parametrize(
    ("write", "lines"),
    [
        *((write, ["it is cold", "0 degrees"]) for write in (moses, nemo, numbered_json)),
        *((write, ["1 4 5", "0 9 2"]) for write in (moses, nemo)),
        (hyporadise, ["it is cold", "None of them"]),
    ],
)
def test_a_reference_that_starts_like_an_id_stays_with_its_line(tmp_path, write, lines):
    found = read_lists(write(tmp_path), refs=saved(tmp_path / "refs", as_lines(lines)))
    assert [each.ref for each in found] == lines


def test_references_are_matched_to_numeric_ids_and_never_to_the_wrong_list(tmp_path):
    def references(path, lines):
        return [each.ref for each in read_lists(path, refs=saved(tmp_path / "r", as_lines(lines)))]

    assert references(numbered_json(tmp_path), ["1 b", "0 a"]) == ["a", "b"]
    three = saved(tmp_path / "best", as_lines(f"{n} ||| a ||| f ||| 0" for n in range(3)))
    assert references(three, ["0 a", "1 b", "2 c"]) == ["a", "b", "c"]
    with pytest.raises(InputError, match="ids that the lists do not have"):
        references(three, ["utt-2 a", "utt-1 b", "utt-3 c"])
    with pytest.raises(InputError, match=r"2 lines .* start with 'u-a'"):
        references(espnet(tmp_path / "e"), ["u-a my card", "u-b a dog", "u-a my cart"])


@pytest.mark.parametrize("key", ["1272-128104-000{n}", "speaker-{n}", "talk{n}-1"])
def test_one_transcript_for_each_utterance_is_refused(tmp_path, key):
    texts = ["my card has not come", "close the account now please", "why is there a fee"]
    lines = (f"{key.format(n=n)} {text}" for n, text in enumerate(texts, 1))
    with pytest.raises(InputError, match="one transcript for each utterance"):
        list(read_lists(saved(tmp_path / "text", as_lines(lines))))


def test_ranked_hypotheses_need_no_scores_and_may_be_in_an_archive(tmp_path):
    text = "u-0000-10 my cart is lost\nu-0000-2 my card is lost\n"
    for path in (saved(tmp_path / "text", text), saved(tmp_path / "a.zip", zipped({"t": text}))):
        (one,) = read_lists(path)
        assert [(hyp.text, hyp.score) for hyp in one.hyps] == [
            ("my card is lost", -2),
            ("my cart is lost", -10),
        ]


@pytest.mark.parametrize("reference", ["don &apos;t &#124; R &amp; D", "don 't | R & D"])
def test_moses_escapes_are_undone(tmp_path, reference):
    path = saved(tmp_path / "best", "0 ||| don &apos;t &#124; R &amp; D ||| lm: -4 ||| -1\n")
    (one,) = read_lists(path, refs=saved(tmp_path / "refs", reference))
    assert (one.hyps[0].text, one.word_errors()) == ("don 't | R & D", [0])
