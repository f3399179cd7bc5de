"""The service under load: short requests beside the largest, and many clients against one.

    python -m benchmarks serving MODEL [--seconds 5]

The clients run on the server's own cores. Each sends one of banking77's test queries at a time.
"""

import argparse
import http.client
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import cycle
from statistics import median

from benchmarks.corpora import queries
from cas_api.guards import MAX_BODY_BYTES
from tests.service.servers import as_command

CLIENTS, TURNS = 16, 3


def ask(connection, texts=None):
    """The seconds that `/score` takes, or without texts `/health`."""
    began, body = time.perf_counter(), texts and json.dumps({"texts": texts})
    route = ("POST", "/api/v1/score") if texts else ("GET", "/health")
    connection.request(*route, body, {"Content-Type": "application/json"})
    response = connection.getresponse()
    assert response.read() and response.status == 200, response.status
    return time.perf_counter() - began


def beside_the_largest(connect, lines, count, seconds):
    """The largest body, as `count` texts. It is sent again until the time is up."""
    text, stop = (" ".join(lines) * 10).encode("ascii", "ignore").decode(), threading.Event()
    size, text = min(100_000, MAX_BODY_BYTES // count - 5), text.replace('"', "'")
    large = [text[at * size : (at + 1) * size] for at in range(count)]

    def keep_busy(connection):
        try:
            while not stop.is_set():
                ask(connection, large)
        except (OSError, http.client.HTTPException):
            assert stop.is_set()

    with ThreadPoolExecutor() as pool, closing(connect()) as own, closing(connect()) as other:
        busy, began, times = pool.submit(keep_busy, other), time.perf_counter(), []
        for line in cycle(lines):
            time.sleep(0.1)
            times.append((ask(own, [line]), ask(own)))
            if time.perf_counter() > began + seconds:
                break
        stop.set()
        other.sock.shutdown(2)
        busy.result()
    for name, each in zip(("/score", "/health"), zip(*times, strict=True), strict=True):
        print(f"Beside {count} texts, {name}: median {median(each):.3f} s, worst {max(each):.3f}")


def throughput(connect, lines, clients, seconds):
    def client(index):
        with closing(connect()) as connection:
            for done, line in enumerate(cycle(lines[index::clients])):
                if time.perf_counter() > began + seconds:
                    return done
                ask(connection, [line])
        return 0

    with ThreadPoolExecutor(clients) as pool:
        began = time.perf_counter()
        return sum(pool.map(client, range(clients))) / (time.perf_counter() - began)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--seconds", type=float, default=4, help="for each turn")
    options, lines = parser.parse_args(), queries()
    with as_command("--model", options.model) as client:

        def connect():
            return http.client.HTTPConnection("127.0.0.1", client.base_url.port)

        throughput(connect, lines, 1, 1)
        turns = [
            [throughput(connect, lines, clients, options.seconds) for clients in (1, CLIENTS)]
            for _ in range(TURNS)
        ]
        one, many = map(median, zip(*turns, strict=True))
        ratios = ", ".join(f"{b / a:.2f}" for a, b in turns)
        print(f"Requests a second: {one:.0f} for one client, {many:.0f} for {CLIENTS}: {ratios}")
        for count in (10, 1000):
            beside_the_largest(connect, lines, count, 5 * options.seconds)


if __name__ == "__main__":
    main()
