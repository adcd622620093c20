"""What each of two workers does under ``msrun``. It reports in ``<folder>/rank<n>.json``."""

import json
import os
import signal
import sys
from pathlib import Path

import mindspore as ms
from mindspore.communication import get_rank, init

from keepstep import Preempted, checkpoints
from keepstep.mindspore import train_or_resume
from tests.support import mindspore_jobs as jobs


def steps_in(directory):
    return [checkpoint.step for checkpoint in checkpoints(directory)]


def join():
    init()
    ms.set_auto_parallel_context(parallel_mode="data_parallel", gradients_mean=True)
    return get_rank()


def data():
    return jobs.dataset(seed=get_rank())


def launch(folder, *more):
    trained = jobs.model()
    saver = jobs.callback(folder / f"own{get_rank()}", save_checkpoint_steps=4, async_save=True)
    return train_or_resume(trained, 3, data(), [saver, *more]), jobs.weights(trained)


def be_killed(folder):
    """The second worker is killed inside its write of step 8, which the first has finished."""

    def die(path):
        if "step-000000008" in path:
            while steps_in(folder / "own0")[-1] != 8:
                os.sched_yield()
            os.kill(os.getpid(), signal.SIGKILL)

    if join() == 1:
        jobs.before_each_write(die)
    launch(folder)


def killed_job(folder, port):
    """What ``msrun`` does, without four imports of MindSpore. Returns the first exit code."""
    os.chdir(folder)
    os.environ.update(MS_WORKER_NUM="2", MS_SCHED_HOST="127.0.0.1", MS_SCHED_PORT=str(port))
    children = []
    for node, role in [(2, "MS_SCHED"), (0, "MS_WORKER"), (1, "MS_WORKER")]:
        if not (child := os.fork()):
            try:
                os.environ.update(MS_ROLE=role, MS_NODE_ID=str(node))
                be_killed(folder)
            finally:
                os._exit(1)
        children.append(child)
    status = os.waitpid(children.pop(), 0)[1]
    for child in children:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
    return os.waitstatus_to_exitcode(status)


def main(folder):
    rank, report = join(), {}
    unbroken = jobs.model()
    unbroken.train(3, data())
    own, report["steps"] = folder / f"own{rank}", []
    try:
        stop_one = [jobs.signal_at(13, signal.SIGTERM)] * rank
        launch(folder, jobs.Watch(report["steps"].append), *stop_one)
    except Preempted as stop:
        report["stopped"] = [stop.code, stop.step, steps_in(own)[-1]]
    if rank == 1:
        checkpoints(own)[-1].path.unlink()
    report["resumed"], weights = launch(folder)
    report["exact"] = weights == jobs.weights(unbroken)

    saver = jobs.callback(folder / f"share{rank}", remove_redundancy=True, save_checkpoint_steps=9)
    unbroken.train(1, data(), callbacks=saver)
    report["share"], report["all"] = list(jobs.loaded(saver.latest_ckpt_file_name)), list(weights)

    time = jobs.VirtualTime(step_time=1, write_time=1 + rank)
    saver = jobs.callback(folder / "shared", target_overhead_percentage=20, keep_checkpoint_max=1)
    unbroken.train(2, data(), callbacks=[time.steps, saver])
    report["saves"] = time.saves

    # Many scripts give the callback to the first worker only. Others make it on all.
    time.saves, time.step = [], 0
    saver = jobs.callback(folder / "lone", target_overhead_percentage=20)
    unbroken.train(1, data(), callbacks=[time.steps, *[saver] * (rank == 0)])
    report["lone"] = time.saves
    (folder / f"rank{rank}.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
