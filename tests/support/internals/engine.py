"""The engine, and what it asks of the history, the encoder and the machine."""

import errno
import threading
from contextlib import contextmanager

from keepstep.distributed import watchdog
from keepstep.engine import launch, memory_directory
from keepstep.engine.scheduler import SaveScheduler
from keepstep.engine.writer import Writer
from keepstep.format import encode
from keepstep.history import accounting, exits, records
from keepstep.history.heartbeat import Heartbeat
from keepstep.loop.run import BaseRun
from keepstep.objects import rng
from keepstep.snapshot import staging
from keepstep.snapshot.buffers import StagingBuffers
from keepstep.snapshot.files import CopiedFile
from keepstep.snapshot.snapshot import Snapshot
from keepstep.system import deadline, memory
from keepstep.system.mapped import MappedFile
from tests.support.internals.patching import (
    after,
    before,
    noting,
    replacing,
    returning,
    setting,
    wrapping,
)


def with_clock(run_class, clock):
    """Returns a subclass whose runs read ``clock``."""
    assert run_class._clock

    class Run(run_class):
        _clock = clock

    return Run


def all_runs_on(clock):
    return setting(BaseRun, "_clock", clock)


def as_in_a_new_process():
    """The next launch counts the age of the process as its start-up."""
    return setting(launch, "_launched_in", set())


def stops_taking(seconds):
    """What a launch allows for its last save, before a deadline."""
    return returning(SaveScheduler, SaveScheduler.seconds_to_stop, seconds)


def wait_for_writer(run):
    """Let the write end, without the second try that ``run.wait`` makes."""
    run._launch._saver.writer.join()


def writing_at_once():
    """On a virtual clock, a write in the background would last a random number of steps."""
    return replacing(Writer, Writer._start, lambda writer, job: job())


@contextmanager
def held_writer():
    """The writer begins only once it is waited for. Yields the copies that each step left it."""
    may_begin, pending = threading.Event(), {}

    def wait(snapshot):
        assert may_begin.wait(60)

    def let_it_begin(join, writer):
        may_begin.set()
        join(writer)
        may_begin.clear()

    def note(writer, snapshot):
        buffers = (file.buffer for file in snapshot.files if isinstance(file, CopiedFile))
        pending[snapshot.summary.step] = [work for each in buffers for work in each.pending]

    with (
        before(Snapshot, Snapshot.complete, wait),
        wrapping(Writer, Writer.join, let_it_begin),
        before(Writer, Writer.submit, note),
    ):
        yield pending


@contextmanager
def while_each_write_is_awaited(action):
    """``action()`` runs once for each write, on the training thread, when that waits for it."""
    writes = []

    def wait(writer):
        while writes:
            writes.pop()
            action()

    with (
        after(Writer, Writer.submit, lambda writer, snapshot: writes.append(1)),
        before(Writer, Writer.join, wait),
    ):
        yield


@contextmanager
def deferred_prefault(action):
    """Yields the tasks that the writer would begin. Each runs ``action()`` as its prefault."""
    tasks = []
    with (
        replacing(StagingBuffers, StagingBuffers.prefault, lambda buffers: action()),
        replacing(Writer, Writer.prepare, lambda writer, task, size: tasks.append(task)),
    ):
        yield tasks


def beat(run_or_launch):
    """Write the launch record now."""
    current = run_or_launch._launch if isinstance(run_or_launch, BaseRun) else run_or_launch
    current._recorder._heartbeat.beat()


def no_timed_heartbeats():
    """For the launches that start in this block."""
    return returning(Heartbeat, Heartbeat._run, None)


def record_reads():
    """Yields a list with an entry for each launch record that the history reads."""
    return noting(records, records.read_record)


@contextmanager
def failing_accounts():
    """Adding up a run's time raises ``ZeroDivisionError``."""

    def fail(*args, **kwargs):
        return 1 / 0

    with (
        replacing(accounting, accounting.with_estimates, fail),
        replacing(accounting, accounting.figures, fail),
    ):
        yield


def forget_exit_notes():
    """The launches so far will not write to their records when this process exits."""
    exits.pending.clear()


def after_a_long_wait_is_reported(action):
    return after(watchdog, watchdog.report, lambda *args: action())


def slurm_job_ending_in(seconds):
    """Counted from whenever keepstep asks."""
    return replacing(deadline, deadline._slurm_end_time, lambda now: now + seconds)


def machine_with(free_bytes):
    """The peak of the process, and the limits of its cgroups, still count."""
    return returning(memory, memory._of_machine, [free_bytes])


def headroom_of(size):
    """Whatever the machine has."""
    return returning(staging, staging.headroom, size)


def encoding_item_by_item():
    """Long lists and mappings of plain values take no shortcut."""
    return returning(encode, encode.are_plain, False)


def reads_numpy_rng_quickly():
    return rng._fields_hold_the_gaussian()


def memory_with_room_for(size):
    """As a directory in memory sees it."""
    return returning(memory_directory, memory_directory.headroom, size)


def without_leases():
    """As in a sandbox whose kernel cannot tell who has a file open."""
    return returning(MappedFile, MappedFile.is_open_elsewhere, None)


def during_each_copy(action):
    """``action()`` runs when a snapshot's first file is filled, and the others are not."""

    def fill(real, buffers, leaves, copy_in):
        return real(buffers, leaves, lambda *args: (copy_in(*args), action()))

    return wrapping(StagingBuffers, StagingBuffers.fill, fill)


def spares_that_cannot_grow():
    def fail(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    return replacing(MappedFile, MappedFile.sized, fail)
