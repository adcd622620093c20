import os
import threading

import pytest
import torch

from keepstep.torch import load, save


@pytest.mark.parametrize("can_start", [True, False])
def test_a_copy_that_threads_share_has_every_element(tmp_path, monkeypatch, can_start):
    started, start = [], threading.Thread.start

    def starting(thread):
        if thread.name.startswith("keepstep-copy"):
            started.append(thread)
            if not can_start:
                raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(3), raising=False)
    monkeypatch.setattr(threading.Thread, "start", starting)
    tensors = {
        "transposed": torch.rand(3001, 3000).T,
        "trained": torch.rand(5 << 20, requires_grad=True),
        "one row": torch.rand(1, 9 << 20),
    }
    save(tmp_path, dict(tensors=tensors))
    loaded = load(tmp_path)["tensors"]
    assert started and all(torch.equal(loaded[name], tensors[name]) for name in tensors)
