"""The Ray Tune executor, which runs a search's trials. This child process is Ray's driver."""

from cas_workers.executors.cluster import connect
from cas_workers.executors.link import Link, run_child


def serve(link: Link) -> None:
    _, resources = connect(link.setup, link.send)
    # Ray reads the settings that keep it on loopback when it is first imported.
    from cas_workers.executors.tuner import run_on_tune

    run_on_tune(link, resources)


if __name__ == "__main__":
    run_child(serve)
