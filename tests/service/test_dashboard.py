"""The dashboard and the report, in real Chromium."""

import csv
import math
import re
import zipfile
from dataclasses import replace
from urllib.parse import urljoin

import pytest
from playwright.sync_api import expect

import cas as cas_package
from cas.records.metrics import SplitMetrics
from cas.records.plans import Teaching
from cas.records.studies import Blended, Training
from cas.records.trials import Progress
from cas.store.studies import open_studies
from cas_api.dashboard import write_report
from cas_spaces.coordinates.pruning import Width
from cas_spaces.coordinates.rnn import Rnn
from tests import tiny
from tests.service.records import START, add_study, make_trial, random_trials
from tests.service.servers import behind_nginx, in_thread, until, visit

MARKUP = "</script><img src=x onerror=alert(1)>/$head"
SMALL = replace(START, frozen=frozenset({0, 1}), rnns=(Rnn(kind="lstm", width=8, position=12),))
TRIALS = [
    make_trial(0, nats=5.0),
    make_trial(1, SMALL, nats=4.0, gain=math.log(2)),
    make_trial(2, replace(START, base=MARKUP), state="failed", error=MARKUP),
]


def check_views(page):
    """Of `TRIALS` in a study named `MARKUP`, from the study's page to a trial's."""
    expect(page.locator("h1")).to_have_text(MARKUP)
    expect(page.locator(".tile").first).to_contain_text("54.60")
    expect(page.locator(".canvas .cartesianlayer")).to_have_count(2)
    move = page.locator("a.move").nth(1)
    expect(move.locator(".outcome")).to_have_text("+50.0% +49.5 to +50.5")
    expect(move.locator(".strip .frozen")).to_have_count(2)
    expect(move.locator(".strip i").last).to_have_text("L")
    move.click()
    expect(page.locator("dt:text-is('Frozen') + dd")).to_have_text("blocks 0, 1")
    page.go_back()
    page.locator("a.move").nth(2).click()
    expect(page.get_by_role("alert")).to_have_text(MARKUP)
    expect(page.locator("code")).to_contain_text(f"cas train --base '{MARKUP}'")
    assert page.locator("img").count() == 0


def test_the_dashboard_shows_a_study_and_keeps_its_text_as_text(studies, client, page):
    add_study(studies, MARKUP, TRIALS)
    visit(page, client)
    page.locator("a.study").click()
    check_views(page)


def test_warnings_the_choice_of_base_and_the_networks_own_figure_are_shown(studies, client, page):
    study = add_study(studies, "study", TRIALS, warnings=(f"{MARKUP} `cas resume`",))
    part = replace(study.best.valid, complete=False, margin=0.1)
    blend = Blended(
        file="", parts=("cache",), network=SplitMetrics(valid=TRIALS[0].progress.metrics)
    )
    settings = replace(study.settings, choice="So bert-base is trained.")
    studies.update(study, best=replace(study.best, valid=part, blend=blend), settings=settings)
    visit(page, client, "study")
    expect(page.locator(".warning")).to_have_text(f"{MARKUP} cas resume")
    expect(page.locator(".warning code")).to_have_text("cas resume")
    expect(page.get_by_text(settings.choice)).to_be_visible()
    for text in ("54.60", "(95%: 49.40 to 60.34)", "network alone 148.41"):
        expect(page.locator(".tile").first).to_contain_text(text)


def test_a_report_shows_the_same_from_one_file(studies, cas, page, tmp_path):
    add_study(studies, MARKUP, TRIALS)
    cas("report", MARKUP, "--out", tmp_path / "report.html")
    fetched = []
    page.on("request", lambda request: request.url[:5] == "data:" or fetched.append(request.url))
    page.goto((tmp_path / "report.html").as_uri())
    check_views(page)
    assert len(fetched) == 1
    refused = cas("report", MARKUP, "--out", tmp_path / "no" / "a.html", status=2)
    assert "Cannot write" in refused.stderr


def test_the_table_sorts_filters_and_downloads(studies, client, page):
    add_study(studies, "study", TRIALS)
    visit(page, client, "study")
    numbers = page.locator(".trials .row-link")
    for order in (["1", "0", "2"], ["0", "1", "2"]):
        page.get_by_role("button", name="Perplexity").click()
        expect(numbers).to_have_text(order)
    page.get_by_label("Architecture", exact=True).select_option("Without an RNN")
    expect(numbers).to_have_text(["0", "2"])
    page.get_by_label("Architecture", exact=True).select_option("")
    page.get_by_role("button", name="Gain").click()
    with page.expect_download() as download:
        page.get_by_text("Download CSV").click()
    rows = list(csv.DictReader(download.value.path().read_text().splitlines()))
    assert [(row["Trial"], row["Gain (%)"]) for row in rows] == [("1", "50"), ("0", ""), ("2", "")]
    for part in ("bert-base", "Readout: shift", "Head: pretrained", "lstm:8@12"):
        assert part in rows[0]["Architecture"]
    page.get_by_label("State").select_option("failed")
    numbers.click()
    expect(page.locator("h1")).to_contain_text("Trial 2")
    page.go_back()
    expect(page.locator("[aria-sort]")).to_have_text("Gain")
    expect(numbers).to_have_text(["2"])
    page.get_by_label("Move").fill("freeze")
    expect(numbers).to_have_count(0)
    with page.expect_download() as download:
        page.get_by_text("Download CSV").click()
    assert len(download.value.path().read_text().splitlines()) == 1


def test_the_page_follows_a_running_study(studies, client, page):
    study = add_study(studies, "study", [TRIALS[0], make_trial(1, state="running")], "running")
    with studies.driving(study.key):
        visit(page, client, "study")
        expect(page.locator(".trials .pill")).to_have_text(["complete", "running"])
        studies.save(study, TRIALS[1:])
        expect(page.locator(".trials .pill")).to_have_text(["complete", "complete", "failed"])
    expect(page.locator(".heading .pill")).to_have_text("interrupted")
    expect(page.get_by_role("button", name="Resume")).to_be_visible()


@pytest.mark.slow
def test_odd_and_large_studies_fit_a_phone(studies, client, page):
    cases = {
        "empty": [],
        "failures": [make_trial(n, state="failed", error="It diverged.") for n in range(3)],
        "nan": [make_trial(n, nats=math.nan, gain=math.nan) for n in range(3)],
        "infinite": [make_trial(n, nats=math.inf, gain=-math.inf) for n in range(3)],
        "x" * 100: random_trials(1100),
    }
    page.set_viewport_size({"width": 360, "height": 700})
    for name, trials in cases.items():
        add_study(studies, name, trials)
        visit(page, client, name)
        expect(page.locator("h1")).to_have_text(name)
        expect(page.locator(".trials .row-link")).to_have_count(min(100, len(trials)))
        text = page.locator("main").inner_text()
        assert not any(word in text for word in ("NaN", "undefined", "null", "Infinity")), text
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        cut = "tables => tables.filter(each => each.scrollWidth > each.clientWidth).length"
        assert page.locator(".scroll").evaluate_all(cut) == 0
    expect(page.get_by_text("Show more (1000 left)")).to_be_visible()


def test_the_theme_follows_the_system_and_the_button(client, page):
    page.emulate_media(color_scheme="dark")
    visit(page, client)
    expect(page.get_by_text("No studies yet")).to_be_visible()
    expect(page.locator("body")).to_have_css("background-color", "rgb(15, 17, 23)")
    page.get_by_label("Switch between light and dark").click()
    page.reload()
    expect(page.locator("body")).to_have_css("background-color", "rgb(246, 247, 249)")


def test_behind_nginx_with_a_token_a_search_is_started_and_cancelled(
    studies, page, corpus_folder, tmp_path, drivers
):
    add_study(studies, "first")
    with (
        in_thread(studies, token="sesame", root=corpus_folder, most=1) as client,
        behind_nginx(client, tmp_path) as proxy,
    ):
        page.goto(f"{proxy}docs")
        expect(page.get_by_text("Start Study")).to_be_visible()
        page.goto(proxy)
        page.get_by_role("button", name="Cancel").click()
        page.locator(".banner").get_by_role("button", name="Sign in").click()
        for token in ("wrong", "sesame"):
            page.get_by_label("Token").last.fill(token)
            page.locator("dialog").get_by_role("button", name="Sign in").click()
            expect(page.get_by_role("alert")).to_have_count(int(token == "wrong"))
        expect(page.locator("a.study")).to_have_count(1)
        page.get_by_role("button", name="New search").click()
        page.locator("[name=base]").fill("xlnet-small")
        page.locator("[name=data]").fill("missing.txt")
        page.get_by_role("button", name="Start").click()
        expect(page.get_by_role("alert")).to_contain_text("no file or folder 'missing.txt'")
        # The preview says so too, perhaps while the form is still locked.
        expect(page.get_by_role("button", name="Start")).to_be_enabled()
        page.locator("[name=data]").fill("train.txt")
        drivers.clear()
        with page.expect_response("**/studies?wait=0") as started:
            page.get_by_role("button", name="Start").click()
        place = urljoin(started.value.url, started.value.headers["location"])
        assert place == f"{proxy}api/v1/studies/xlnet-small-train"
        with page.expect_request("**/stop"):
            page.get_by_role("button", name="Cancel").click()
        until(lambda: studies.get("xlnet-small-train").stop_requested)
        with page.expect_response(lambda response: response.request.method == "DELETE"):
            drivers.set()
        assert studies.names() == ["first"]
        page.get_by_role("button", name="Sign out").click()
        expect(page.get_by_text("This server needs a token")).to_be_visible()
        expect(page.locator("a.study")).to_have_count(0)


@pytest.mark.slow
def test_typed_words_are_coloured_by_their_surprise(studies, page, tiny_base):
    model = cas_package.load(tiny_base("gpt2"))
    words = model.score("the <b> cat", per_word=True)[0]["per_word"]
    with in_thread(studies, model=model) as client:
        visit(page, client)
        page.get_by_label("Text to score").fill("the <b> cat")
        expect(page.locator(".word > span")).to_have_text(["the", "<b>", "cat", "end"])
        bits = [f"{-word['logprob'] / math.log(2):.1f} bits" for word in words]
        expect(page.locator(".word small")).to_have_text(bits)
        page.locator(".next button").first.click()
        expect(page.locator(".word > span").nth(3)).to_have_text(
            model.predict("the <b> cat")[0]["word"]
        )
        page.reload()
        expect(page.locator(".word > span")).to_have_count(5)
        page.get_by_label("Text to score").fill("a " * 1500)
        expect(page.get_by_text("Only the first 2,000 characters")).to_be_visible()
        page.goto(f"{client.base_url}/docs")
        page.get_by_text("/api/v1/score").click()
        page.get_by_role("button", name="Try it out").click()
        page.get_by_role("button", name="Execute").click()
        expect(page.locator(".live-responses-table")).to_contain_text("logprob")


@pytest.mark.slow
def test_each_model_of_a_real_front_is_listed_drawn_and_downloaded(
    page, corpus_folder, fresh_home, without_ray, tmp_path
):
    tiny.MAKERS["gpt2"](tmp_path / "base", n_inner=4096)
    given = {"data": corpus_folder, "steps": 6, "strategy": "start", "max_size": "800kB"}
    study = cas_package.search(tmp_path / "base", "10min", study="small", **given)
    models = study["front_models"]

    def downloaded(within, name):
        with page.expect_download() as download:
            within.get_by_role("button", name="Download for CAS").click()
        zipfile.ZipFile(download.value.path()).extractall(tmp_path / name)
        return cas_package.evaluate(tmp_path / name / "model", corpus_folder, split="test")["nats"]

    with open_studies() as studies, in_thread(studies) as client:
        visit(page, client, "small")
        expect(page.locator(".tile", has_text="Latency")).to_contain_text("at most 800 kB")
        front = page.locator(".card", has_text="Choose a model")
        expect(front.locator(".scatterlayer .point")).to_have_count(len(models))
        rows = front.locator("tbody tr")
        for row, model in zip(rows.all(), models, strict=True):
            size, latency, *figures = row.locator(".number").all_inner_texts()
            assert size == f"{model['size_bytes'] / 1e3:.3g} kB" and latency.endswith(" ms")
            assert figures == [f"{model[on]['word_perplexity']:.2f}" for on in ("valid", "test")]
        assert models[0]["trial"] != study["best"]["trial"]
        rows.first.get_by_text("Download", exact=True).click()
        assert downloaded(rows.first, "a") == pytest.approx(models[0]["test"]["nats"], rel=1e-4)
        winner = page.locator(".card", has_text="Download the model")
        winner.get_by_label("Include the blend").uncheck()
        alone = study["best"]["network"]["test"]["nats"]
        assert downloaded(winner, "b") == pytest.approx(alone, rel=1e-4)
        point = front.locator(".scatterlayer .point").last
        point.scroll_into_view_if_needed()
        point.click(force=True)
        expect(page.locator("h1")).to_contain_text(f"Trial {models[-1]['trial']}:")


def test_a_shape_is_drawn_block_by_block(studies, client, page):
    widths = (Width(4, 512), Width(0, 128), Width(2, 0))
    shape = replace(START, depth=3, keep_blocks=(0, 5, 11), widths=widths)
    add_study(studies, "study", [make_trial(0, shape)])
    page.goto(f"{client.base_url}/#/studies/study/trials/0")
    blocks = page.locator(".large .narrowed")
    expect(blocks.nth(1)).to_have_attribute(
        "title", "trained block 1, the base's 5: 0 heads, 128 units"
    )
    for block, (heads, units) in zip(blocks.all(), widths, strict=True):
        expect(block).to_have_css("--heads", f"{heads / 4:g}")
        expect(block).to_have_css("--units", f"{units / 512:g}")
    expect(page.locator(".legend")).to_contain_text("attention heads above")


def test_the_list_is_sorted_filtered_grouped_compared_and_pruned(studies, client, page):
    for name, nats in (("b", 5.0), ("a", 4.0), ("c", 6.0)):
        study = add_study(studies, name, [make_trial(0, nats=nats)])
        best = replace(study.best, test=study.best.valid, blocks={"valid": (nats,) * 24})
        text = {"corpus": "other", "fingerprint": "other"} if name == "c" else {"corpus": "same"}
        studies.update(study, best=best, settings=replace(study.settings, **text))
    visit(page, client)
    names = page.locator(".study .name b")
    expect(names).to_have_text(["c", "a", "b"])
    page.get_by_label("Order").select_option("By perplexity")
    page.get_by_label("Grouping").select_option("By corpus")
    expect(names).to_have_text(["a", "b", "c"])
    expect(page.locator("main h2")).to_have_text(["same", "other"])
    for name in "bac":
        page.get_by_label(f"Select {name}").check()
    page.get_by_role("button", name="Compare").click()
    rows = page.locator(".plain tbody tr")
    expect(rows.nth(1)).to_contain_text("+63.2%")
    expect(rows.nth(2)).to_contain_text("Cannot be compared")
    expect(page.locator("h1 + * p")).to_contain_text(
        ["a is better than b", "c cannot be compared with b. It was measured on another text."]
    )
    expect(page.locator(".scatterlayer .trace")).to_have_count(3)
    page.go_back()
    page.get_by_label("Filter").fill("other")
    page.get_by_label("Select c").check()
    page.get_by_role("button", name="Remove").click()
    assert len(studies.names()) == 3
    page.locator("dialog").get_by_role("button", name="Remove").click()
    expect(page.get_by_text("No study matches.")).to_be_visible()
    assert sorted(studies.names()) == ["a", "b"]


def test_refusals_show_where_they_can_be_mended(studies, page, corpus_folder):
    failed = add_study(studies, "failed start", state="failed", error="Give --max-size more.")
    data = replace(failed.settings.data, paths=(str(corpus_folder / "valid.txt"),))
    studies.update(failed, plan=None, settings=replace(failed.settings, data=data))
    add_study(studies, "moved", TRIALS)
    with in_thread(studies, root=corpus_folder, most=1) as client:
        visit(page, client, "failed start")
        page.get_by_role("button", name="Edit and try again").click()
        for name, value in (("data", "valid.txt"), ("study", "failed start"), ("budget", "10min")):
            expect(page.locator(f"[name={name}]")).to_have_value(value)
        expect(page.locator(".field:has([name=max_size])")).to_contain_text(
            "Give “Size limit” more"
        )
        page.keyboard.press("Escape")
        visit(page, client, "moved")
        page.get_by_role("button", name="Add budget").click()
        page.get_by_label("More budget").fill("1min")
        page.get_by_role("button", name="Resume").click()
        expect(page.locator("dialog").get_by_role("alert")).to_contain_text("files are not in")


@pytest.mark.slow
def test_an_outlier_and_a_move_that_never_ran_are_readable(studies, client, page):
    unrun = make_trial(2, state="pruned", progress=Progress(), error="The budget ran out first.")
    wild = make_trial(4, state="pruned", nats=8.0, gain=-math.log(14.8))
    add_study(studies, "study", [*TRIALS[:2], replace(unrun, verdict=None), make_trial(3), wild])
    visit(page, client, "study")
    expect(page.locator("a.move").nth(4)).to_contain_text("−1380.0%")
    expect(page.locator("a.move").nth(4)).to_contain_text("pruned")
    expect(page.locator(".beyond:visible")).to_have_text([re.compile("off the top")] * 2)
    page.locator("a.move").nth(2).click()
    expect(page.locator(".heading .pill")).to_have_text("not run")
    expect(page.get_by_text("Nothing has been scored yet.")).to_be_visible()


def test_the_surprise_box_follows_the_best_model(studies, client, page):
    study, asked = add_study(studies, "study", TRIALS[:1]), []
    page.route(
        "**/score",
        lambda route: (
            asked.append(1) or route.fulfill(status=409, json={"detail": f"Asked {len(asked)}"})
        ),
    )
    visit(page, client, "study")
    page.get_by_label("Text to score").fill("the cat")
    expect(page.get_by_role("alert")).to_have_text("Asked 1")
    studies.update(study, best=replace(study.best, valid=replace(study.best.valid, nats=1)))
    expect(page.get_by_role("alert")).to_have_text("Asked 2")


def test_a_report_is_dated_has_no_paths_and_replaces_only_a_report(studies, page, tmp_path):
    base = replace(START, base=f"{tmp_path}/it's mine/base")
    study = add_study(studies, "study", [make_trial(0, base)], "running")
    data = replace(study.settings.data, paths=(f"{tmp_path}/private/text.txt",))
    teacher = f"{tmp_path}/teachers/large"
    settings = replace(study.settings, data=data, teacher=teacher)
    studies.update(study, settings=settings, warnings=(f"{teacher} wrote nothing.",))
    (out := tmp_path / "notes.html").write_text("Mine.")
    with pytest.raises(cas_package.InputError, match="not a report"):
        write_report(studies, "study", out)
    out.write_text("")
    out.chmod(0o600)
    with studies.driving(study.key):
        for _ in range(2):
            write_report(studies, "study", out)
    assert out.stat().st_mode & 0o777 == 0o600
    assert str(tmp_path) not in out.read_text()
    page.goto(out.as_uri())
    expect(page.get_by_text("when the search was still running")).to_be_visible()


def test_studies_are_removed_all_or_none(studies, client, page):
    made = [add_study(studies, name, state="running") for name in "abc"]
    visit(page, client)
    for name in "abc":
        page.get_by_label(f"Select {name}").check()
    page.get_by_role("button", name="Remove").click()
    with studies.driving(made[1].key):
        page.locator("dialog").get_by_role("button", name="Remove").click()
        expect(page.get_by_role("alert")).to_contain_text("Nothing was removed: “b” is running")
        assert len(studies.names()) == 3
    page.locator("dialog").get_by_role("button", name="Remove").click()
    expect(page.get_by_text("No studies yet")).to_be_visible()


def test_only_one_text_measured_one_way_is_ranked_together(studies, client, page):
    texts = {"a": ("1", ()), "b": ("2", ()), "c": ("1", ()), "d": ("1", ("case",))}
    for name, (fingerprint, losses) in texts.items():
        study = add_study(studies, name, TRIALS[:1])
        settings = replace(study.settings, corpus="x.txt", fingerprint=fingerprint, losses=losses)
        studies.update(study, settings=settings)
    page.goto(f"{client.base_url}/#/?group=corpus&sort=By+name")
    expect(page.locator(".studies")).to_have_count(3)
    assert page.locator(".studies").first.locator(".name b").all_inner_texts() == ["a", "c"]
    assert len(set(page.locator("main h2").all_inner_texts())) == 3


def test_a_button_says_and_offers_only_what_is_true(studies, client, page, tmp_path):
    resumed = add_study(studies, "resumed", TRIALS, "starting")
    with studies.driving(resumed.key):
        visit(page, client, "resumed")
        page.get_by_role("button", name="Stop").click()
        expect(page.locator("dialog")).to_contain_text(
            "Finished trials and the best model are kept"
        )
        page.keyboard.press("Escape")
    trained = add_study(studies, "trained", TRIALS)
    training = Training(out=tmp_path, flags={})
    studies.update(trained, settings=replace(trained.settings, training=training))
    visit(page, client, "trained")
    expect(page.get_by_text("To train it further")).to_be_visible()
    expect(page.locator(".title button")).to_have_text(["Remove"])
    expect(page.get_by_text("Not for transformers")).to_contain_text("not a plain decoder")
    expect(page.get_by_label("Include the blend")).to_have_count(0)


@pytest.mark.slow
def test_a_study_that_selects_by_a_measure_shows_it(studies, client, page):
    trials = [replace(trial, measure=0.3 - trial.number / 8) for trial in TRIALS[:2]]
    study = add_study(studies, "study", trials)
    settings = replace(study.settings, select="wer")
    studies.update(study, settings=settings, best=replace(study.best, measure=0.175))
    visit(page, client, "study")
    expect(page.locator(".answer")).to_contain_text("its word error rate, which is 17.50%")
    page.get_by_role("button", name="word error rate").click()
    expect(page.locator("[data-title='word error rate']")).to_have_text(["17.50%", "30.00%"])
    studies.update(study, settings=replace(settings, select="keys_saved"))
    page.reload()
    expect(page.get_by_text("Only Python can resume it")).to_be_visible()
    expect(page.locator("[data-title=keys_saved]")).to_have_text(["0.3", "0.175"])


@pytest.mark.slow
def test_a_teacher_is_shown_at_work_and_in_its_trials_command(studies, client, page):
    taught = replace(TRIALS[1], proposal=replace(TRIALS[1].proposal, taught=True))
    study = add_study(studies, "study", [TRIALS[0], taught], "running")
    teacher = replace(study.plan.bases[0], start=replace(START, base="gpt2"))
    seconds = dict.fromkeys(("tuning_seconds", "writing_seconds", "learning_seconds"), 1.0)
    teaching = Teaching(teacher=teacher, tokens=1, **seconds)
    studies.update(study, plan=replace(study.plan, teaching=teaching))
    with studies.driving(study.key):
        visit(page, client, "study")
        expect(page.locator(".notice")).to_contain_text("The teacher, gpt2, is learning")
    commands = [trial.command for trial in studies.view("study").trials]
    assert ["--teacher gpt2" in each for each in commands] == [False, True]
