"""Lets Accelerate shard on the CPU, where by itself it falls back to DDP."""

from contextlib import ExitStack, contextmanager
from unittest import mock

from accelerate import Accelerator
from accelerate.state import AcceleratorState
from accelerate.utils import DistributedType


@contextmanager
def accelerate_as_on_gpus():
    """Accelerate takes its FSDP plugin, and tensor parallelism, only where it has found GPUs."""
    make_state = AcceleratorState.__init__

    def with_plugin(state, *args, fsdp_plugin=None, **kwargs):
        make_state(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, fsdp_plugin

    with ExitStack() as patches:
        patches.enter_context(mock.patch.object(AcceleratorState, "__init__", with_plugin))
        patches.enter_context(mock.patch.object(Accelerator, "multi_device", True))
        yield
