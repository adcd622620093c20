"""Every ``keepstep ...`` in the README and the docs is one that the command accepts."""

import re
import shlex
from itertools import takewhile

import pytest
import typer

from keepstep.cli import COMMANDS, app_for
from tests.docs.pages import PAGES, commands_in_blocks, commands_in_prose

PLACEHOLDER = re.compile(r"[A-Z]+|\$.*")


def words_of(line):
    """Without a synopsis's brackets, and without what is meant for the shell."""
    words = shlex.split(re.sub(r"[][]", "", line), comments=True)
    return list(takewhile(lambda word: word not in ("|", "||", "&&", ";", ">", ">>"), words))


def parse(line, may_omit):
    """Prose may omit an argument, and a placeholder may be of any type. Nothing is run."""
    name, *arguments = words_of(line)
    if name in ("--help", "--version"):
        return
    assert name in COMMANDS, f"no such command: {name}"
    command = typer.main.get_command(app_for([name])).commands[name]
    context = command.context_class(command, info_name=name)
    values, extra, _ = command.make_parser(context).parse_args(arguments)
    assert not extra, f"unexpected: {extra}"
    for parameter in [] if "help" in values else command.params:
        value = values.get(parameter.name)
        if not PLACEHOLDER.fullmatch(str(value)) and (value or not may_omit):
            parameter.handle_parse_result(context, values, [])


def problems_in(page):
    lines = [(line, False) for line in commands_in_blocks(page)]
    lines += [(line, True) for line in commands_in_prose(page)]
    problems = {}
    for line, may_omit in lines:
        try:
            parse(line, may_omit)
        except Exception as error:  # typer does not export the classes of these.
            problems[line] = repr(error)
    return problems


@pytest.mark.parametrize("name", PAGES)
def test_a_pages_command_lines_parse(name):
    assert problems_in(PAGES[name]) == {}


def test_every_command_is_shown_somewhere():
    lines = [line for page in PAGES.values() for line in commands_in_prose(page)]
    assert {words_of(line)[0] for line in lines} >= set(COMMANDS)


@pytest.mark.parametrize(
    "page",
    [
        "Use `keepstep list`.",
        "Use `keepstep show PATH\n[--weights]`.",
        "Use `keepstep export a b --format onnx`.",
        "Use `python -m keepstep ls a b`.",
        "```sh\nkeepstep diff a  # one is missing\n```",
        "```sh\ncd runs && keepstep report a \\\n  --html\n```",
        "```console\n$ keepstep drill --steps 1 -- python train.py\nkeepstep drill: output\n```",
    ],
)
def test_a_wrong_line_is_caught(page):
    assert len(problems_in(page)) == 1
