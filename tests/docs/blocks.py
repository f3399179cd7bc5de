"""The fenced blocks of a Markdown file."""

import re
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


class Block(NamedTuple):
    place: str
    language: str
    code: str

    @property
    def is_synopsis(self):
        """A command's form, with its optional parts in brackets."""
        return self.code.startswith("cas ") and bool(re.search(r"\[(--|[A-Z])", self.code))

    @property
    def commands(self):
        """The name and the flags of each `cas` command in it."""
        joined = re.sub(r"\\\n|\n +(?=[\[(-])", " ", self.code)
        found = re.findall(r"(?:^|[|;&] *)cas ([a-z]+)(.*?)(?= #| \| [a-z]|$)", joined, re.M)
        return [(name, re.findall(r"(?<![\w-])--[a-z0-9-]+", rest)) for name, rest in found]


def blocks_of(page):
    tokens = MarkdownIt().parse(page.read_text())
    return [
        Block(f"{page.name}:{token.map[0] + 1}", token.info.strip(), token.content)
        for token in tokens
        if token.type in ("fence", "code_block")
    ]
