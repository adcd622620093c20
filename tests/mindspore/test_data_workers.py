"""A scheduler's signal reaches the processes that make the batches, too."""

import multiprocessing
import os
import signal
import subprocess
import threading

import numpy as np
import pytest

from keepstep import Preempted, checkpoints
from tests.support.mindspore_server import JOBS, Lazy, forked

api, jobs, ms = Lazy("keepstep.mindspore"), Lazy(JOBS), Lazy("mindspore")


@forked
def test_a_signal_to_the_group_spares_the_datasets_workers_and_no_other_child(tmp_path):
    groups = {}

    def preempt(step):
        if step == 3:
            groups["data"] = [os.getpgid(p.pid) for p in multiprocessing.active_children()]
            if not (child := os.fork()):
                os._exit(os.getpgrp() != os.getpgid(os.getppid()))
            groups["left"] = os.waitpid(child, 0)[1]
            os.killpg(0, signal.SIGTERM)

    options = dict(num_parallel_workers=2, python_multiprocessing=True)
    data = jobs.dataset().map(lambda x: x * 2, "column_0", **options)
    saver = jobs.callback(tmp_path, save_checkpoint_steps=100)
    with pytest.raises(Preempted):
        jobs.tiny().train(1, data, callbacks=[jobs.Watch(preempt), saver])
    assert len(groups["data"]) >= 2 and os.getpgrp() not in groups["data"] and not groups["left"]
    assert [checkpoint.step for checkpoint in checkpoints(tmp_path)] == [3]


class Ones:
    def __len__(self):
        return 100

    def __getitem__(self, index):
        return np.ones((4, 4), np.float32), np.ones((4, 2), np.float32)


@forked
def test_a_generators_workers_outlive_a_signal_to_each_but_not_the_trainers(tmp_path):
    workers = []

    def signal_each(step):
        if step == 1:
            workers.extend(multiprocessing.active_children())
            pids = " ".join(str(worker.pid) for worker in workers)
            subprocess.run(f"kill -USR1 {pids} && kill -TERM {pids}", shell=True, check=True)
        if step == 90:  # Far beyond what had been fetched by then.
            assert len(workers) >= 2 and all(worker.is_alive() for worker in workers)
            os.kill(os.getpid(), signal.SIGTERM)

    data = ms.dataset.GeneratorDataset(Ones(), ["x", "y"], num_parallel_workers=2)
    saver = jobs.callback(tmp_path, save_checkpoint_steps=1000)
    with pytest.raises(Preempted):
        jobs.tiny().train(1, data, callbacks=[jobs.Watch(signal_each), saver])
    assert jobs.names(tmp_path) == ["p-1_90.ckpt"]
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # MindSpore's would end this process with them.
    for worker in workers:
        worker.terminate()
        worker.join()


@forked
def test_workers_that_are_threads_do_not_take_sigterm_away(tmp_path):
    """Those of the training data start before step 1, those of the validation after step 10."""

    def data():
        options = dict(num_parallel_workers=2, python_multiprocessing=False, num_samples=10)
        return ms.dataset.GeneratorDataset(Ones(), ["x", "y"], **options)

    saver = jobs.callback(tmp_path, save_checkpoint_steps=100)
    callbacks = [jobs.signal_at(13, signal.SIGTERM), saver]
    with pytest.raises(Preempted):
        api.train_or_resume(jobs.tiny(), 2, data(), callbacks, valid_dataset=data())
    assert [checkpoint.step for checkpoint in checkpoints(tmp_path)] == [13]


@pytest.mark.parametrize("signalled", [True, False])
@forked
def test_data_that_fails_after_a_signal_does_not_cost_the_steps_done(tmp_path, signalled):
    fourth_step = threading.Event()

    class Rows:
        def __len__(self):
            return 10

        def __getitem__(self, index):
            if index >= 4:
                fourth_step.wait()
                raise OSError("the worker is gone")
            return np.ones((4, 4), np.float32), np.ones((4, 2), np.float32)

    def preempt(step):
        if step == 4:
            if signalled:
                os.kill(os.getpid(), signal.SIGTERM)
            fourth_step.set()

    data = ms.dataset.GeneratorDataset(Rows(), ["x", "y"], shuffle=False)
    saver = jobs.callback(tmp_path, save_checkpoint_steps=100)
    with pytest.raises(Preempted if signalled else RuntimeError):
        jobs.tiny().train(1, data, callbacks=[saver, jobs.Watch(preempt)])
    assert jobs.names(tmp_path) == ["p-1_4.ckpt"] * signalled
