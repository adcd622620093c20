import pytest

from tests.support.timed_jobs import Job


@pytest.fixture(autouse=True)
def _no_sync(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path / "run")
