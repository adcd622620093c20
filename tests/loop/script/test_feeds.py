"""An iterator whose place a resume loses is named by the first save, and no other is."""

import pytest

from keepstep import Every
from tests.loop.script.cells import resumes_exactly, script, warnings_of

NEXT = "for _ in run.steps(12): learn(next(batches))"
TICKS = "while run.step < 12:\n    for x in batches:\n        learn(x)\n        run.tick()"
COUNTER = """
class Counter:
    at = 0
    def __eq__(self, other): return self.at == other.at
    def __iter__(self): return self
    def __next__(self):
        self.at += 1
        return rows[self.at % 5]
batches = Counter()
"""


def feeding(above, block=NEXT):
    return script(block, f"rows = torch.randn(15, 2)\n{above}")


def generator(body, first="pass"):
    return feeding(f"def make():\n    {first}\n    while True:\n        {body}\nbatches = make()")


LOST = {
    "list": feeding("batches = iter(list(rows))"),
    "cycle": feeding("batches = itertools.cycle(rows[:5])"),
    "loop in a generator": generator("for x in rows: yield x"),
    "count in a generator": generator("at += 1; yield rows[at]", "at = 0"),
    "own random numbers": generator("yield rows[own.randrange(9)]", "own = random.Random(0)"),
    "object": feeding(COUNTER),
    "ticks": feeding("batches = list(rows[:6])", TICKS),
}
KEPT = {
    "random rows": generator("at = random.randrange(9); yield rows[at]"),
    "object in state": feeding(COUNTER + "state['batches'] = batches"),
    "loader in state": generator("yield from loader").replace(
        "with open_run(state)", "with open_run(dict(state, loader=loader))"
    ),
    "only printed": feeding(
        "signs = itertools.cycle('-+')", "for _ in run.steps(12): print(next(signs), learn(rows))"
    ),
    "made in each step": feeding(
        "",
        "while run.step < 12:\n    batches = iter(rows)\n    learn(next(batches))\n    run.tick()",
    ),
    "the cure": feeding("batches = iter(list(rows))", "for x in run.batches(batches): learn(x)"),
}


@pytest.mark.parametrize("name", [*LOST, *KEPT])
def test_just_those_that_lose_their_place_are_named(tmp_path, name):
    lines = warnings_of(KEPT.get(name) or LOST[name], tmp_path, every=Every(steps=5))
    assert ["the place in `batches`" in each for each in lines] == [True] * (name in LOST)


@pytest.mark.long
@pytest.mark.parametrize("name", [*LOST, *KEPT])
def test_just_those_really_differ(tmp_path, name):
    assert resumes_exactly(KEPT.get(name) or LOST[name], tmp_path) == (name in KEPT)
