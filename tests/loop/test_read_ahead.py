"""A wrapper around ``run.batches`` that reads ahead is named, and no other wrapper is."""

import pytest

from keepstep import KeepstepError
from tests.loop.script.cells import launch, line_of, resumes_exactly, script, warnings_of
from tests.support.runs import steps_in

WRAPPERS = """
import queue, threading
def one_ahead(items):
    held = None
    for item in items:
        if held is not None: yield held
        held = item
    yield held
def in_pairs(items):
    group = []
    for item in items:
        group.append(item)
        if len(group) == 2:
            yield torch.cat(group)
            group = []
class Preloading:
    def __init__(self, items):
        self.items = iter(items)
        self.load()
    def load(self): self.held = next(self.items, None)
    def __iter__(self): return self
    def __next__(self):
        item = self.held
        if item is None: raise StopIteration
        self.load()
        return item
def in_a_thread(items):
    waiting = queue.Queue()
    def fill():
        for item in items: waiting.put(item)
    thread = threading.Thread(target=fill)
    thread.start(); thread.join()
    return waiting.queue
def filtered(items):
    for item in items:
        if run.step % 4: yield item
class Passing:
    def __init__(self, items): self.items = iter(items)
    def __iter__(self): return self
    def __next__(self): return next(self.items)
"""


def wrapped(over, step="learn(x)"):
    return script(f"for _ in run.epochs(3):\n    for x in {over}: {step}", WRAPPERS)


@pytest.mark.parametrize("name", ["one_ahead", "in_pairs", "Preloading"])
def test_a_new_run_is_refused_and_the_cure_is_exact(tmp_path, name):
    source = wrapped(f"tqdm({name}(run.batches(loader)), disable=True)")
    with pytest.raises(KeepstepError, match=line_of(source, "for x in tqdm") + ": a wrapper"):
        launch(source, tmp_path / "run")
    assert steps_in(tmp_path / "run") == []
    assert resumes_exactly(wrapped(f"run.batches({name}(loader))"), tmp_path)


def test_a_run_that_has_checkpoints_is_warned(tmp_path):
    launch(wrapped("run.batches(loader)"), tmp_path, crash_at=5)
    (line,) = warnings_of(wrapped("Preloading(run.batches(loader))"), tmp_path)
    assert "run.batches(wrapper(loader))" in line and steps_in(tmp_path)[-1] == 12


def test_so_is_one_that_reads_in_a_thread(tmp_path):
    (line,) = warnings_of(wrapped("in_a_thread(run.batches(loader))"), tmp_path)
    assert "run.batches(wrapper(loader))" in line


@pytest.mark.parametrize("name", ["filtered", "Passing", "tqdm", "iter"])
def test_one_that_holds_nothing_back_passes_although_the_first_steps_do_no_work(tmp_path, name):
    source = wrapped(f"{name}(run.batches(loader))", "run.step > 2 and learn(x)")
    assert warnings_of(source, tmp_path) == []


CAUGHT = {
    "around ticks": (
        "try:\n    while run.step < 3:\n        learn(torch.ones(2))\n        run.tick()\n"
        "except {}:\n    print('failed')"
    ),
    "ends ticks": (
        "while run.step < 3:\n    try:\n        learn(torch.ones(2))\n"
        "    except {}:\n        print('failed')\n        break\n    run.tick()"
    ),
    "suppressed": (
        "from contextlib import suppress\nwith suppress({}):  # print('failed')\n"
        "    while run.step < 3:\n        learn(torch.ones(2))\n        run.tick()"
    ),
    "held wrapper": (
        "try:\n    items = enumerate(run.batches(loader))\n    for _, x in items:\n"
        "        if learn(x) < 0: break\nexcept {}:\n    print('failed')"
    ),
}


@pytest.mark.parametrize("name", CAUGHT)
def test_a_handler_whose_error_would_pass_for_the_loops_end_is_named(tmp_path, name):
    source = script(CAUGHT[name].format("RuntimeError"))
    (line,) = warnings_of(source, tmp_path / "error")
    assert line_of(source, "print('failed')") in line and "half done" in line
    assert warnings_of(script(CAUGHT[name].format("KeyboardInterrupt")), tmp_path / "signal") == []
