"""A scheduler's signal reaches the processes that make the batches, too."""

import multiprocessing
import os
import signal
import threading

import numpy as np
import pytest

from keepstep import Preempted, checkpoints
from tests.support.mindspore_server import JOBS, Lazy, forked

jobs, ms = Lazy(JOBS), Lazy("mindspore")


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
        jobs.model().train(1, data, callbacks=[jobs.Watch(preempt), saver])
    assert len(groups["data"]) >= 2 and os.getpgrp() not in groups["data"] and not groups["left"]
    assert [checkpoint.step for checkpoint in checkpoints(tmp_path)] == [3]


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
        jobs.model().train(1, data, callbacks=[saver, jobs.Watch(preempt)])
    assert jobs.names(tmp_path) == ["p-1_4.ckpt"] * signalled
