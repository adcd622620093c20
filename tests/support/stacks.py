"""Jobs whose ranks fork from a server that has imported a training library."""

import signal
from unittest import mock

from tests.support import jobs
from tests.support.jobs import results, told


def launcher(server):
    """Return ``jobs.launch`` for the ranks of ``server``."""

    def launch(*args, **kwargs):
        with mock.patch.object(jobs, "SERVER", server):
            return jobs.launch(*args, **kwargs)

    return launch


def steps(size, *numbers):
    """Kills at these steps, of each rank in turn."""
    return [(at % size, ("step", number)) for at, number in enumerate(numbers)]


def assert_exact(launch, script, size, directory, kills, **options):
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
