"""What a step or an epoch leaves behind, in gradients and attributes, is there after a resume."""

from dataclasses import dataclass

import pytest
import torch
from torch import nn

from keepstep import Every
from keepstep.torch import Run
from tests.loop.script.cells import launch, script
from tests.support.runs import logged

TWO_MODULES = """
head = state['head'] = torch.nn.Linear(1, 1)
optimizer.add_param_group({'params': head.parameters()})
schedule.base_lrs.append(0.05)
def backward(): head(model(torch.randn(2))).square().sum().backward()
"""
GRADIENTS = {
    "never zeroed": "backward(); optimizer.step()",
    "one module zeroed first": "model.zero_grad(); backward(); optimizer.step()",
    "one module zeroed last": "backward(); optimizer.step(); model.zero_grad()",
    "one module by hand": "model.weight.grad = None; backward(); optimizer.step()",
    "added to later": "backward(); optimizer.step(); optimizer.zero_grad(False); backward()",
    "zeroed now and then": "step % 3 == 1 and optimizer.zero_grad(); backward(); optimizer.step()",
}


def assert_resumes(source, directory, crashes):
    expected = launch(source, directory / "whole", every=None)
    with logged() as warnings:
        for step in crashes:
            assert launch(source, directory / "cut", step) is None
        assert launch(source, directory / "cut") == expected
    assert warnings == []


@pytest.mark.parametrize("name", GRADIENTS)
def test_gradients_that_the_next_backward_pass_adds_to_are_saved(tmp_path, name):
    block = f"for step in run.steps(9):\n    may_crash(run); {GRADIENTS[name]}"
    assert_resumes(script(block, TWO_MODULES), tmp_path, (1, 4, 5, 7))


BY_HAND = """
shift = state['shift'] = torch.zeros(1, requires_grad=True)
body = state['body'] = torch.nn.Linear(2, 2)
def backward(): (model(body(torch.randn(2))) + shift).square().sum().backward()
def descend(parameters):
    for each in parameters:
        each.data -= 0.1 * each.grad
        each.grad = None
"""
WITHOUT_OPTIMIZER = {
    "accumulated": "backward(); step % 3 == 2 and descend([shift, *body.parameters()])",
    "clipped together": (
        "optimizer.zero_grad(); backward(); "
        "torch.nn.utils.clip_grad_norm_([*body.parameters(), *model.parameters()], 0.1); "
        "optimizer.step()"
    ),
}


@pytest.mark.parametrize("name", WITHOUT_OPTIMIZER)
def test_gradients_of_parameters_that_no_optimizer_has_are_saved(tmp_path, name):
    block = f"for step in run.steps(9):\n    may_crash(run); {WITHOUT_OPTIMIZER[name]}"
    assert_resumes(script(block, BY_HAND), tmp_path, (1, 3, 5))


@pytest.mark.parametrize(
    ("how", "steps"),
    [("optimizer", 1), ("module", 1), ("in place", 1), ("last", 1), ("by hand", 2)],
)
def test_gradients_that_are_cleared_are_not(tmp_path, how, steps):
    model, original = nn.Linear(512, 512), nn.Module.zero_grad
    optimizer = torch.optim.SGD(model.parameters())
    with Run(tmp_path, dict(model=model, optimizer=optimizer), every=None) as run:
        for _ in run.steps(steps):
            if how == "by hand":
                model.weight.grad = model.bias.grad = None
            elif how != "last":
                (model if how == "module" else optimizer).zero_grad(how != "in place")
            model(torch.ones(512)).sum().backward()
            optimizer.step()
            if how == "last":
                optimizer.zero_grad(set_to_none=False)
    size = sum(each.stat().st_size for each in tmp_path.rglob("*") if each.is_file())
    assert size < 1.5 * model.weight.nbytes and nn.Module.zero_grad is original


OUT_OF_MEMORY = """
while run.step < 8:
    may_crash(run)
    try:
        model(next(batches)).square().mean().backward()
        if random.random() < 0.4: raise MemoryError
        optimizer.step()
        optimizer.zero_grad()
    except MemoryError:
        continue
    run.tick()
"""
ENDLESS = """
state['loader'] = loader
batches = (x for _ in count() for x in loader)
"""


def test_a_tick_loop_that_skips_a_failed_step_resumes_exactly(tmp_path):
    source = script(OUT_OF_MEMORY, ENDLESS) + "\ndel state['loader']"
    assert_resumes(source, tmp_path, range(1, 8))


PASS = "for x in run.batches(loader): learn(x)\n    schedule.step()"


@pytest.mark.parametrize(
    "loop",
    [
        f"while run.step < 12:\n    {PASS}",
        f"while True:\n    {PASS}\n    if run.step >= 12: break",
        f"while True:\n    if run.step >= 12: break\n    {PASS}",
    ],
    ids=["test", "break last", "break first"],
)
def test_a_run_that_died_after_its_while_loop_does_the_rest_of_its_block(tmp_path, loop):
    rest = "may_crash(run)\nmodel.weight.data *= torch.rand(2)\nresult = run.step"
    assert_resumes(script(f"model.bias.data += 1\n{loop}\n{rest}"), tmp_path, [12])


@dataclass
class Progress:
    scale: float = 1.0


HEAD = """
for epoch in run.epochs(3):
    model.turns += 1
    progress.scale /= 2
    if epoch: model.late += 1
    weight = progress.scale * model.late / (model.turns + len(model.seen))
    weight = weight + model.total.item() + hasattr(model, 'last')
    for x in run.batches(loader):
        model.seen.append(learn(x, weight))
        model.total += 0.01
        model.last = run.step
"""
ATTRIBUTES = f"""
from {__name__} import Progress
progress = state['progress'] = Progress()
model.turns, model.late, model.seen, model.total = 0, 1, [], torch.zeros(())
"""


def test_the_code_before_a_batch_loop_sees_the_attributes_of_its_epochs_start(tmp_path):
    assert_resumes(script(HEAD, ATTRIBUTES), tmp_path, (1, 2, 5, 6, 9, 10))


def test_it_sees_a_new_setting(tmp_path):
    seen = []
    for width in (1, 2):
        model = nn.Identity()
        model.width = width
        with (
            pytest.raises(ZeroDivisionError),
            Run(tmp_path, dict(model=model), every=Every(steps=1)) as run,
        ):
            for _ in run.epochs(1):
                seen.append(model.width)
                for batch in run.batches([1, 1, 0, 1]):
                    batch /= batch
    assert seen == [1, 2]
