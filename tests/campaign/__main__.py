"""The fault campaign at full size. It exits with 1 if anything was lost."""

import logging
import sys
import tempfile
from pathlib import Path

import pytest
import torch

from tests.campaign import trials

TRIALS = [
    (trials.kills, 1000),
    (trials.flipped_bits, 1000),
    (trials.full_disks, 100),
    (trials.power_cuts, 1),
]


def main():
    torch.set_num_threads(1)
    logging.getLogger("keepstep").setLevel(logging.WARNING)
    Path("runs").mkdir(exist_ok=True)
    lost = 0
    for trial, size in TRIALS:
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
        for reading in trials.endurance(Path(folder).resolve(), 1000, 1000):
            print("endurance:", "; ".join(f"{what} {value}" for what, value in reading.items()))
    sys.exit(lost > 0)


if __name__ == "__main__":
    main()
