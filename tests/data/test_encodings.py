"""Bytes become the text that was saved, and the user is told how."""

import gzip
import io
import sys

import pytest

from cas.data.sources import open_whole
from cas.errors import InputError
from cas.inference.rescore.lists import read_lists
from tests import tiny
from tests.data.reading import copied, record_texts, saved, spec, texts_of, whole

FRENCH = "Où est ma carte ? J'ai déjà payé à l'hôtel.\nLe garçon préfère une crème brûlée.\n"
POLISH = "Zgubiłem kartę i chciałbym ją zastrzec.\nProszę o pomoc, płatność została odrzucona.\n"
RUSSIAN = "Я потерял свою карту и хочу её заблокировать.\nПочему мой платёж был отклонён?\n"
JAPANESE = "カードをなくしたので、すぐに止めたいです。\n昨日の支払いが拒否されたのはなぜですか。\n"


@pytest.mark.parametrize("copies", [1, 1500])
@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        *((FRENCH, each) for each in ("cp1252", "mac_roman", "cp850", "utf-16-le", "utf-16-be")),
        ("It’s “£5” – or €6… for crème, señor, über Søren.\n", "cp1252"),
        ("Það er ekki hægt að greiða með þessu korti í býtið.\n", "cp1252"),
        *((POLISH, each) for each in ("cp1250", "iso8859_2")),
        ("Ödeme işlemi neden başarısız oldu, lütfen açıklayın.\n", "cp1254"),
        *((RUSSIAN, each) for each in ("cp1251", "koi8_r", "utf-16-le")),
        *((JAPANESE, each) for each in ("cp932", "euc_jp", "utf-16-le")),
        ("我的银行卡丢了，想马上挂失。\n为什么我昨天晚上的付款被拒绝了？\n", "gb18030"),
    ],
    ids=lambda value: value if value.isascii() else "",
)
def test_encodings_without_a_mark(tmp_path, text, encoding, copies):
    assert whole(saved(tmp_path / "a.txt", text * copies, encoding)) == text.splitlines() * copies


def test_one_late_accent_decides_the_encoding_and_is_reported(tmp_path):
    path = saved(tmp_path / "a.txt", "plain line\n" * 120_000 + "café\n", "cp1252")
    assert whole(path)[-1] == "café"
    assert "cp1252" in open_whole(spec(path)).notes[0]


@pytest.mark.parametrize("text", ["It’s fine", "it costs £5", "a naïve café", "I paid €1 today"])
def test_a_character_or_two_in_english_are_read_as_windows_1252(tmp_path, text):
    lines = [*tiny.sentences(5), text, *tiny.sentences(5, seed=1)]
    assert record_texts(saved(tmp_path / "a.txt", "\n".join(lines), "cp1252")) == lines


@pytest.mark.parametrize(
    "text",
    [
        "plain line\n" * 300_000 + "café\n",
        "x" * ((1 << 20) - 1) + "é\n",
        "\x1b[31mred\x1b[0m\n",
        "a\0b\n" + "plain line\n" * 200_000 + "café\n",
        "~{<:Ky2;S{#,NpJ)l6HK!#~}\n",
        '<meta charset="koi8-r">\ncafé\n',
    ],
    ids=["late", "across chunks", "colours", "zero byte", "like HZ", "declared otherwise"],
)
def test_valid_utf8_is_read_as_such_without_a_note(tmp_path, caplog, text):
    assert record_texts(saved(tmp_path / "a.txt", text)) == text.replace("\0", "").splitlines()
    assert caplog.messages == []


def test_a_bad_byte_is_found_deep_in_a_packed_file(tmp_path):
    content = gzip.compress(FRENCH.encode() * 20_000 + b"caf\xe9\n")
    with pytest.raises(InputError, match=r"line 40001: .* not utf-8.*--encoding"):
        next(texts_of(saved(tmp_path / "a.txt.gz", content)))


@pytest.mark.parametrize("encoding", ["cp1251", "utf-16"])
def test_records_name_their_encoding_once(tmp_path, caplog, encoding):
    path = saved(
        tmp_path / "a.jsonl",
        '{"text": "Почему мой платёж был отклонён?", "hyps": [{"text": "", "score": 0}]}\n',
        encoding,
    )
    copied(path, lambda _: True)
    assert caplog.messages == []
    for read in (
        lambda: record_texts(path, "text"),
        lambda: list(read_lists(path)),
    ):
        caplog.clear()
        read()
        (note,) = caplog.messages
        assert f"a.jsonl was read as {encoding}" in note and "--encoding" in note


def test_a_named_encoding_wins_and_has_its_own_cache(tmp_path):
    path = saved(tmp_path / "a.txt", "café\n")
    assert whole(path) == ["café"]
    assert whole(path, encoding="Latin-1") == record_texts(path, None, "latin1") == ["cafÃ©"]
    assert open_whole(spec(path, encoding="Latin-1")).notes == ()
    with pytest.raises(InputError, match=r"line 1: .* not ascii"):
        whole(path, encoding="ascii")


@pytest.mark.parametrize(
    ("mark", "saved_as", "named"),
    [
        ("", "cp037", "cp037"),
        ("", "utf-8", "utf-8-sig"),
        ("\ufeff", "utf-8", "utf-8"),
        ("", "utf-16-le", "utf-16"),
        ("\ufeff", "utf-16-be", "utf-16"),
        ("\ufeff", "utf-32-be", "utf-32"),
    ],
)
def test_a_named_encoding_keeps_the_bytes_that_are_copied(tmp_path, mark, saved_as, named):
    path = saved(tmp_path / "a.txt", f"{mark}né\nça\n", saved_as)
    assert record_texts(path, None, named) == ["né", "ça"]
    assert copied(path, lambda index: index == 1, None, named) == f"{mark}ça\n".encode(saved_as)


@pytest.mark.parametrize("name", ["klingon", "", "base64", "rot13", "unicode_escape", "a\0"])
def test_what_is_no_text_encoding_is_refused_before_any_file_is_opened(name):
    for ask in (lambda: spec("gone.txt", encoding=name), lambda: texts_of(None, None, name)):
        with pytest.raises(InputError, match=r"no text encoding.*--encoding"):
            ask()


@pytest.mark.parametrize("named", [None, "koi8-r"])
def test_standard_input_is_detected_or_named_like_a_file(monkeypatch, caplog, named):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(RUSSIAN.encode("koi8-r"))))
    assert record_texts(None, None, named) == RUSSIAN.splitlines()
    assert ("Standard input was read as koi8-r" in caplog.text) == (named is None)


def test_a_pipe_gives_the_lines_above_a_bad_byte(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"caf\xc3\xa9\nn\xe9e\n")))
    records = texts_of(None, None, "utf-8")
    assert next(records) == "café"
    with pytest.raises(InputError, match=r"Standard input, line 2: .*--encoding"):
        next(records)
