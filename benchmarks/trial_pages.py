"""How long a page of trials takes over HTTP, with 1,000 and 10,000 stored, on both databases.

    python -m benchmarks.trial_pages

The trials are made up. Each query is followed through its cursors, so deep pages count too, and
the two sizes take turns.
"""

import json
import os
import tempfile
import time
from itertools import cycle, islice
from statistics import quantiles

from cas.store.studies import open_studies
from tests.postgres import PostgresServer
from tests.service import records, servers

SIZES = (1000, 10_000)
PAGES = 200
QUERIES = (
    {},
    {"sort": "word_perplexity"},
    {"sort": "-word_perplexity", "state": "complete"},
    {"sort": "-device_seconds", "rnn": "lstm"},
    {"move": "freeze", "frozen": 3},
)


def page_milliseconds(client, query):
    """Page after page, starting again at the end."""
    cursor = {}
    while True:
        began = time.perf_counter()
        answer = client.get(servers.path("study", "trials"), params=query | cursor)
        taken = time.perf_counter() - began
        following = answer.raise_for_status().json()["next"]
        cursor = {"cursor": following} if following else {}
        yield 1000 * taken


def compare(urls):
    for url, size in zip(urls, SIZES, strict=True):
        with open_studies(url) as studies:
            records.add_study(studies, "study", records.random_trials(size))
    with (
        servers.as_command(CAS_STORAGE=urls[0]) as small,
        servers.as_command(CAS_STORAGE=urls[1]) as large,
    ):
        for query in QUERIES:
            turns = cycle([page_milliseconds(client, query) for client in (small, large)])
            times = [next(pages) for pages in islice(turns, 2 * PAGES)]
            few, many = (quantiles(times[first::2], n=20)[-1] for first in (0, 1))
            p95 = dict(zip(SIZES, (round(few, 1), round(many, 1)), strict=True))
            yield {"query": query, "p95_ms": p95, "ratio": round(many / few, 2)}


def main():
    with tempfile.TemporaryDirectory() as folder, PostgresServer(durable=True) as postgres:
        os.environ["CAS_HOME"] = folder
        databases = {
            "sqlite": [f"sqlite:///{folder}/{size}.db" for size in SIZES],
            "postgresql": [postgres.new_database() for _ in SIZES],
        }
        for name, urls in databases.items():
            for figures in compare(urls):
                print(json.dumps({"database": name} | figures), flush=True)


if __name__ == "__main__":
    main()
