"""Running a trainer framework without keepstep, and with keepstep and SIGKILLs.

A script is ``script(job, **options)``. It calls ``job.attach(attach, trainer)``, then
``job.point(*label)`` wherever it may be ended, and returns what is to be compared.
"""

import os
import shutil
import signal
import tempfile
import threading
import warnings
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from functools import partial

import pytest

from keepstep import Every, checkpoints
from tests.support import processes
from tests.support.exactness import bits, seed_all
from tests.support.node_jobs import on_nodes
from tests.support.ports import free_port

SERVER = processes.Server(
    *("tests.support.lightning_scripts", "tests.support.transformers_scripts", "peft", "datasets"),
    *("tests.support.sharded_scripts", "transformers.models.llama.modeling_llama"),
    # The frameworks import these only once they train, which would be in each launch.
    *("omegaconf", "torchdata.stateful_dataloader", "tests.support.quiet_deepspeed"),
)
EACH_STEP = Every(steps=1)
ON_SERVER = pytest.mark.xdist_group("trainers")
"""For a test that uses ``SERVER``, outside the two frameworks' own folders."""


@dataclass
class Job:
    directory: object = None
    """None for a run without keepstep."""
    end_at: tuple = None
    by: signal.Signals = signal.SIGKILL
    settings: dict = field(default_factory=dict)
    rank: int = 0
    ranks: int = 1
    port: int = 0

    def attach(self, attach, trainer):
        if self.directory is not None:
            self.attached = attach(trainer, self.directory, **{"every": EACH_STEP, **self.settings})

    def point(self, *label):
        processes.tell("point", label)
        if label != self.end_at:
            return
        for thread in threading.enumerate() if self.by == signal.SIGKILL else ():
            if thread.name == "keepstep-writer":
                thread.join()
        os.killpg(0, self.by)


class InProcess(Job):
    """For a script that runs in the test's own process."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.points = []

    def point(self, *label):
        self.points.append(label)


def _main(script, job, options):
    warnings.simplefilter("ignore")
    if job.ranks > 1:
        place = dict(RANK=job.rank, LOCAL_RANK=job.rank, GROUP_RANK=0, MASTER_PORT=job.port)
        sizes = dict(WORLD_SIZE=job.ranks, LOCAL_WORLD_SIZE=job.ranks, OMP_NUM_THREADS=1)
        names = dict(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo", TORCHELASTIC_RUN_ID="test")
        os.environ.update({key: str(value) for key, value in (place | sizes | names).items()})
    seed_all(job.rank)
    with tempfile.TemporaryFile("w") as unread, redirect_stdout(unread):
        return bits(script(job, **options))


def launch(script, options, directory=None, end_at=None, by=signal.SIGKILL, code=None, **settings):
    child = SERVER.call(_main, script, Job(directory, end_at, by, settings), options)
    if end_at is not None:
        code = code or (-by if by == signal.SIGKILL else 128 + by)
        assert child.code == code, "\n".join([str(end_at), str(child.code), *child.told("error")])
    return child


def launch_ranks(
    script, options, directory=None, end_at=None, by=signal.SIGKILL, ranks=2, victim=0, **settings
):
    """As torchrun would. A kill takes the rank ``victim``, and any other signal only the last."""
    port = free_port()
    target = victim if by == signal.SIGKILL else ranks - 1
    jobs = [
        Job(directory, end_at if rank == target else None, by, settings, rank, ranks, port)
        for rank in range(ranks)
    ]
    children = [SERVER.start(_main, script, job, options) for job in jobs]
    try:
        if children[victim].finish().code != -signal.SIGKILL:
            for child in children[:victim] + children[victim + 1 :]:
                child.finish()
    finally:  # Also after a time-out, or pytest would wait for them as it exits.
        for child in children:
            child.signal_group(signal.SIGKILL)
    return children


def warnings_of(children):
    return [line for child in children for line in child.told("warning")]


def steps_of(children):
    return [point for child in children for point in child.told("point") if point[0] == "step"]


def assert_exact(script, directory, stride=1, batches_a_step=1, **options):
    """Kill it at every ``stride``-th point. It must end as the plain script does, and stay so."""
    plain = launch(script, options)
    expected, points = plain.result, list(dict.fromkeys(plain.told("point")))
    kills = points[stride - 1 :: stride]
    assert len(kills) > 2
    launches = [launch(script, options, directory, point) for point in [*kills, None, None]]
    assert launches[-2].result == expected
    assert launches[-1].result == expected
    assert warnings_of(launches) == []
    # Work is not redone from the start: that would be exact too, and useless.
    assert len(steps_of(launches)) <= len(steps_of([plain])) + batches_a_step * len(kills)
    assert steps_of(launches[-1:]) == []


def assert_exact_in_shards(script, directory, ends=None, ranks=2, every=EACH_STEP, **options):
    """Kill the ranks in turn: at each of ``ends``, or at every point. Return what they end with."""
    plain = launch_ranks(script, options, ranks=ranks)
    expected = [rank.result for rank in plain]
    assert expected[0]["noise"] != expected[1]["noise"]
    saving = partial(launch_ranks, script, options, directory, ranks=ranks, every=every)
    ends, repeated = ends or list(dict.fromkeys(plain[0].told("point"))), []
    for number, end in enumerate(ends, 1):
        victim = number % ranks
        killed = saving(end, victim=victim)[victim]
        assert killed.code == -signal.SIGKILL, killed.told("error")
        assert warnings_of([killed]) == []
        repeated += steps_of([killed])
    last = saving()
    assert [rank.result for rank in last] == expected
    assert warnings_of(last) == [] and "resumed at step" in last[0].told("notice")[0]
    most = len(steps_of(plain[:1])) + len(ends) * options.get("accumulate", 1)
    assert len(repeated + steps_of(last[:1])) <= most
    files = [each.name for each in checkpoints(directory)[-1].path.iterdir()]
    assert all(f"optimizer.rank-{rank}.safetensors" in files for rank in range(ranks)), files
    return expected


def assert_exact_on_ranks(script, directory, ends, ranks=2, **options):
    expected = [rank.result for rank in launch_ranks(script, options, ranks=ranks)]
    assert expected[0]["noise"] != expected[1]["noise"]
    for end in ends:
        first, *_ = launch_ranks(script, options, directory, end, ranks=ranks)
        assert first.code == -signal.SIGKILL, first.told("error")
    last = launch_ranks(script, options, directory, ranks=ranks)
    assert [rank.result for rank in last] == expected
    assert warnings_of(last) == [] and "resumed at step" in last[0].told("notice")[0]


def assert_exact_on_nodes(script, root, mirror, kill_at, stop_at, **options):
    """Give each rank a directory. Swap them after a kill, and lose one after a preemption."""

    def job(nodes, *end, uploads=True):
        placed = dict(options, script=script, nodes=nodes, uploads=uploads)
        return launch_ranks(on_nodes, placed, root, *end, mirror=mirror)

    expected = [rank.result for rank in launch_ranks(script, options)]
    killed, _ = job("ab", kill_at, uploads=False)
    assert killed.code == -signal.SIGKILL, killed.told("error")
    saved = max(root.glob("a/step-*/manifest.json")).parent.name
    stopped = job("ba", stop_at, signal.SIGTERM)
    assert [rank.code for rank in stopped] == [143, 143], [x.told("error") for x in stopped]
    assert stopped[0].told("notice")[0].endswith(str(root / "b" / saved))
    step = checkpoints(mirror)[-1].step
    shutil.rmtree(root / "b")
    last = job("ac")
    assert [rank.result for rank in last] == expected and warnings_of(stopped + last) == []
    assert f"fetching step {step} from" in "".join(last[0].told("notice"))
