"""The form starts only what it shows, and stays open until the study is running."""

import shutil

import pytest
from playwright.sync_api import expect

from cas.schemas.requests import NewStudy
from cas_api import uploads
from tests.service.servers import in_thread, path, until, visit

BESIDE = ".field:has([aria-invalid])"


@pytest.fixture
def server(studies, drivers, tiny_base, corpus_folder, tmp_path):
    shutil.copytree(tiny_base(), tmp_path / "root/model")
    shutil.copytree(corpus_folder, tmp_path / "root/text")
    with in_thread(studies, root=tmp_path / "root", most=1, upload_bytes=10**6) as client:
        yield client


@pytest.fixture
def form(page, server):
    visit(page, server)
    page.get_by_role("button", name="New search").click()
    page.locator("[name=base]").fill("model")
    return page.locator("dialog")


@pytest.fixture
def lines(corpus_folder):
    return (corpus_folder / "train.txt").read_text().splitlines()


def bring(form, name, text):
    file = {"name": name, "mimeType": "", "buffer": text.encode()}
    form.get_by_label("Or upload a file").set_input_files(file)


def press(form, name):
    form.get_by_role("button", name=name, exact=True).click()


def fill(form, **values):
    form.locator("details").evaluate_all("all => all.forEach(each => each.open = true)")
    for name, value in values.items():
        control = form.locator(f"[name={name}]")
        is_select = control.evaluate("each => each.tagName") == "SELECT"
        (control.select_option if is_select else control.fill)(value)


def holding(page, pattern):
    """Gives the requests that match, each of which waits for its `continue_`."""
    held = []
    page.route(pattern, lambda route: held.append(route))
    return held


def wait_for(page, held, count=1):
    until(lambda: page.wait_for_timeout(20) or len(held) >= count, 60)
    return held[count - 1]


def test_start_waits_for_the_upload_and_for_the_study(form, page, studies, drivers, lines):
    names = form.locator("[name]").evaluate_all("all => all.map(each => each.name)")
    assert sorted(names) == sorted(NewStudy.model_json_schema()["properties"])
    press(form, "Start")
    expect(form.locator(BESIDE)).to_contain_text("Choose a text")
    fill(form, data="ptb", steps="1", strategy="none")
    bring(form, "large.txt", "a" * (10**6 + 1))
    expect(form.locator(BESIDE)).to_contain_text("an upload can have 1 MB")
    press(form, "Start")
    expect(form.locator(BESIDE)).to_contain_text("an upload can have 1 MB")
    expect(form.locator("[name=data]")).to_have_value("")

    held = holding(page, "**/uploads?*")
    drivers.clear()
    bring(form, "mine.txt", "\n".join(lines))
    expect(form.get_by_role("status")).to_contain_text("mine.txt: 0 kB of")
    press(form, "Start")
    page.wait_for_timeout(300)
    assert studies.names() == []
    wait_for(page, held).continue_()
    expect(form.locator(".notice")).to_contain_text("Reading the text")
    (study,) = studies.all()
    assert study.state == "starting" and study.settings.data.paths[0].endswith("/mine.txt")
    assert (study.settings.steps, study.settings.strategy) == (1, "none")
    drivers.set()
    expect(page.locator("h1")).to_have_text("model-mine")
    expect(form).to_have_count(0)
    assert studies.get("model-mine").plan


def test_a_refused_start_stays_in_the_form_and_leaves_no_study(form, page, studies, lines):
    def refused(name, words):
        with page.expect_response(lambda response: response.request.method == "DELETE"):
            press(form, "Start")
        expect(form.get_by_role("button", name="Start")).to_be_enabled()  # The form is unlocked.
        expect(form.locator(f"{BESIDE}:has([name={name}])")).to_contain_text(words)
        assert studies.names() == []

    fill(form, seeds="3, 4")
    bring(form, "notes.txt", "\n\n")
    refused("data", "notes.txt")
    assert "upload:" not in form.inner_text()
    bring(form, "notes.txt", "\n".join(lines))  # The same file, mended.
    expect(form.locator(".preview .text").first).to_have_text(lines[0])
    fill(form, base="bert-tinny")
    refused("base", "bert-tiny")
    fill(form, base="model", budget="0.01s")
    refused("budget", "too small")
    expect(form.locator("[name=seeds]")).to_have_value("3, 4")
    form.get_by_label("Remove notes.txt").last.click()
    expect(form.locator(".uploads :checked")).to_have_count(1)
    expect(form.locator(".uploads label")).to_have_count(1)
    assert len(uploads.listed()) == 1


def test_the_preview_and_the_plan_follow_the_form(form, page, studies, lines, tmp_path):
    bring(form, "my <notes>.csv", "asked,said\n" + "".join(f"what is it,{x}\n" for x in lines))
    expect(form.locator(".preview")).to_have_text("Choose the field with the text.")
    press(form, "Show the plan")
    expect(form.locator(BESIDE)).to_contain_text("Choose with “Field” from: 'asked', 'said'")
    assert str(tmp_path) not in form.inner_text()
    fill(form, field="said")
    expect(form.locator(".preview .text").first).to_have_text(lines[0])
    fill(form, encoding="no such")
    page.keyboard.press("Tab")
    expect(form.locator(BESIDE)).to_contain_text("Give “Encoding” a name")
    fill(form, encoding="utf-8", header="yes", budget="soon")
    held = holding(page, "**/plan")
    press(form, "Show the plan")
    first = wait_for(page, held)
    fill(form, budget="2min")
    form.get_by_label("The text is public").check()
    first.continue_()
    second = wait_for(page, held, 2)
    expected = {"budget": "2min", "public_text": True, "header": True, "field": "said"}
    assert second.request.post_data_json.items() >= expected.items()
    second.continue_()
    expect(form.locator(".plan dl")).to_contain_text("epochs")
    expect(form.get_by_role("alert")).to_have_count(0)
    fill(form, budget="3min")
    expect(form.locator(".plan dl")).to_have_count(0)
    assert studies.names() == []


@pytest.mark.slow
def test_trying_again_shows_and_sends_the_whole_request(server, page, studies):
    asked = {
        "data": ["text/train.txt", "text/valid.txt"], "base": "nowhere", "budget": "7min",
        "study": "again", "seeds": [2, 5], "header": False, "read_as": "text", "unit": "word",
        "keep_whitespace": True, "public_text": True, "max_size": "5MB", "max_latency": "9ms",
        "steps": 3, "window": 32, "teacher": "none", "device": "cpu", "blend": "none",
        "keep_trials": True, "train_on_valid": True,
    }  # fmt: skip
    server.post("/api/v1/studies", json=asked, params={"wait": 0}).raise_for_status()
    until(lambda: server.get(path("again-seed2")).json()["state"] == "failed")
    visit(page, server, "again-seed2")
    press(page, "Edit and try again")
    expect(page.locator(f"{BESIDE}:has([name=base])")).to_contain_text("nowhere")
    for name in asked:
        expect(page.locator(f"[name={name}]").last).to_be_visible()
    held = holding(page, "**/studies?wait=0")
    press(page, "Start")
    assert wait_for(page, held).request.post_data_json.items() >= asked.items()
    held[0].abort()
