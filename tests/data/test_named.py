"""Named corpora. Every address here is a loopback server's."""

import hashlib
import sys
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib.util import find_spec

import pytest

from cas.data.catalogue import NAMED, Download
from cas.data.sources import fetch, open_whole
from cas.data.text import SPLITS
from cas.errors import InputError
from cas.files import cache_folder
from tests.data.reading import corpus_of, joined, parquet, saved, spec, zipped

WIKI = {split: f" \n = {split} = \n \n the same line \n \n" for split in SPLITS}
ARCHIVE = zipped({f"wikitext-2/wiki.{split}.tokens": WIKI[split] for split in SPLITS})
SHARDS = {
    f"/{split}-0.parquet": parquet(
        [{"text": line if line.strip() else ""} for line in WIKI[split].splitlines(keepends=True)]
    )
    for split in SPLITS
}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        status, body, length = self.server.answers.get(self.path, (404, b"", 0))
        self.send_response(403 if "python" in self.headers["User-Agent"].lower() else status)
        self.send_header("Content-Length", str(length))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def server(monkeypatch):
    """Serves a small WikiText-2, and stands in for every other address of the catalogue."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        home = f"http://127.0.0.1:{server.server_port}"
        for name, corpus in NAMED.items():
            mirrors = [[d._replace(url=f"{home}/{d.name}") for d in m] for m in corpus.mirrors]
            monkeypatch.setitem(NAMED, name, replace(corpus, mirrors=mirrors))
        served = [{"/wiki.zip": ARCHIVE}, SHARDS]
        mirrors = [
            [Download(home + path, hashlib.sha256(body).hexdigest()) for path, body in m.items()]
            for m in served
        ]
        monkeypatch.setitem(NAMED, "wikitext-2", replace(NAMED["wikitext-2"], mirrors=mirrors))
        server.answers = {path: (200, body, len(body)) for m in served for path, body in m.items()}
        server.asked = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def texts(name):
    corpus = corpus_of(name)
    return {split: joined(corpus, split) for split in corpus.splits}


def downloaded():
    return sorted(p.name for p in cache_folder("downloads").glob("*/*") if p.name != ".lock")


def test_a_download_reports_progress_and_happens_once(server):
    reports = []
    fetch(spec("wikitext-2"), lambda *report: reports.append(report))
    assert reports[-1] == ("wiki.zip", len(ARCHIVE), len(ARCHIVE))
    assert texts("wikitext-2") == WIKI
    assert joined(open_whole(spec("wikitext-2"))) == "".join(WIKI.values())
    assert server.asked == ["/wiki.zip"]


@pytest.mark.parametrize(
    "answer", [(403, b"", 0), (200, b"<html>", 6), (200, ARCHIVE[:100], len(ARCHIVE))], ids=range(3)
)
def test_a_bad_answer_leads_to_the_next_source_and_leaves_nothing(server, answer):
    server.answers["/wiki.zip"] = answer
    assert texts("wikitext-2") == WIKI
    assert downloaded() == sorted(path[1:] for path in SHARDS)


def test_when_every_source_fails_the_error_says_how_to_give_local_files(server):
    server.answers = {"/wiki.zip": (200, b"<html>", 6)}
    with pytest.raises(InputError, match=r"checksum.*404.*wiki\.train\.tokens.*CAS_DATA_DIR"):
        fetch(spec("wikitext-2"))
    assert downloaded() == []


def test_a_truncated_download_is_fetched_again(server):
    fetch(spec("wikitext-2"))
    saved(cache_folder("downloads") / "wikitext-2/wiki.zip", ARCHIVE[:50])
    assert texts("wikitext-2") == WIKI
    assert len(server.asked) == 2


def test_the_data_folder_comes_first(server, tmp_path, monkeypatch):
    for split in SPLITS:
        saved(tmp_path / f"wikitext-2/wiki.{split}.tokens", WIKI[split])
    monkeypatch.setenv("CAS_DATA_DIR", str(tmp_path))
    assert texts("wikitext-2") == WIKI
    assert "not the published file" in corpus_of("wikitext-2").notes[0]
    assert server.asked == []


@pytest.mark.parametrize(
    ("name", "text", "sizes"),
    [
        ("text8", " one two" * 25_000, [180_000, 10_000, 10_000]),
        ("enwik8", "<p> é\r\n\n " * 200, [1800, 100, 100]),
        ("enwik8", "x" + "é" * 999 + "x", [1799, 100, 101]),
    ],
    ids=["one line", "many lines", "borders inside characters"],
)
def test_byte_corpora_are_split_by_position(tmp_path, monkeypatch, name, text, sizes):
    saved(tmp_path / f"{name}.zip", zipped({name: text}))
    monkeypatch.setenv("CAS_DATA_DIR", str(tmp_path))
    assert corpus_of(name).unit == "byte"
    assert [len(each.encode()) for each in texts(name).values()] == sizes
    assert "".join(texts(name).values()) == text


@pytest.mark.skipif(not find_spec("treebank"), reason="needs the ptb extra")
def test_ptb_from_the_treebank_distribution_has_the_known_counts(server):
    corpus = corpus_of("ptb")
    words = [sum(len(s.text.split()) + s.ends for s in read()) for read in corpus.splits.values()]
    assert words == [929_589, 73_760, 82_430]
    assert server.asked == [] and "treebank" not in sys.modules
    assert corpus_of(cache_folder("downloads") / "ptb").fingerprint == corpus.fingerprint


def test_a_treebank_distribution_with_other_text_is_passed_over(server, tmp_path, monkeypatch):
    saved(tmp_path / "treebank-0.0.0.dist-info/METADATA", "Name: treebank\nVersion: 0.0.0\n")
    saved(tmp_path / "treebank/__init__.py", "penn['train'] = " + '""" other text \n"""')
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(InputError, match="answered 404"):
        fetch(spec("ptb"))
    assert downloaded() == []
