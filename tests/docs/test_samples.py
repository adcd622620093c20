"""Every sample in the README and the docs runs, and prints what its page shows."""

import pytest

from tests.docs.pages import PAGES, blocks, samples
from tests.docs.session import follow
from tests.docs.set_ups import SET_UPS, SetUp
from tests.support import mindspore_server, processes
from tests.support.trainers import SERVER

WITH_SAMPLES = [name for name, page in PAGES.items() if samples(page)]
LANGUAGES = {"python", "console", "sh", "text", "json", "toml", "yaml"}


def followed(name, page, set_up, folder):
    """The page's commands with their output, and the warnings that its own Python has caused."""
    arguments = (name, page, set_up.around, folder)
    if set_up.imported == "mindspore":
        ended = mindspore_server.call_function(follow, *arguments)
        return ended.result, ended.warnings
    child = {"torch": processes, "trainers": SERVER}[set_up.imported].call(follow, *arguments)
    return child.result, child.told("warning")


def with_marks(name):
    set_up = SET_UPS.get(name, SetUp())
    marks = [] if set_up.imported == "torch" else [pytest.mark.xdist_group(set_up.imported)]
    return pytest.param(name, marks=marks + [pytest.mark.long] * set_up.is_long)


@pytest.mark.parametrize("name", [with_marks(name) for name in WITH_SAMPLES])
def test_a_pages_samples_run_and_print_what_it_shows(tmp_path, name):
    set_up = SET_UPS.get(name, SetUp())
    if set_up.needs:
        pytest.importorskip(set_up.needs)
    commands, warnings = followed(name, PAGES[name], set_up, tmp_path)
    assert warnings == []
    for command in commands:
        assert command.differences() == [], f"$ {command.line}\n{command.printed}"


def test_no_sample_hides_under_another_language_and_no_set_up_is_idle():
    unknown = [
        f"{name}:{block.line}"
        for name, page in PAGES.items()
        for block in blocks(page)
        if block.language not in LANGUAGES
    ]
    assert unknown == [] and set(SET_UPS) <= set(WITH_SAMPLES)


def test_a_new_sample_that_lacks_a_name_fails_at_its_line(tmp_path):
    page = "```python\nx = 1\n```\n\n- In a list:\n\n  ```python\n  print(x, model)\n  ```\n"
    with pytest.raises(AssertionError, match=r'(?s)new\.md", line 8.*\'model\' is not defined'):
        followed("new.md", page, SetUp(), tmp_path)


def test_output_that_is_made_up_or_hides_a_message_is_caught(tmp_path):
    script = '```python title="a.py"\nprint("took 5 ms")\nprint("keepstep: beware")\n```\n'
    page = script + "```console\n$ python a.py\ntook 1.2 s\nall is well\n```\n"
    (command,), _ = followed("new.md", page, SetUp(), tmp_path)
    assert command.differences() == ["not printed: all is well", "not shown: keepstep: beware"]
