"""The strategies of Accelerate and Fabric that ``Run`` refuses."""

from contextlib import contextmanager

from tests.support.internals.patching import setting


@contextmanager
def with_unchecked_strategies():
    """Accept those that need a GPU, so that a machine with one can check them."""
    from keepstep.torch.stacks import expand

    with setting(expand, "_OF_ACCELERATE", ()), setting(expand, "_OF_FABRIC", ()):
        yield
