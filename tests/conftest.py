import gc
import logging

import pytest
import torch
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("tests.support")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
torch.set_num_threads(1)


def pytest_collection_finish():
    gc.freeze()  # Trainers collect often, and the frameworks' modules make that slow.


@pytest.fixture(autouse=True)
def _no_scheduler(monkeypatch):
    monkeypatch.delenv("SLURM_JOB_END_TIME", raising=False)


@pytest.fixture
def warned(caplog):
    """A function that returns keepstep's warnings so far."""
    caplog.set_level(logging.INFO, "keepstep")
    return lambda: [
        message
        for name, level, message in caplog.record_tuples
        if name == "keepstep" and level >= logging.WARNING
    ]
