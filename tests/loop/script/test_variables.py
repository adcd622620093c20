"""The variables that a resume would lose are named in one warning, and no others are."""

import re

import pytest

from keepstep import Every
from tests.loop.script.cells import launch, resumes_exactly, script, warnings_of
from tests.support.runs import logged

NAMED = r"`([^`]*)` \((?:<cell>:\d+|in a \w+)\)"


def loop(above, step="learn(x)", tail="", head="", set_up="", below=""):
    step, tail = step.replace("\n", "\n        "), tail.replace("\n", "\n    ")
    block = (
        f"{set_up}\nfor epoch in run.epochs(3):\n    {head}\n    for x in run.batches(loader):\n"
        f"        {step}\n    {tail}\n"
    )
    return f"{script(block, above)}\n{below}"


NANOGPT = """
t0 = time.time()
while True:
    rate = 0.1 / (iter_num + 1)
    for group in optimizer.param_groups: group['lr'] = rate
    for micro_step in range(2):
        loss = learn(X)
        X = torch.randn(2)
    t1 = time.time(); dt = t1 - t0; t0 = t1
    running_mfu = dt if running_mfu == -1.0 else 0.9 * running_mfu + 0.1 * dt
    print(iter_num, loss, running_mfu)
    iter_num += 1
    run.tick()
    if iter_num >= 12: break
"""
CLEANRL = """
for iteration in run.steps(12):
    for step in range(3):
        obs[step] = next_obs
        next_obs = torch.tensor(envs.step())
    np.random.shuffle(order := np.arange(3))
    learn(obs[order])
"""
ENVS = """
class Envs:
    position = 0.0
    def __eq__(self, other): return self.position == other.position
    def step(self):
        self.position += 0.1
        return [self.position % 1, 1.0]
envs, obs, next_obs = Envs(), torch.zeros(3, 2), torch.zeros(2)
"""
WORD_LANGUAGE_MODEL = """
rate, best = 0.1, None
def train():
    total, start, hidden = 0.0, time.time(), torch.zeros(1, 2)
    for batch, x in enumerate(run.batches(loader)):
        hidden = hidden.detach() / 2 + x
        total += learn(hidden, rate)
        if batch % 2:
            print(total / 2, time.time() - start)
            total, start = 0, time.time()
"""
CLOSURE = """
def main(run):
    updates = 0
    def step(x):
        nonlocal updates
        updates += 1
        learn(x, 1 / updates)
    for _ in run.epochs(3):
        for x in run.batches(loader): step(x)
"""
GLOBAL = """
updates = 0
def step(x):
    global updates
    updates += 1
    learn(x, 1 / updates)
"""
TRAINER = """
class Trainer:
    def __init__(self): self.global_step = 0
    def fit(self, run):
        for _ in run.epochs(3):
            for x in run.batches(loader):
                self.global_step += 1
                learn(x, 1 / self.global_step)
trainer = Trainer()
"""
HOOK = """
calls = 0
def scaled(module, given, output):
    global calls
    calls += 1
    return output / calls
"""
BANK = """
bank = []
def mixed(module, given, output):
    bank.append(output.detach())
    return output + bank[0]
"""
CRITERION = """
class Centred(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer('centre', torch.zeros(2))
        self.register_buffer('scale', torch.ones(2))
        self.calls, self.last, self.history = 0, 0.0, []
    def forward(self, x):
        self.scale = self.scale.to(x.device).clone()
        self.last = x.sum().item()
        self.history.append(self.last)
        return {}
    @torch.no_grad()
    def follow(self, x): return self.centre.data.lerp_(x[0], 0.5)
    def count(self):
        self.calls += 1
        return self.calls
criterion = Centred()
def one_step(criterion, x): learn(criterion(x))
"""
AVERAGE = "for a, p in zip(average.parameters(), model.parameters()): a.data.lerp_(p.data, 0.1)"
EVERY_THIRD = "if run.step % 3 == 0: shift = torch.randn(2)\nlearn(x + shift)"

LOST = {
    "best": (
        loop("best = 9.0", tail="best = min(best, -epoch % 3, evaluate())", below="result = best"),
        ["best"],
    ),
    "two": (
        loop(
            "best_acc, global_step = 0.0, 0",
            "learn(x)\nglobal_step += 1",
            "if evaluate() > best_acc: best_acc = evaluate()",
            below="result = global_step",
        ),
        ["best_acc", "global_step"],
    ),
    "total": (loop("", "total += learn(x)", "learn(x, total)", "total = 0"), ["total"]),
    "list": (loop("seen = []", "seen.append(x)\nlearn(random.choice(seen))"), ["seen"]),
    "item": (loop("d = {'n': 0}", "d['n'] += 1\nlearn(x, 1 / d['n'])"), ["d['n']"]),
    "drawn once": (loop("z = None", "if z is None: z = torch.randn(2)\nlearn(x + z)"), ["z"]),
    "own generator": (loop("g = torch.Generator()", "learn(torch.rand(2, generator=g))"), ["g"]),
    "now and then": (loop("shift = 0", EVERY_THIRD), ["shift"]),
    "nanogpt": (
        script(NANOGPT, "X, iter_num, running_mfu = torch.randn(2), 0, -1.0"),
        ["X", "iter_num"],
    ),
    "rebound": (loop("state['X'] = X = torch.randn(2)", "learn(X)\nX = torch.randn(2)"), ["X"]),
    "cleanrl": (script(CLEANRL, ENVS), ["envs.position", "next_obs"]),
    "word_language_model": (
        script(
            "for epoch in run.epochs(3):\n    train()\n    loss = evaluate()\n"
            "    if not best or loss < best: best = loss\n    else: rate /= 4",
            WORD_LANGUAGE_MODEL,
        ),
        ["best", "hidden", "rate"],
    ),
    "closure": (script("main(run)", CLOSURE), ["updates"]),
    "global": (loop(GLOBAL, "step(x)"), ["updates"]),
    "attribute": (script("trainer.fit(run)", TRAINER), ["trainer.global_step"]),
    "average": (
        loop("average = copy.deepcopy(model)", f"learn(x)\n{AVERAGE}", below="result = average"),
        ["average"],
    ),
    "generator": (loop("rng = np.random.default_rng(0)", "learn(x, rng.random())"), ["rng"]),
    "teacher": (
        loop("", "learn(x * teacher(x))", head="teacher = copy.deepcopy(model)"),
        ["teacher"],
    ),
    "never stored": (loop("", "n += 1\nlearn(x, 1 / n)", set_up="n = run.vars.get('n', 0)"), ["n"]),
    "no value before": (
        loop("", "if run.step == 0: hidden = x\nhidden = hidden / 2 + x\nlearn(hidden)"),
        ["hidden"],
    ),
    "set on an epoch's first batch": (
        loop("", "if run.batch == 0: first = x\nlearn(x + first)"),
        ["first"],
    ),
    "printed between updates": (
        loop("", "learn(x)\nif run.step % 3 == 0: other = learn(x)\nprint(other)"),
        ["other"],
    ),
    "hook": (loop(HOOK + "model.register_forward_hook(scaled)"), ["calls"]),
    "hook with a list": (loop(BANK + "model.register_forward_hook(mixed)"), ["bank"]),
    "buffer of a loss": (
        loop(CRITERION.format("x - self.follow(x)"), "one_step(criterion, x)"),
        ["criterion.centre"],
    ),
    "count in a loss": (
        loop(CRITERION.format("x / self.count()"), "one_step(criterion, x)"),
        ["criterion.calls"],
    ),
}
KEPT = {
    "printed when set": loop(
        "", "learn(x)\nif run.step % 2 == 0: other = learn(x)\nif run.step % 4 == 0: print(other)"
    ),
    "set in each branch": loop("", "if run.step % 2: y = x\nelse: y = -x\nlearn(y)"),
    "warm-up of a timer": loop(
        "seen, speed, began = 0, 0.0, time.time()",
        "learn(x)\nif seen >= 5: speed = 1 / (time.time() - began)\nprint(speed)\nseen += 1",
    ),
    "unused hook": loop(HOOK),
    "collecting hook": loop(
        "outputs = []\ndef keep(*given): outputs.append(given)\nmodel.register_forward_hook(keep)"
    ),
    "loss without a memory": loop(CRITERION.format("x * self.scale"), "one_step(criterion, x)"),
    "loss in state": loop(
        CRITERION.format("self.follow(x) / self.count()") + "state['criterion'] = criterion",
        "one_step(criterion, x)",
    ),
    "normalising teacher": loop(
        "teacher = torch.nn.BatchNorm1d(2)", "learn(teacher(torch.cat([x, -x])).detach())"
    ),
    "moved attribute": loop(
        "class Table: ones = torch.ones(2)\ntable = Table()",
        "table.ones = table.ones.to(x.device)\nlearn(x + table.ones)",
    ),
    "timers": loop(
        "began, spent = time.time(), 0.0",
        "learn(x)\nnow = time.perf_counter()\nspent += now - began\nbegan = now",
        "print(spent)",
    ),
    "set first": loop("loss = x = None", "loss = learn(x)\nprint(loss)", "learn(x, loss)"),
    "printed total": loop(
        "total = 0", "total += learn(x)\nif run.step % 2: print(total); total = 0"
    ),
    "collected": loop("losses = []", "losses.append(learn(x))", "print(np.mean(losses))"),
    "vars": loop(
        "",
        tail="best = min(best, evaluate())\nrun.vars['best'] = best\nlearn(x, best)",
        set_up="best = run.vars.get('best', 9.0)",
    ),
    "list in vars": loop(
        "", "seen.append(x)\nlearn(seen[0])", set_up="seen = run.vars.setdefault('seen', [])"
    ),
    "run.step": loop("", "n += 1\nlearn(x, 1 / n)", set_up="n = run.step"),
    "in place": loop("state['X'] = X = torch.randn(2)", "learn(X)\nX.copy_(x[0])\nX += 1"),
    "view": loop("bias = model.bias.data", "learn(x)\nbias *= 0.9"),
    "list in state": loop("state['seen'] = seen = []", "seen.append(x)\nlearn(seen[0])"),
    "object in state": script(
        CLEANRL.replace("next_obs =", "next_obs[:] ="), ENVS + "state.update(e=envs, o=next_obs)"
    ),
    "noted once": loop("first = None", "loss = learn(x)\nif first is None: first = loss"),
    "global generator": loop("g = torch.default_generator", "learn(torch.rand(2, generator=g))"),
    "buffer": loop("noise = torch.zeros(2)", "noise.normal_()\nlearn(x + noise)"),
    "same condition": loop(
        "shift = 0", "if run.step % 3: shift = x\nlearn(x)\nif run.step % 3: learn(shift)"
    ),
    "setting": loop("w, warm = 1.0, True", "if warm: w = 1 / (run.step + 1)\nlearn(x, w)"),
    "threshold": loop("w = 1.0", "learn(x, w)", head="if epoch >= 1: w = 0.5"),
    "moved": loop("ones = torch.ones(2)", "ones = ones.to('cpu')\nlearn(x + ones)"),
    "base": loop("w = 0.5; base = w", "w = base / (run.step + 1)\nlearn(x, w)"),
    "flag": loop(
        "stop = False", "learn(x)\nif run.step == 10: stop = True; break", "if stop: break"
    ),
}


@pytest.mark.parametrize("name", LOST)
def test_what_a_resume_loses_is_named_in_one_warning(tmp_path, name):
    source, names = LOST[name]
    (line,) = warnings_of(source, tmp_path / "run")
    assert sorted(re.findall(NAMED, line)) == names
    assert "run.vars" in line and ("copy_()" in line) == (name == "rebound")


@pytest.mark.parametrize("name", KEPT)
def test_what_it_keeps_is_not(tmp_path, name):
    assert warnings_of(KEPT[name], tmp_path / "run") == []


@pytest.mark.long
@pytest.mark.parametrize("name", [*LOST, *KEPT])
def test_just_those_with_a_warning_really_differ(tmp_path, name):
    assert resumes_exactly(KEPT.get(name) or LOST[name][0], tmp_path) == (name in KEPT)


@pytest.mark.parametrize("name", ["two", "total", "nanogpt", "attribute", "global"])
def test_numbers_and_tensors_are_named_in_a_loop_that_has_no_source(tmp_path, name):
    source, names = LOST[name]
    lines = warnings_of(source, tmp_path, is_readable=False, every=Every(steps=5))
    assert sorted(re.findall(NAMED, "".join(lines).replace("`self.", "`trainer."))) == names


@pytest.mark.parametrize(
    "name", ["timers", "set first", "printed total", "vars", "run.step", "in place", "moved"]
)
def test_others_there_are_not(tmp_path, name):
    assert warnings_of(KEPT[name], tmp_path, is_readable=False, every=Every(steps=5)) == []


def test_the_warning_comes_by_the_first_save(tmp_path):
    with logged() as warnings:
        launch(LOST["best"][0], tmp_path, crash_at=1)
    assert len(warnings) == 1 and "`best`" in warnings[0]
