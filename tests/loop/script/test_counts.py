"""A count or an outer loop that would make a resume differ is refused, and no other is."""

import gc
import linecache
import re
import weakref
from itertools import islice
from unittest import mock

import pytest
import torch

from keepstep import Every, KeepstepError
from keepstep.torch import Run
from tests.loop.script.cells import launch, line_of, resumes_exactly, script, warnings_of
from tests.support import jobs
from tests.support.runs import steps_in

METER = """
class AverageMeter:
    def __init__(self): self.sum = self.count = 0
    def update(self, value): self.sum += value; self.count += 1
    @property
    def avg(self): return self.sum / self.count
"""


def in_epochs(body, above="", epochs="for epoch in run.epochs(3):"):
    lines = "".join(f"    {line}\n" for line in body.split("\n"))
    return script(f"{epochs}\n{lines}", above)


def in_range(tail, head="", step="learn(x)", above="", epochs="for epoch in range(3):"):
    return in_epochs(f"{head}\nfor x in run.batches(loader):\n    {step}\n{tail}", above, epochs)


def counted(step, above="", over="enumerate(run.batches(loader))"):
    return in_epochs(f"for i, x in {over}:\n    " + step.replace("\n", "\n    "), above)


TIMM = """
@torch.enable_grad()
def train_one_epoch(epoch, loader, accum_steps=2):
    last_batch_idx = 3
    for batch_idx, x in enumerate(loader):
        need_update = batch_idx == last_batch_idx or (batch_idx + 1) % accum_steps == 0
        def _backward(loss):
            loss.backward()
            if need_update:
                optimizer.step()
                optimizer.zero_grad()
        may_crash(run)
        _backward(model(x).square().mean())
"""
TRAINER = """
class Trainer:
    def fit(self, run):
        self.run = run
        for epoch in range(1, 3 + 1):
            print(self.train_epoch())
    def train_epoch(self):
        total = seen = 0
        for x in self.run.batches(loader):
            total += learn(x)
            seen += len(x)
        return total / seen
"""
MNIST = """
import argparse
args = argparse.Namespace(log_interval=2, dry_run=%s)
def train(args, loader, epoch):
    for batch_idx, x in enumerate(run.batches(loader)):
        loss = learn(x)
        if batch_idx %% args.log_interval == 1:
            print('Epoch: {} [{}/{}]'.format(epoch, batch_idx * len(x), len(loader.dataset)), loss)
            if args.dry_run:
                break
"""
IMAGENET = f"""{METER}
class ProgressMeter:
    def display(self, batch): print('\\t'.join([str(batch)]))
def train(loader):
    batch_time, losses, progress = AverageMeter(), AverageMeter(), ProgressMeter()
    end = time.time()
    for i, x in enumerate(loader):
        losses.update(learn(x))
        batch_time.update(time.time() - end)
        end = time.time()
        if i % 2 == 0:
            progress.display(i + 1)
            print(losses.avg)
"""
LOG_EVERY = """
def log_every(items):
    i = 0
    for item in items:
        yield item
        if i % 2 == 0: print(i)
        i += 1
"""
WRITER = """
class Board:
    def __getattr__(self, name): return lambda *args, **kwargs: None
writer = wandb = Board()
"""

# Each with the text of the line to change, and of its replacement.
REFUSED = {
    "weight": (counted("learn(x, 1 / (i + 1))"), "enumerate(", "(loader), start=run.batch):"),
    "from one": (
        counted("learn(x, 1 / i)", over="enumerate(tqdm(run.batches(loader), disable=True), 1)"),
        "enumerate(",
        "disable=True), start=run.batch + 1):",
    ),
    "df-gan": (
        counted("learn(x)\nif i % 2: schedule.step()", over="tqdm(enumerate(run.batches(loader)))"),
        "enumerate(",
        "tqdm(enumerate(run.batches(loader), start=run.batch))",
    ),
    "break": (counted("learn(x)\nif i >= 2: break"), "enumerate(", "start=run.batch"),
    "continue": (counted("if i == 0: continue\nlearn(x)"), "enumerate(", "start=run.batch"),
    "dcgan": (
        counted("learn(x)\nif i % 3 == 0: fake = model(torch.randn(2))"),
        "enumerate(",
        "start=run.batch",
    ),
    "vars": (
        counted("learn(x)\nresult = run.vars['n'] = run.vars.get('n', 0) + i"),
        "enumerate(",
        "start=run.batch",
    ),
    "run.step": (
        counted("learn(x, 1 / (i + 1))", over="enumerate(run.batches(loader), run.step)"),
        "enumerate(",
        None,
    ),
    "variable": (
        in_epochs(
            "bar = run.batches(loader)\nif random.random() < 2: bar = tqdm(bar, disable=True)\n"
            "for i, x in enumerate(bar): learn(x, 1 / (i + 1))"
        ),
        "enumerate(",
        "enumerate(bar, start=run.batch)",
    ),
    "timm": (
        in_epochs("train_one_epoch(epoch, run.batches(loader))", TIMM),
        "enumerate(",
        "enumerate(loader, start=run.batch)",
    ),
    "generator": (
        counted("learn(x, 1 / (i + 1))", LOG_EVERY, "enumerate(log_every(run.batches(loader)))"),
        "enumerate(",
        "start=run.batch",
    ),
    "dry run": (in_epochs("train(args, loader, epoch)", MNIST % True), "enumerate(", None),
    "islice": (
        in_epochs("for x in islice(run.batches(loader), 3): learn(x)"),
        "islice(",
        "islice(run.batches(loader), 3 - run.batch)",
    ),
    "zip range": (
        counted("learn(x)", over="zip(range(3), run.batches(loader))"),
        "zip(",
        "run.batches(zip(range(3), loader))",
    ),
    "zip list": (
        counted(
            "learn(x, i)", "weights = [0.1, 0.2, 0.3, 0.4]", "zip(weights, run.batches(loader))"
        ),
        "zip(",
        "run.batches(zip(weights, loader))",
    ),
    "second phase": (
        script(
            "for _ in run.steps(3): learn(torch.ones(2))\n"
            "for i, x in enumerate(run.batches(loader)): learn(x, 1 / (i + 1))"
        ),
        "enumerate(",
        "start=run.batch",
    ),
    "last loss": (in_range("print(loss)", step="loss = learn(x)"), "range(", "run.epochs(3):"),
    "mean": (
        in_range("print(sum(seen) / len(seen))", "seen = []", "seen.append(learn(x))"),
        "range(",
        "run.epochs(3):",
    ),
    "meter": (
        in_range("print(meter.avg)", "meter = AverageMeter()", "meter.update(learn(x))", METER),
        "range(",
        "run.epochs(3):",
    ),
    "method": (script("Trainer().fit(run)", TRAINER), "range(", None),
    "head": (
        in_range("schedule.step()", "rate = schedule.get_last_lr()[0]", "learn(x, rate)"),
        "range(",
        "run.epochs(3):",
    ),
    "early stop": (
        in_range("schedule.step()\nif schedule.last_epoch >= 3: break"),
        "range(",
        "run.epochs(3):",
    ),
    "one cycle": (
        in_range(
            "cycle.step()",
            above="state['cycle'] = cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 3)",
        ),
        "range(",
        "run.epochs(3):",
    ),
    "files": (
        in_range("torch.save(model.state_dict(), f'{folder}/{epoch}.pt')")
        + "\nresult = torch.load(f'{folder}/0.pt')",
        "range(",
        "run.epochs(3):",
    ),
    "start epoch": (
        in_range(
            "run.vars['epoch'] = epoch + 1",
            epochs="start = run.vars.get('epoch', 0)\nfor epoch in range(start, 3):",
        ),
        "range(",
        "run.epochs(3):",
    ),
    "while vars": (
        in_range(
            "run.vars['epoch'] += 1",
            epochs="run.vars.setdefault('epoch', 0)\nwhile run.vars['epoch'] < 3:",
        ),
        "while run",
        "for _ in run.epochs():",
    ),
    "while count": (
        in_range("", step="learn(x); done += 1", above="done = 0", epochs="while done < 12:"),
        "while done",
        None,
    ),
}
PASSED = {
    "printed": counted("loss = learn(x)\nif i % 2 == 0: print(f'{epoch} {i}: {loss:.3f}')"),
    "logged": counted(
        "loss, n = learn(x), epoch * len(loader) + i\nif i % 2: continue\n"
        "rate = optimizer.param_groups[0]['lr']\nlogging.getLogger('a').info('%d %f', i, rate)\n"
        "writer.add_scalar('loss', loss, n)\nwandb.log({'lr': schedule.get_last_lr()}, step=n)",
        WRITER,
    ),
    "bar": in_epochs(
        "total = 0.0\nwith tqdm(run.batches(loader), disable=True) as bar:\n"
        "    for i, x in enumerate(bar):\n        total += learn(x)\n"
        "        bar.set_postfix(loss=total / (i + 1))"
    ),
    "saves": counted("learn(x)\nif i % 2: run.save()"),
    "mnist": in_epochs("train(args, loader, epoch)", MNIST % False),
    "imagenet": in_epochs("train(run.batches(loader))", IMAGENET),
    "log_every": in_epochs("for x in log_every(run.batches(loader)): learn(x)", LOG_EVERY),
    "inside": counted("learn(x, 1 / (i + 1))", over="run.batches(enumerate(loader))"),
    "no limit": in_epochs("for x in islice(run.batches(loader), most): learn(x)", "most = None"),
    "whole": counted("learn(x)", over="zip(range(len(loader)), run.batches(loader))"),
    "two loaders": in_epochs(
        "for _ in 'ab':\n    for i, x in enumerate(run.batches(loader), start=run.batch):\n"
        "        learn(x, 1 / (i + 1))\n        assert i == run.batch"
    ),
    "range": in_range(
        "schedule.step()\nprint(evaluate())", "scale = 0.5**epoch", "learn(x, scale)"
    ),
    "range total": in_range("print(total / len(loader))", "total = 0", "total += learn(x)"),
    "guarded": in_range("if n: print(1 / n)", "n = 0", "learn(x); n += 1"),
    "plateau": in_range(
        "plateau.step(evaluate())",
        above="state['p'] = plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)",
    ),
    "while": in_range("epoch += 1", "", "learn(x, 0.5**epoch)", "epoch = 0", "while epoch < 3:"),
    "while step": in_range("if run.step >= 12: break", epochs="while True:"),
    "flag": in_range(
        "",
        step="learn(x)\n    if run.step == 11: done = True; break",
        above="done = False",
        epochs="while not done:",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_new_run_is_refused_with_the_line_and_a_replacement_that_is_exact(tmp_path, name):
    source, old, new = REFUSED[name]
    with pytest.raises(KeepstepError, match=line_of(source, old) + ": ") as raised:
        warnings_of(source, tmp_path / "run")
    assert steps_in(tmp_path / "run") == []
    if new is not None:
        before, after = re.search(
            r"Replace\n +(.*)\nwith\n +(.*(\n +.*)*)", str(raised.value)
        ).groups()[:2]
        assert new in after
        cured = source.replace(before, after)
        assert warnings_of(cured, tmp_path / "cured") == [] and resumes_exactly(cured, tmp_path)


@pytest.mark.parametrize("name", PASSED)
def test_a_script_that_resumes_exactly_passes(tmp_path, name):
    assert warnings_of(PASSED[name], tmp_path / "run") == []


@pytest.mark.long
@pytest.mark.parametrize("name", [*REFUSED, *PASSED])
def test_just_those_that_are_refused_really_differ(tmp_path, name):
    assert resumes_exactly(PASSED.get(name) or REFUSED[name][0], tmp_path) == (name in PASSED)


def test_a_run_that_has_checkpoints_is_warned_and_continues(tmp_path):
    source = REFUSED["weight"][0]
    launch(source, tmp_path, crash_at=5, is_readable=False)
    (line,) = warnings_of(source, tmp_path)
    assert "start=run.batch" in line and steps_in(tmp_path)[-1] == 12


def test_a_count_in_code_without_source_is_warned_of(tmp_path):
    source = script("for n, x in enumerate(run.batches(loader)): learn(x, n)")
    (line,) = warnings_of(source, tmp_path / "run", is_readable=False)
    assert line_of(source, "for n, x") in line and "start=run.batch" in line
    cured = source.replace("(loader))", "(loader), start=run.batch)")
    assert warnings_of(cured, tmp_path / "cured", is_readable=False) == []


def test_ticks_in_an_epoch_are_named_by_the_first_save_among_them(tmp_path):
    block = "for _ in run.epochs(2):\n    for x in torch.ones(3, 2): learn(x); run.tick()"
    (line,) = warnings_of(script(block), tmp_path, every=Every(steps=1))
    assert "starts the interrupted epoch over" in line


def test_a_range_around_ticks_is_warned_of(tmp_path):
    source = script("for n in range(1, 13):\n    learn(torch.ones(2), 1 / n)\n    run.tick()")
    (line,) = warnings_of(source, tmp_path / "run")
    cured = source.replace("range(1, 13)", "range(run.step + 1, 13)")
    assert "range(run.step + 1, 13)" in line and not resumes_exactly(source, tmp_path)
    assert warnings_of(cured, tmp_path / "cured") == [] and resumes_exactly(cured, tmp_path)


def test_a_loop_around_the_block_is_not_one_of_epochs(tmp_path, warned):
    total = 0
    for fold in range(2):
        with Run(tmp_path / str(fold), {}) as run:
            for batch in run.batches([1, 2]):
                last = batch
        total += last
    assert (total, warned()) == (4, [])


def test_reading_a_frame_keeps_none_of_its_values_alive(tmp_path):
    def train():
        large = torch.ones(1)
        gone = weakref.ref(large)
        with Run(tmp_path, {}) as run:
            for _ in run.steps(1):
                del large
                gc.collect()
                return gone() is None

    assert train()


def test_nor_does_it_empty_the_scripts_own_locals(tmp_path):
    def train(rate):
        settings = locals()
        with Run(tmp_path, {}) as run:
            list(run.steps(1))
        return settings["rate"]

    assert train(0.1) == 0.1


def test_the_source_is_read_once_for_each_loop(tmp_path):
    with Run(tmp_path, {}) as run, mock.patch.object(linecache, "checkcache") as read:
        for _ in run.epochs(9):
            list(run.batches("ab"))
    assert read.call_count == 2


def limits_on_one_rank(rank):
    most = 2 if rank.number else None
    try:
        with rank.open({}) as run:
            for _ in islice(run.batches(range(4)), most):
                pass
    except KeepstepError as error:
        return str(error)


@pytest.mark.xdist_group("jobs")
def test_all_ranks_are_refused_if_one_is(tmp_path):
    first, second = jobs.results(jobs.launch(limits_on_one_rank, 2, tmp_path))
    assert "another rank has found" in first and "most - run.batch" in second
