"""Train the GAN with and without SIGKILLs, and compare the two results bit for bit.

It ends with a report of where the killed run's time went.
"""

import argparse
import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import Progress

from keepstep.torch import load

GAN = Path(__file__).with_name("gan.py")
KILLS = (0.22, 0.41, 0.58, 0.83)
"""The shares of the job at which it is killed."""

console = Console(highlight=False, markup=False, soft_wrap=True)


def launch(title, directory, epochs, kill_at=None):
    """Run the GAN until it ends or is killed, and print what its policy made of things."""
    command = [sys.executable, GAN, directory, "--epochs", str(epochs), "--json"]
    reports = []
    console.print(title, style="bold")
    bar = Progress(console=console, transient=True, disable=not console.is_terminal)
    with bar, subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as job:
        task, tenths = bar.add_task("  training", total=None), None
        for line in job.stdout:
            if not line.startswith(b'{"step"'):
                console.print(f"  {line.decode(errors='replace').rstrip()}")
                continue
            reports.append(report := json.loads(line))
            step, total = report["step"], report["total"]
            bar.update(task, completed=step, total=total)
            if not console.is_terminal and tenths not in (None, step * 10 // total):
                console.print(f"  step {step} of {total}")
            tenths = step * 10 // total
            if kill_at is not None and step >= kill_at * total:
                job.send_signal(signal.SIGKILL)
                break
    if job.returncode not in (0, -signal.SIGKILL) or not reports:
        sys.exit(f"the job failed with exit code {job.returncode}")
    describe(reports, killed=job.returncode != 0)


def describe(reports, killed):
    measured = [report for report in reports if "save_cost" in report and "interval" in report]
    if measured:
        first, last = measured[0], measured[-1]
        console.print(
            f"  failures so far: {last['failures']}; "
            f"estimated time between them: {first['mtbf']:.0f} s -> {last['mtbf']:.0f} s\n"
            f"  interval: {first['interval']} -> {last['interval']} steps "
            f"(a step takes {last['step_time'] * 1e3:.1f} ms, "
            f"a save costs {last['save_cost'] * 1e3:.1f} ms)"
        )
    ending = f"SIGKILL at step {reports[-1]['step']}" if killed else "finished"
    console.print(f"  {ending}", style="red" if killed else "green")


def flatten(value, path=""):
    """Each tensor's bytes, and each other value, by its path."""
    if isinstance(value, torch.Tensor):
        return {path: value.numpy().tobytes()}
    if isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {k: v for key, item in items for k, v in flatten(item, f"{path}/{key}").items()}
    return {path: value}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs", time.strftime("demo-%m%d-%H%M%S")))
    parser.add_argument("--epochs", type=int, default=120)
    args = parser.parse_args()
    uninterrupted, killed = args.out / "uninterrupted", args.out / "killed"
    if uninterrupted.exists() or killed.exists():
        parser.error(f"{args.out} holds an earlier demo: give --out a new folder")

    launch("Without interruption", uninterrupted, args.epochs)
    for number, kill_at in enumerate([*KILLS, None], 1):
        launch(f"With kills, launch {number}", killed, args.epochs, kill_at)

    one, other = flatten(load(uninterrupted)), flatten(load(killed))
    differing = sorted(path for path in one | other if one.get(path) != other.get(path))
    if differing:
        sys.exit(f"{len(differing)} of {len(one)} values differ; the first is {differing[0]}")
    tensors = sum(isinstance(value, bytes) for value in one.values())
    console.print(f"Identical, bit for bit: all {tensors} tensors.", style="bold green")
    console.print(f"The digits that it draws: {killed / 'digits.png'}")

    page = args.out / "report.html"
    console.print(f"\nkeepstep report {killed} --html {page}", style="bold")
    report = [sys.executable, "-m", "keepstep", "report", killed, "--html", page]
    sys.exit(subprocess.run(report).returncode)


if __name__ == "__main__":
    main()
