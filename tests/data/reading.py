"""Shorthand for the readers' tests."""

import io
import random
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq

from cas.data.reading.rows import Copying
from cas.data.reading.source import RowOptions
from cas.data.records import one_source, read_records
from cas.data.shards import copy_rows
from cas.data.sources import DataSpec, open_corpus, open_whole
from cas.inference.rescore.recognisers import Options, located_lists


def saved(path, content, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode(encoding))
    return path


def parquet(rows):
    out = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), out)
    return out.getvalue()


def arrow(rows, writer=pa.ipc.new_stream):
    out, table = io.BytesIO(), pa.Table.from_pylist(rows)
    with writer(out, table.schema) as file:
        file.write_table(table, max_chunksize=3)
    return out.getvalue()


def zipped(members):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return out.getvalue()


def sentences(count, seed=0):
    """Different lines of eight or so words."""
    rng = random.Random(seed)
    words = ["card", "bank", "lost", "my", "the", "where", "is", "late", "fee", "why", "cash"]
    return [f"{' '.join(rng.choices(words, k=7))} s{seed}n{n}" for n in range(count)]


def as_lines(texts):
    return "".join(f"{text}\n" for text in texts)


def spec(*paths, **options):
    return DataSpec(paths=tuple(map(str, paths)), **options)


def corpus_of(*paths, **options):
    return open_corpus(spec(*paths, **options))


def split_texts(corpus):
    return {split: [segment.text for segment in read()] for split, read in corpus.splits.items()}


def joined(corpus, split="test"):
    return "".join(text + "\n" * ends for text, ends in corpus.splits[split]())


def whole(*paths, **options):
    return split_texts(open_whole(spec(*paths, **options)))["test"]


def texts_of(path, field=None, encoding=None, **more):
    rows = read_records(path, RowOptions(field=field, encoding=encoding, **more))
    return (row.text for row in rows)


def record_texts(*given, **more):
    return list(texts_of(*given, **more))


def json_values(path):
    return [value for _, value in located_lists(path, Options(reading=RowOptions()))]


def copied(path, keep, field=None, encoding=None, column=None, **more):
    out = io.BytesIO()
    copy_rows(
        one_source(path),
        RowOptions(field=field, encoding=encoding, **more),
        Copying(keep, column),
        out,
    )
    return out.getvalue()
