"""Jobs whose ranks fork from a server that has imported Accelerate, Fabric and DeepSpeed."""

import signal
from unittest import mock

import pytest
from safetensors.torch import load_file

from keepstep.torch import load
from tests.support import jobs, processes
from tests.support.jobs import results, told

_MODULES = "quiet_deepspeed", "launchers", "engines", "partitioned", "stacks"
SERVER = processes.Server(*(f"tests.support.{name}" for name in _MODULES))
ON_SERVER = pytest.mark.xdist_group("stacks")


def launch(*args, **kwargs):
    with mock.patch.object(jobs, "SERVER", SERVER):
        return jobs.launch(*args, **kwargs)


def steps(size, *numbers):
    """Kills at these steps, of each rank in turn."""
    return [(at % size, ("step", number)) for at, number in enumerate(numbers)]


def assert_exact(script, size, directory, kills, **options):
    """Killed at each of ``kills`` in turn, a job ends as it does without keepstep."""
    expected = results(launch(script, size, None, options))
    for kill in kills:
        killed = launch(script, size, directory, options, kill, end_on=kill[:1])
        assert killed[kill[0]].code == -signal.SIGKILL, "\n".join(told(killed, "error"))
        assert told(killed, "warning") == []
    last = launch(script, size, directory, options)
    assert results(last) == expected
    assert told(last, "warning") == []
    (notice,) = told(last, "notice")
    assert f"resumed at step {kills[-1][1][1]}" in notice
    return expected


def assert_in_parts(directory, size, *names):
    """Each rank has written a fair share of these objects, and no byte was written twice."""
    newest = max(directory.glob("step-*"))
    for name in names:
        whole = _bytes_in(load(newest)[name])
        written = [
            sum(_bytes_in(load_file(path)) for path in newest.glob(f"{name}.*rank-{rank}.*"))
            for rank in range(size)
        ]
        assert sum(written) == whole
        assert max(written) < 1.5 * whole / size


def _bytes_in(value):
    if isinstance(value, dict):
        return sum(map(_bytes_in, {_address(each): each for each in value.values()}.values()))
    return getattr(value, "nbytes", 0)


def _address(value):
    return value.data_ptr() if hasattr(value, "data_ptr") else id(value)
