"""The generated page, and the links between pages."""

import inspect
import re
import runpy

import pytest
import typer
from markdown_it import MarkdownIt

import cas
from cas.cli.main import app
from cas.schemas.requests import NewStudy
from tests.docs.blocks import PAGES, ROOT


def test_the_reference_is_up_to_date():
    script = runpy.run_path(str(ROOT / "docs" / "make_reference.py"))
    is_current = script["PAGE"].read_text(encoding="utf-8") == script["reference"]()
    is_current &= script["STUB"].read_text(encoding="utf-8") == script["stub"]()
    assert is_current, "Run: python docs/make_reference.py"


@pytest.mark.parametrize("name", ["search", "train", "resume", "export", "eval"])
def test_a_commands_flags_are_its_functions_keywords(name):
    flags = {each.name for each in typer.main.get_command(app).commands[name].params}
    function = getattr(cas, {"eval": "evaluate"}.get(name, name))
    keywords = set(inspect.signature(function).parameters)
    only_python = {"progress", "callbacks"} | ({"select"} if name == "resume" else set())
    assert flags - {"as_json"} == keywords - only_python
    assert name != "search" or flags > set(NewStudy.model_fields)


def test_a_missing_or_unknown_keyword_is_an_error():
    with pytest.raises(cas.InputError, match="--budget"):
        cas.search("bert-tiny")
    for function, unknown in ((cas.search, "out"), (cas.train, "frieze")):
        with pytest.raises(cas.InputError, match=f"'{unknown}'. It takes base, budget"):
            function(budget="1h", **{unknown: "0"})


def anchors(page):
    tokens = MarkdownIt().parse(page.read_text())
    titles = (tokens[at + 1].content for at, t in enumerate(tokens) if t.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    broken = []
    for file, anchor in set(re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text())):
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{file}#{anchor}")
    assert broken == []
