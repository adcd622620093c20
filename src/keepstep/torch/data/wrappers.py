"""What keepstep knows of the loaders that Accelerate and Lightning Fabric wrap a DataLoader in.

Their own ``__iter__`` always runs, with a stand-in for the DataLoader. So they move the batches,
synchronise random states and tell of their last batch just as they do without keepstep.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from keepstep.torch.data import private

_MISSING = object()


class Wrapper:
    """Fabric's wrapper, which counts a pass as it begins, and reads nothing ahead."""

    base_name = private.FABRIC_BASE
    count_name = private.FABRIC_COUNT
    """The attribute with the number of the next pass, which the sampler gets as its epoch."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        self.base = vars(loader)[self.base_name]
        self.draws_a_batch = 1
        self.reads_ahead = 0
        """The most draws from ``base`` that are ever made ahead of their use."""
        self.skips = 0
        """The batches that it drops at the start of a pass."""
        self.padding: list[Any] | None = None
        """The samples from the start of the pass that its last batch may be filled up with."""

    @property
    def count(self) -> int:
        return int(getattr(self.loader, self.count_name))

    @count.setter
    def count(self, value: int) -> None:
        setattr(self.loader, self.count_name, value)

    @property
    def has_ended(self) -> bool | None:
        """Whether it has yielded its last batch, or None if only ``base`` can tell."""
        return None

    def set_epoch(self, epoch: int) -> None:
        """Tell the samplers what the start of a pass tells them."""
        inner = getattr(self.base.batch_sampler, "sampler", None)
        for sampler in {id(each): each for each in (self.base.sampler, inner)}.values():
            if callable(method := getattr(sampler, "set_epoch", None)):
                method(epoch)

    @contextmanager
    def drawing_from(self, begin: Callable[[], Iterator[Any]], resumed: bool) -> Iterator[None]:
        """Have the wrapper iterate ``begin()`` in place of its DataLoader, within the block."""
        own, changes = vars(self.loader), self._changes(resumed)
        changes[self.base_name] = StandIn(self.base, begin)
        earlier = {name: own.get(name, _MISSING) for name in changes}
        own.update(changes)
        try:
            yield
        finally:
            own.update(earlier)
            for name in [name for name in earlier if earlier[name] is _MISSING]:
                del own[name]

    def _changes(self, resumed: bool) -> dict[str, Any]:
        return {}


class AccelerateWrapper(Wrapper):
    """Accelerate's wrapper, which counts a pass as it ends, and reads one batch ahead."""

    base_name = "base_dataloader"
    count_name = "iteration"

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        self.dispatches = private.is_dispatcher(loader)
        """Whether rank 0 reads for all ranks."""
        if self.dispatches and not (loader.split_batches or vars(loader).get("submesh_tp")):
            self.draws_a_batch = loader.state.num_processes
        self.reads_ahead, self.skips = 2 * self.draws_a_batch, loader.skip_batches
        self._slice: Any = vars(loader).get("slice_fn")
        self._pads = self.dispatches and loader.state.num_processes > 1
        self._has_sliced = False

    @property
    def has_ended(self) -> bool:
        return bool(self.loader.end_of_dataloader)

    def set_epoch(self, epoch: int) -> None:
        self.loader.set_epoch(epoch)

    def _changes(self, resumed: bool) -> dict[str, Any]:
        changes: dict[str, Any] = {"slice_fn": self._sliced} if self._pads else {}
        if resumed:  # The launch that began the pass has done all this.
            changes.update(rng_types=None, skip_batches=0, set_epoch=lambda epoch: None)
        return changes

    def _sliced(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        """Keep or replace the first slice of a pass, with which the last batch is padded."""
        part = self._slice(batch, *args, **kwargs)
        is_first, self._has_sliced = not self._has_sliced, True
        if not is_first or private.drops_last(self.loader):
            return part
        each_tensor = sys.modules["accelerate.utils"].recursively_apply
        if self.padding is None:
            self.padding = kept = []
            each_tensor(lambda tensor: kept.append(tensor.detach().clone()), part)
            return part
        saved = iter(self.padding)
        return each_tensor(lambda tensor: next(saved).to(tensor.device), part)


def wrapper_class(value: Any) -> type[Wrapper] | None:
    """Return the class that describes ``value``, if it is the loader of one of these frameworks."""
    module = private.iterates_in(value)
    kind: type[Wrapper]
    if module == "accelerate.data_loader":
        kind = AccelerateWrapper
    elif module in ("lightning.fabric.wrappers", "lightning_fabric.wrappers"):
        kind = Wrapper
    else:
        return None
    return kind if {kind.base_name, kind.count_name} <= vars(value).keys() else None


def unwrapped(loader: Any) -> Any:
    kind = wrapper_class(loader)
    return loader if kind is None else vars(loader)[kind.base_name]


class StandIn:
    """Looks like a DataLoader to a framework, but its passes come from ``begin``."""

    def __init__(self, loader: Any, begin: Callable[[], Iterator[Any]]) -> None:
        self.__loader, self.__begin = loader, begin

    def __getattr__(self, name: str) -> Any:
        if name == "state_dict":  # Asked for its state, torchdata's loader would begin a pass.
            raise AttributeError(name)
        return getattr(self.__loader, name)

    def __iter__(self) -> Iterator[Any]:
        return self.__begin()

    def __len__(self) -> int:
        return len(self.__loader)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Accelerate's wrapper reports this class, so that it passes for a DataLoader."""
        return type(self.__loader)
