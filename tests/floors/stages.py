"""Which floors are installed together, and the tests that bear on them."""

import re
from dataclasses import dataclass

import tomllib

from tests.handout.venvs import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
BASE = "base"
"""Stands for the requirements that belong to no extra."""


@dataclass(frozen=True)
class Stage:
    name: str
    python: str
    at_floor: tuple[str, ...]
    """The extras whose own requirements are held at their floors."""
    tools: tuple[str, ...]
    tests: tuple[str, ...]
    left_out: tuple[str, ...] = ()
    """Words in the names of tests that cannot run there."""
    ignored: tuple[str, ...] = ()
    """Files among ``tests`` that cannot even be imported there."""

    def pins(self):
        return sorted({pin for extra in self.at_floor for pin in floors(extra)})


# Transformers and obstore need a later Python than the package does, and Transformers a later
# safetensors, so no one venv holds all floors.
STAGES = (
    Stage(
        "core",
        python=PROJECT["requires-python"].removeprefix(">="),
        at_floor=(BASE, "torch", "report", "examples", "lightning"),
        tools=("hypothesis", "omegaconf", "torchdata"),
        tests=(
            *("cli", "format", "interop", "planning", "released", "report", "lightning"),
            *("test_examples.py", "rundir/test_damage.py", "loop/test_rng.py"),
            *("loop/test_scripts.py", "torch/data/test_exactness.py", "torch/data/test_limits.py"),
            *("torch/loading/test_existing_files.py", "torch/state/test_round_trip.py"),
            *("torch/test_private.py", "torch/distributed/test_exactness.py"),
        ),
        left_out=(
            # These train under FSDP2, which torch 2.6 cannot do on a CPU.
            *("fsdp", "hybrid", "what_differs_by_rank", "ranks_with_different_layers"),
            "a_finished_job_does_nothing_more",
            # These need what does not install on Python 3.10.
            *("the_transformers_example", "from_a_store"),
            # Its script, run without keepstep, has hung there in the fork of a loader's worker.
            "test_two_ranks_resume_exactly",
            # They use Lightning's WeightAveraging, which 2.5.0 lacks.
            *("averaging", "stock_callbacks_and_loggers"),
        ),
        ignored=("lightning/test_shards.py",),
    ),
    Stage(
        "extras",
        python="3.11",
        at_floor=("torch", "transformers", "remote"),
        # moto needs boto3. This one goes with botocore's floor, and pip would try each on the way.
        tools=("peft", "boto3==1.28.0", "moto[s3]", "flask", "flask-cors", "hypothesis"),
        tests=("transformers", "storage", "tiers"),
        left_out=(
            # They count on the step of the worst loss, and the plain script has another one there.
            *("best_is_fed_from_the_logs", "the_trainers_own_checkpoints_and_best_model"),
            # It counts on the batch size that accelerate finds since 1.9. Before, it halves.
            "a_batch_size_that_was_found",
        ),
        # They need FSDP2 on a CPU, and Lightning or DeepSpeed.
        ignored=(
            *("transformers/test_shards.py", "transformers/test_sharded_example.py"),
            "transformers/test_zero.py",
        ),
    ),
)


def floors(extra):
    """As pins. A requirement without a floor would declare that every release works."""
    found = PROJECT["dependencies"] if extra == BASE else PROJECT["optional-dependencies"][extra]
    pins = []
    for requirement in found:
        if not requirement.startswith("keepstep["):
            match = re.fullmatch(r"([\w-]+)(?:\[.*\])?>=([\d.]+)", requirement)
            assert match, f"{requirement} in pyproject.toml must have the form NAME>=VERSION"
            pins.append(f"{match[1]}=={match[2]}")
    return pins
