"""The child process, which is Ray's driver."""

from cas_workers.executors.cluster import connect
from cas_workers.executors.link import Link, load, run_child


def serve(link: Link) -> None:
    _, resources = connect(link.setup, link.send, "cas_workers.executors.tune.preload")
    load("cas_workers.executors.tune.searcher:run_on_tune")(link, resources)


run_child(serve)
