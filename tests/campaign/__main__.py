"""The fault campaign at full size. It exits with 1 if anything was lost.

``python -m tests.campaign TRIAL COUNT`` runs one kind of trial, as often as asked.
"""

import logging
import sys
import tempfile
from pathlib import Path

import pytest
import torch

from tests.campaign import nodes, trials

TRIALS = [
    (trials.kills, 1000),
    (trials.flipped_bits, 1000),
    (trials.full_disks, 100),
    (trials.power_cuts, 1),
    (nodes.nodes_on_disks, 100),
    (nodes.nodes_in_memory, 100),
]


def main(only=None, count=None):
    torch.set_num_threads(1)
    logging.getLogger("keepstep").setLevel(logging.WARNING)
    Path("runs").mkdir(exist_ok=True)
    lost = 0
    chosen = [
        (trial, int(count or size)) for trial, size in TRIALS if only in (None, trial.__name__)
    ]
    if not chosen:
        sys.exit(f"Choose one of: {', '.join(trial.__name__ for trial, _ in TRIALS)}")
    for trial, size in chosen:
        with tempfile.TemporaryDirectory(dir="runs") as folder:
            try:
                tally = trial(Path(folder).resolve(), size)
            except pytest.skip.Exception as reason:
                print(f"{trial.__name__}: not run, {reason}")
                continue
        lost += tally["lost"]
        counts = ", ".join(f"{count} {what}" for what, count in tally.items())
        print(f"{trial.__name__}: {counts}", flush=True)
    with tempfile.TemporaryDirectory(dir="runs") as folder:
        for reading in () if only else trials.endurance(Path(folder).resolve(), 1000, 1000):
            print("endurance:", "; ".join(f"{what} {value}" for what, value in reading.items()))
    sys.exit(lost > 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
