"""The manual stays short, its links lead somewhere, and it quotes messages that exist."""

import ast
import os
import re
from functools import cache

import pytest

from tests.docs.pages import PAGES, ROOT, headings, links, prose

GUIDES = ("docs/tutorial/", "docs/how-to/", "docs/concepts/")
TROUBLESHOOTING = PAGES["docs/how-to/troubleshooting.md"]


def test_the_tutorial_the_how_tos_and_the_concepts_stay_under_12000_words():
    """Code and output count too."""
    words = dict.fromkeys(GUIDES, 0)
    for name, page in PAGES.items():
        for part in filter(name.startswith, GUIDES):
            words[part] += len(page.split())
    assert all(words.values()) and sum(words.values()) < 12_000, words


def anchor(heading):
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def dead_links(name, page):
    dead = []
    for link in links(page):
        path, _, fragment = link.partition("#")
        target = os.path.normpath(os.path.join(os.path.dirname(name), path)) if path else name
        anchors = map(anchor, headings(PAGES.get(target, "")))
        exists = (ROOT / target).exists() and (not fragment or fragment in anchors)
        if not exists and not link.startswith("https://"):
            dead.append(link)
    return dead


def test_every_link_leads_to_a_file_and_a_heading():
    dead = {name: found for name, page in PAGES.items() if (found := dead_links(name, page))}
    assert dead == {}


def test_a_dead_link_is_caught():
    page = "[a](docs/index.md) [b](docs/gone.md) [c](docs/index.md#gone) [d](#limits)"
    assert dead_links("README.md", page) == ["docs/gone.md", "docs/index.md#gone"]


def test_every_path_of_the_repository_that_a_page_names_exists():
    pattern = r"`((?:benchmarks|docs|examples|tests)/[\w./-]+)`"
    named = {path for page in PAGES.values() for path in re.findall(pattern, prose(page))}
    assert named and [path for path in named if not (ROOT / path).exists()] == []


@cache
def source_texts():
    """Every string in the package that is not a docstring."""
    texts = []
    for path in (ROOT / "src").rglob("*.py"):
        docstrings = set()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Expr):
                docstrings.add(node.value)
            elif isinstance(node, ast.Constant) and node not in docstrings:
                texts.append(str(node.value))
    return "\n".join(texts)


def unknown_messages(page):
    """Headings and the first column of tables quote messages, with ... for what varies."""
    quoting = re.findall(r"^(?:### .*|\| `[^|]*)", prose(page), re.MULTILINE)
    quotes = [quote for line in quoting for quote in re.findall(r"`([^`]+)`", line)]
    assert quotes
    return [
        quote
        for quote in quotes
        if not all(part.strip() in source_texts() for part in quote.split("..."))
    ]


def test_troubleshooting_quotes_the_messages_as_the_source_has_them():
    assert unknown_messages(TROUBLESHOOTING) == []


@pytest.mark.parametrize("page", ["### `the disk is ... on fire`", "| `the disk is on fire` | x |"])
def test_a_message_that_does_not_exist_is_caught(page):
    assert len(unknown_messages(page)) == 1
