"""The child process, which is Ray's driver."""

from cas_workers.executors.cluster import connect
from cas_workers.executors.link import Link, run_child


def serve(link: Link) -> None:
    _, resources = connect(link.setup, link.send)
    # Ray reads the settings that keep it on loopback when it is first imported.
    from cas_workers.executors.tune.searcher import run_on_tune

    run_on_tune(link, resources)


run_child(serve)
