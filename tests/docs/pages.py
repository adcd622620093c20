"""Finding the code, the headings and the links in the README and the docs."""

import re
import textwrap
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = {
    str(path.relative_to(ROOT)): path.read_text()
    for path in sorted([*ROOT.glob("README*.md"), *ROOT.glob("C*.md"), *ROOT.glob("docs/**/*.md")])
}

_BLOCK = re.compile(r"^ *(`{3,}|~{3,})([^\n]*)\n(.*?)^ *\1 *$", re.MULTILINE | re.DOTALL)
_COMMAND = re.compile(r"(?:^|[;&|] |python3? -m |srun )keepstep (.*)")


@dataclass(frozen=True)
class Block:
    language: str
    line: int
    """Of its opening fence."""
    text: str
    title: str
    """The name of the file that it stands for, if any."""


def blocks(page):
    found = []
    for match in _BLOCK.finditer(page):
        language, _, title = match[2].strip().partition(" title=")
        line = page.count("\n", 0, match.start()) + 1
        found.append(Block(language, line, textwrap.dedent(match[3]), title.strip('"')))
    return found


def prose(page):
    return _BLOCK.sub("", page)


def headings(page):
    return re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)


def links(page):
    return re.findall(r"\]\(([^)\s]+)\)", prose(page))


def samples(page):
    return [block for block in blocks(page) if block.language in ("python", "console")]


def commands_in_blocks(page):
    """What follows ``keepstep`` on each line of a shell script, and after each ``$`` prompt."""
    lines = [
        line.strip().removeprefix("$ ")
        for block in blocks(page)
        for line in block.text.replace("\\\n", " ").splitlines()
        if block.language == "sh" or line.startswith("$ ")
    ]
    return [found[1] for found in map(_COMMAND.search, lines) if found]


def commands_in_prose(page):
    spans = re.findall(r"`([^`]+)`", prose(page))
    return [found[1] for span in spans if (found := _COMMAND.search(" ".join(span.split())))]
