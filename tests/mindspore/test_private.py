"""If one of these fails, MindSpore has moved a name: mend ``keepstep/mindspore/private.py``."""

import inspect

import pytest

from tests.support.mindspore_server import JOBS, Lazy, forked

private, jobs, ms = Lazy("keepstep.mindspore.private"), Lazy(JOBS), Lazy("mindspore")


@forked
def test_the_private_names_still_do_what_is_needed_of_them(tmp_path):
    network = jobs.model().train_network
    assert list(private.entries(network, True, None)) == [p.name for p in network.get_parameters()]
    assert list(private.entries(network, True, lambda name: name == "0.bias")) == ["0.bias"]
    assert private.tensor_of(b"\x80\x3f", (1,), ms.bfloat16).get_bytes() == b"\x80\x3f"
    assert not private.is_compiled(network)
    with private.channel_operators_from(lambda keep_prob: lambda x: (keep_prob, None)):
        assert ms.ops.dropout2d(None, 0.25) == ms.ops.dropout3d(None, 0.25) == 0.75
    assert hasattr(ms.Tensor, "flush_from_cache")
    breakpoints = inspect.getsource(inspect.getmodule(ms.Model))
    assert "obj._directory, obj._exception_prefix" in breakpoints
    with pytest.raises(ValueError, match="needs several workers"):
        saver = jobs.callback(tmp_path, remove_redundancy=True)
        jobs.model().train(1, jobs.dataset(), callbacks=saver)
