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


def test_the_scripts_own_next_is_read(tmp_path):
    (line,) = warnings_of(feeding(COUNTER), tmp_path)
    assert "`batches.at`" in line


PREFETCHER = """
class Prefetcher:
    def __init__(self, loader): self.loader = loader
    def __iter__(self):
        self.source = iter(self.loader)
        self.load()
        return self
    def load(self): self.batch = next(self.source, None)
    def __next__(self):
        if (batch := self.batch) is None: raise StopIteration
        self.load()
        return batch + torch.randn(2)
batches = Prefetcher(loader)
"""


def prefetching(block, above=""):
    return feeding(PREFETCHER + above, block).replace("(state)", "(dict(state, loader=loader))")


@pytest.mark.parametrize(
    "block", [TICKS, "for _ in run.epochs(3):\n    for x in run.batches(batches): learn(x)"]
)
def test_a_prefetcher_that_is_its_own_iterator_is_exact(tmp_path, block):
    assert warnings_of(prefetching(block), tmp_path / "run", every=Every(steps=5)) == []
    assert resumes_exactly(prefetching(block), tmp_path)


def test_one_that_has_begun_above_the_block_is_named(tmp_path):
    (line,) = warnings_of(prefetching(NEXT.replace("12", "3"), "iter(batches)"), tmp_path)
    assert "`batches.batch`" in line


@pytest.mark.long
@pytest.mark.parametrize("name", [*LOST, *KEPT])
def test_just_those_really_differ(tmp_path, name):
    assert resumes_exactly(KEPT.get(name) or LOST[name], tmp_path) == (name in KEPT)
