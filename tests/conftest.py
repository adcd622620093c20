import gc
import logging
import os
import shutil
from multiprocessing.util import Finalize
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("tests.support")

# For this process and all that it starts. Where the cores are busy, OpenMP's threads spin as they
# wait for each other, and a training of five seconds takes two minutes.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")

SERVERS = {
    "lightning": "trainers",
    "transformers": "trainers",
    "mindspore": "mindspore",
    "torch/distributed": "jobs",
    "storage": "stores",
    "tiers": "stores",
}
"""By folder. A server takes seconds to start, so one worker runs all tests that need it."""

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_configure(config):
    from tests.support.scratch import move_to_memory

    config.scratch = move_to_memory()


def pytest_sessionfinish(session):
    if session.config.scratch and not session.testsfailed:
        # At exit, after multiprocessing has removed its own folder from it.
        Finalize(None, shutil.rmtree, (session.config.scratch, True), exitpriority=-1000)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()  # Trainers collect often, and the frameworks' modules make that slow.
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        folder = item.path.parent.relative_to(Path(__file__).parent)
        if server := SERVERS.get(folder.as_posix()):
            item.add_marker(pytest.mark.xdist_group(server))
    # A slow test that began last would keep all but one worker idle.
    items.sort(key=lambda item: not item.get_closest_marker("early"))


@pytest.fixture
def tmp_path(request, tmp_path):
    from tests.support.scratch import folder_on_disk

    if request.node.get_closest_marker("disk"):
        with folder_on_disk() as folder:
            yield Path(folder).resolve()
    else:
        yield tmp_path


@pytest.fixture
def memory():
    """The path for a run directory in memory."""
    from tests.support.scratch import folder_in_memory

    with folder_in_memory() as folder:
        yield Path(folder).resolve() / "run"


@pytest.fixture(autouse=True)
def _no_scheduler(monkeypatch):
    monkeypatch.delenv("SLURM_JOB_END_TIME", raising=False)
    monkeypatch.delenv("SLURM_RESTART_COUNT", raising=False)
    monkeypatch.delenv("KEEPSTEP_RESUME", raising=False)


@pytest.fixture(autouse=True)
def _no_notes_at_exit():
    """The test servers are gone by then."""
    yield
    from tests.support.internals.engine import forget_exit_notes

    forget_exit_notes()


@pytest.fixture
def warned(caplog):
    """A function that returns keepstep's warnings so far."""
    caplog.set_level(logging.INFO, "keepstep")
    return lambda: [
        message
        for name, level, message in caplog.record_tuples
        if name == "keepstep" and level >= logging.WARNING
    ]


@pytest.fixture
def store(monkeypatch):
    """A place on the loopback S3 server, with this process's environment set for it alone."""
    from tests.support.stores import new_store

    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in (store := new_store()).env.items():
        monkeypatch.setenv(name, value)
    return store
