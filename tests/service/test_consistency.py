"""The dashboard never contradicts itself, a fresh load, or the terminal."""

import re
from dataclasses import replace
from itertools import pairwise

import pytest
from playwright.sync_api import expect
from typer.testing import CliRunner

import cas
from cas.cli.main import app
from cas.records.metrics import ServingCost
from cas.run import manage
from tests.service.records import add_study, make_trial
from tests.service.servers import until, visit

SHOWN = """() => {
    const charts = [...document.querySelectorAll(".canvas")].filter((each) => each.clientWidth);
    const points = charts.map((chart) => chart.data?.map(({ x, y }) => [x, y]));
    const texts = [...document.querySelectorAll("main, .banner:not([hidden])")];
    return [texts.map((each) => each.innerText).join(""), points];
}"""


@pytest.fixture
def is_fresh(page, browser):
    """Waits for the open page to show `text`, and then all that a new one shows."""
    other = browser.new_page()

    def check(text):
        other.goto("about:blank")
        other.goto(page.url)
        page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")  # Polls now.
        for each in (page, other):
            expect(each.get_by_text(text).first).to_be_visible()
        until(lambda: page.evaluate(SHOWN) == other.evaluate(SHOWN), 30)

    yield check
    other.close()


def test_a_page_that_was_left_open_equals_a_fresh_load(studies, client, page, is_fresh):
    study = add_study(studies, "study", [make_trial(0), make_trial(1, state="running")], "running")
    with studies.driving(study.key):
        visit(page, client, "study")
        expect(page.get_by_text("So far, the best network is trial 0")).to_be_visible()
        studies.save(study, [make_trial(1, nats=5.1, gain=-0.1), make_trial(2, state="waiting")])
        is_fresh("−10.5%")
        costs = ServingCost(latency_seconds=0.002, size_bytes=10**6)
        best = replace(study.best, test=study.best.valid, serving=costs)
        studies.update(study, best=best)
        expect(page.get_by_text("Not scored")).to_be_visible()
        untuned = replace(best.valid, nats=700.0)
        studies.update(study, best=replace(best, untuned=untuned), state="finished")
    is_fresh("1,097")
    studies.update(study, total_seconds=900.0)
    page.locator(".trials .row-link").first.click()
    expect(page.locator(".command")).to_contain_text("--budget 15min")
    studies.update(study, total_seconds=1200.0)
    is_fresh("--budget 20min")
    manage.delete(studies, "study")
    is_fresh("There is no study named")
    add_study(studies, "study", [make_trial(0, nats=3.0)])
    is_fresh("20.09")


def numbers(text):
    found = re.findall(r"[−+-]?\d[\d,]*(?:\.\d+)?", text)
    return [float(each.replace(",", "").replace("−", "-")) for each in found]


def check_gain(before, after, gain):
    """To within what rounding the three has lost."""
    slack = 0.051 + 100 * (0.5 if max(before, after) >= 1000 else 0.01) / before
    assert gain == pytest.approx(100 * (1 - after / before), abs=slack)


@pytest.mark.usefixtures("without_ray")
def test_every_gain_follows_from_the_two_figures_beside_it(
    studies, client, page, tiny_base, corpus_folder, small_space, tmp_path
):
    (space := tmp_path / "space.toml").write_text(
        small_space.read_text().replace("[3e-3]", "[1e-4, 3e-3, 1e-2]")
    )
    same = {"data": corpus_folder, "space": space, "teacher": "none"}
    study = cas.search(tiny_base(), "10min", study="searched", steps=1, **same)
    control = {"steps": 2, "strategy": "start", "seeds": [0, 1], "blend": "none"}
    cas.search(tiny_base(), "10min", study="control", **control, **same)
    terminal = CliRunner().invoke(app, ["status", "searched"]).output
    visit(page, client, "searched")
    expect(page.locator(".answer")).to_contain_text(
        f"{study['best']['test']['word_perplexity']:.2f}"
    )

    compared = [trial for trial in study["trials"] if trial["control"] is not None]
    gains = [trial["verdict"]["measured"]["mean"] for trial in compared]
    assert min(gains) < -0.01 and max(gains) > 0
    for trial in compared:
        move = page.locator(f"[data-key=move-{trial['number']}]")
        before, after = numbers(move.locator(".number").inner_text())
        gain = numbers(move.locator(".outcome").inner_text())[0]
        assert before == round(study["trials"][trial["control"]]["word_perplexity"], 2)
        check_gain(before, after, gain)
        row = page.locator(".trials tbody tr").nth(trial["number"]).locator("td.number")
        assert numbers(" ".join(row.all_inner_texts()[:3])) == [before, after, gain]
        assert f"{abs(gain):.1f}%" in move.locator(".reason").inner_text()
        assert f"gain {gain:+.1f}% over trial {trial['control']}" in terminal
    rows = page.locator(".card", has_text="What each step").locator("tbody tr").all()
    steps = [numbers(" ".join(row.locator(".number").all_inner_texts()[:2])) for row in rows]
    for above, own in pairwise(steps):
        if own[1:]:
            check_gain(above[0], *own)
            assert f"gain {own[1]:+.1f}%" in terminal
    move.click()
    expect(page.locator(".answer")).to_have_count(0)  # The study's page has tiles too.
    tiles = page.locator(".tile")
    assert numbers(tiles.nth(1).inner_text())[::4] == [gain, before]
    assert numbers(tiles.first.inner_text()) == [after]

    page.goto(f"{client.base_url}/#/compare?study=control&study=searched")
    expect(page.locator(".answer")).to_contain_text("The work was not equal")
    first, second = (
        [numbers(cell) for cell in row.locator("td").all_inner_texts()[2:]]
        for row in page.locator("tbody tr").all()
    )
    for before, (after, gain, *_) in zip(first, second, strict=True):
        check_gain(before[0], after, gain)
    answer = page.locator(".answer").inner_text()
    assert numbers(answer)[:3] == [second[0][0], first[0][0], second[0][1]]
    terminal = CliRunner().invoke(app, ["compare", "control", "searched"]).output
    assert " ".join(terminal.split()).startswith(answer)
