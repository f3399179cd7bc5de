"""The local executor: the child process is itself the one worker."""

from cas_workers.executors.link import Link, local_pool, run_child, run_in_turn


def serve(link: Link) -> None:
    link.send(local_pool(link.setup.hardware))
    run_in_turn(link.setup, link.jobs.get, link.send)


if __name__ == "__main__":
    run_child(serve)
