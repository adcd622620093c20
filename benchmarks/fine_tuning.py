"""What a save costs when 1% of the weights are trained, and when memory is short."""

from contextlib import ExitStack

import torch

from benchmarks import harness, workloads
from keepstep.torch import Run, load

WARM_UP = 3


def one_percent_trained(small):
    model = workloads.workload_l(small)["model"].requires_grad_(False)
    total, trained = sum(p.numel() for p in model.parameters()), []
    for parameter in reversed(list(model.parameters())):
        if sum(p.numel() for p in [*trained, parameter]) <= 0.0101 * total:
            trained.append(parameter.requires_grad_())
    optimizer = torch.optim.AdamW(trained)
    for parameter in trained:
        parameter.grad = torch.randn_like(parameter)
    print(f"{100 * sum(p.numel() for p in trained) / total:.2f}% of the weights are trained")
    return dict(model=model, optimizer=optimizer)


def save_in_turn(state, ways, options, change):
    """``ways`` are names, each with the options of a Run."""
    times, sizes, first = harness.Samples(), harness.Samples("MB", 1e-6), {}
    with ExitStack() as stack:
        runs = {
            name: stack.enter_context(Run(options.folder / name, state, every=None, **settings))
            for name, settings in ways.items()
        }
        for round_ in range(WARM_UP + options.rounds):
            if round_ == WARM_UP:
                times.forget()
                sizes.forget()
            for name, run in runs.items():
                change()
                before = run.stats["bytes_written"]
                run.save()
                with times.timed(f"{name}: until durable"):
                    with times.timed(f"{name}: stall"):
                        run.tick()
                    run.wait()
                sizes.add(name, written := run.stats["bytes_written"] - before)
                first.setdefault(name, written)
    for name in ways:
        saved = load(options.folder / name)["model"]
        if not all(torch.equal(saved[key], x) for key, x in state["model"].state_dict().items()):
            raise SystemExit(f"{name} did not restore what was saved")
    return times, sizes, first


def unchanged(options, targets):
    state = one_percent_trained(options.small)
    ways = {"by content": {}, "frozen=True": dict(frozen=True)}
    times, sizes, first = save_in_turn(state, ways, options, state["optimizer"].step)
    times.show("Fine-tuning")
    sizes.show(f"Written for each save, of {first['by content'] / 1e6:,.1f} MB")
    for name in ways:
        targets.times_below(f"{name}: bytes, below all", sizes[name], first[name], 10)
    ours, full = times["frozen=True: stall"], times["by content: stall"]
    targets.times_below("frozen=True: stall, below that of a full copy", ours, full, 10)


def little_memory(options):
    state = workloads.workload_l(options.small)
    size = workloads.size_of(state)
    ways = {f"room for {share:.0%}": dict(staging_limit=share * size) for share in (1.1, 0.5, 0)}
    times, _, _ = save_in_turn(state, ways, options, lambda: workloads.change(state))
    times.show(workloads.describe(state))


def measure(options, targets):
    unchanged(options, targets)
    little_memory(options)


if __name__ == "__main__":
    harness.main(measure, __doc__, rounds=5)
