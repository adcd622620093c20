import dataclasses
import signal
import threading
from contextlib import suppress

import pytest

from keepstep import Adaptive, Every, Overhead, Preempted, checkpoints
from keepstep.history import records
from keepstep.history.records import LaunchRecord, Past, past_after
from keepstep.storage.local import LocalStorage
from keepstep.torch import Run
from tests.support import processes
from tests.support.internals.engine import record_reads
from tests.support.internals.storage import folder_calls
from tests.support.runs import Crash, VirtualTime, count_to, counter


class Spy:
    def interval(self, conditions):
        self.saw = conditions
        return 1


def seen_next(directory):
    """What the next launch's policy is told after its first step, of no length."""
    spy = Spy()
    with VirtualTime().run(directory, {}, every=spy) as run:
        run.tick()
    return spy.saw


def ending(directory, steps, end):
    """A launch whose steps take ten seconds each."""
    time = VirtualTime()
    with suppress(Crash, Preempted, KeyboardInterrupt), time.run(directory, {}, every=None) as run:
        for _ in range(steps):
            time.now += 10
            run.tick()
        end()


def crash():
    raise Crash


def interrupt():
    raise KeyboardInterrupt


def _killed(directory, steps):
    time = VirtualTime()
    with time.run(directory, {}, every=None) as run:
        for _ in range(steps):
            time.now += 10
            run.tick()
        processes.die()


def test_a_kill_counts_from_the_first_step_on_and_needs_no_checkpoint(tmp_path):
    assert processes.call(_killed, tmp_path, 0).code == -signal.SIGKILL
    assert processes.call(_killed, tmp_path, 1).code == -signal.SIGKILL
    assert checkpoints(tmp_path) == []
    # Its last beat was at ten seconds, and the next was due one second later.
    assert seen_next(tmp_path).failures == (10.5,)


@pytest.mark.parametrize(
    "end", [lambda: None, interrupt, lambda: signal.raise_signal(signal.SIGTERM)]
)
def test_finishing_ctrl_c_and_preemption_add_uptime_and_no_failure(tmp_path, end):
    ending(tmp_path, 3, end)
    ending(tmp_path, 2, crash)
    ending(tmp_path, 4, end)
    saw = seen_next(tmp_path)
    assert (saw.failures, saw.uptime) == ((50,), 40)


def test_one_exception_at_one_step_counts_once(tmp_path):
    for steps in (2, 2, 2, 3, 0):
        ending(tmp_path, steps, crash)
    assert seen_next(tmp_path).failures == (20, 70)


def test_the_heartbeat_goes_on_inside_a_long_step(tmp_path):
    beaten, time = threading.Event(), VirtualTime()

    def spy(publish, storage, name, *rest, **options):
        publish(storage, name, *rest, **options)
        if name == records.name_of(1) and records.read_record(storage, 1).uptime == 2:
            beaten.set()

    with folder_calls(publish=spy), time.run(tmp_path, {}):
        time.now = 2
        assert beaten.wait(60)
        assert records.read_record(LocalStorage(tmp_path), 1).uptime == 2


def test_the_time_of_the_restart_plays_no_part():
    killed = LaunchRecord(
        1, started=0, uptime=100, period=10, recovery_time=1, past=Past((7,), 1, 20)
    )
    assert past_after(killed) == Past((7, 125), 2, 0, loss_uptime=105)


class Slow:
    """Asking for its state takes two seconds."""

    def __init__(self, time):
        self.time = time

    def state_dict(self):
        self.time.now += 2 * hasattr(self, "armed")
        return {}

    def load_state_dict(self, state):
        pass


def paced(directory, steps, every):
    time = VirtualTime()
    slow = Slow(time)
    with time.run(directory, {"slow": slow}, every=every) as run:
        time.now += 7
        at_start = run.stats
        for _ in run.steps(steps):
            slow.armed = True
            time.now += 0.5
            run.wait()
    return at_start, run.stats


def test_a_run_measures_itself_and_the_next_launch_starts_from_that(tmp_path):
    at_start, stats = paced(tmp_path, 600, Overhead(percent=4))
    assert "step_time" not in at_start
    assert [stats[k] for k in ("step_time", "save_cost", "interval")] == [0.5, 2, 96]
    assert stats["recovery_time"] == 7.5
    at_start, _ = paced(tmp_path, 601, Overhead(percent=4))
    assert (at_start["step_time"], at_start["save_cost"]) == (0.5, 2)


def test_failures_shorten_the_default_interval_with_no_help(tmp_path):
    calm = paced(tmp_path / "calm", 1100, Adaptive())[1]  # No longer young.
    for steps in (1, 2, 3, 4):
        ending(tmp_path / "rough", steps, crash)
    rough = paced(tmp_path / "rough", 300, Adaptive())[1]
    assert (calm["failures"], rough["failures"]) == (0, 4)
    assert rough["mtbf"] < 200 < 3600 < calm["mtbf"]
    assert rough["interval"] < calm["interval"] / 5


def test_a_thousand_launches_cost_the_next_one_no_more_reads(tmp_path, monkeypatch):
    storage, record = LocalStorage(tmp_path), LaunchRecord(0)
    storage.make_folder("launches")
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    for number in range(1, 1001):
        record = LaunchRecord(
            number, number - 1, uptime=60, recovery_time=1, past=past_after(record)
        )
        records.write_record(storage, record)
    with record_reads() as reads:
        run = count_to(tmp_path, 1, every=Every(steps=1))
    assert run.stats["failures"] == 1000
    assert len(reads) == 8
    assert (tmp_path / "launches/001001.json").stat().st_size < 4096


def test_the_history_survives_a_rollback(tmp_path):
    count_to(tmp_path, 2)
    with pytest.raises(Crash), Run(tmp_path, counter()) as run:
        run.tick()
        raise Crash
    assert count_to(tmp_path, 2, resume=1).stats["failures"] == 1


@pytest.mark.parametrize("kind", records.STORED_KEYS)
def test_every_field_of_a_launch_record_has_a_stored_key(kind):
    assert records.STORED_KEYS[kind] == tuple(field.name for field in dataclasses.fields(kind))
