"""What each of two workers does under ``msrun``. It reports in ``<folder>/rank<n>.json``."""

import json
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


def main(folder):
    init()
    rank, report = get_rank(), {}
    ms.set_auto_parallel_context(parallel_mode="data_parallel", gradients_mean=True)

    def data():
        return jobs.dataset(seed=rank)

    def launch(*more):
        trained = jobs.model()
        saver = jobs.callback(own, save_checkpoint_steps=4, async_save=True)
        return train_or_resume(trained, 3, data(), [saver, *more]), jobs.weights(trained)

    unbroken = jobs.model()
    unbroken.train(3, data())
    own = folder / f"own{rank}"
    try:
        launch(*[jobs.signal_at(13, signal.SIGTERM)] * rank)
    except Preempted as stop:
        report["stopped"] = [stop.code, stop.step, steps_in(own)[-1]]
    if rank == 1:
        checkpoints(own)[-1].path.unlink()
    report["resumed"], weights = launch()
    report["exact"] = weights == jobs.weights(unbroken)

    saver = jobs.callback(folder / f"share{rank}", remove_redundancy=True, save_checkpoint_steps=9)
    unbroken.train(1, data(), callbacks=saver)
    report["share"], report["all"] = list(jobs.loaded(saver.latest_ckpt_file_name)), list(weights)

    time = jobs.VirtualTime(step_time=1, write_time=1 + rank)
    saver = jobs.callback(folder / "shared", target_overhead_percentage=20, keep_checkpoint_max=1)
    unbroken.train(2, data(), callbacks=[time.steps, saver])
    report["saves"] = time.saves
    (folder / f"rank{rank}.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
