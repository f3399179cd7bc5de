"""The local executor: the child process is itself the one worker."""

from pkgutil import resolve_name

from cas_workers.executors.link import JobThread, Link, local_pool, run_child


def serve(link: Link) -> None:
    link.send(local_pool(link.setup.hardware))
    runner = resolve_name(link.setup.runner)
    while True:
        ticket, job = link.jobs.get()
        thread, state = JobThread(runner, job, link.setup.stop_file), "running"
        while state == "running":
            link.send((ticket, report := thread.next_report()))
            state = report.state


if __name__ == "__main__":
    run_child(serve)
