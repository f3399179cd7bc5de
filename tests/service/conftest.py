import threading

import pytest
from playwright.sync_api import expect, sync_playwright

from cas import clock
from cas.errors import InputError
from cas.run.__main__ import drive
from cas.store.studies import open_studies
from cas_api import launcher
from tests.service.servers import in_thread, installed

OFFLINE_FLAGS = [
    "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking",
    "--disable-component-update", "--disable-sync",
]  # fmt: skip

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    chromium = installed("chromium", "chromium-browser")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=OFFLINE_FLAGS)


@pytest.fixture
def page(browser):
    """Fails the test if a script throws, breaks the page's policy, or asks another host."""
    page, faults = browser.new_page(), []

    def note_foreign(request):
        if not request.url.startswith(("http://127.0.0.1:", "file:", "data:", "blob:")):
            faults.append(request.url)

    page.set_default_timeout(60_000)
    page.on("request", note_foreign)
    page.on("pageerror", faults.append)
    page.on("console", lambda said: "Security Policy" in said.text and faults.append(said.text))
    yield page
    page.close()
    assert faults == []


@pytest.fixture
def studies(fresh_home):
    with open_studies() as opened:
        yield opened


@pytest.fixture
def client(studies):
    with in_thread(studies) as connected:
        yield connected


@pytest.fixture
def drivers(studies, without_ray, monkeypatch):
    """The server's searches run in threads, which saves starting a process and Ray for each.

    Gives an event: while it is cleared, a new search stays `starting`.
    """
    may_begin, threads = threading.Event(), []

    class Driver(threading.Thread):
        status = None

        def __init__(self, command, **_):
            super().__init__()
            self.study, *self.seeds = command[command.index("cas.run") + 1 :]
            threads.append(self)
            self.start()

        def run(self):
            may_begin.wait()
            try:
                drive(studies, self.study, [*map(int, self.seeds)], clock.now())
                self.status = 0
            except InputError:
                self.status = 2
            finally:
                self.status = 1 if self.status is None else self.status

        def poll(self):
            return self.status

        def wait(self):
            self.join()
            return self.status

    monkeypatch.setattr(launcher, "Popen", Driver)
    may_begin.set()
    yield may_begin
    may_begin.set()
    for study in studies.all():
        studies.update(study, stop_requested=True)
    for thread in threads:
        thread.join()
