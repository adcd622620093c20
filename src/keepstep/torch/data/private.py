"""The private names of Accelerate, Fabric, torchdata and ``datasets`` that loaders rely on.

None of these libraries is imported here: an object of theirs shows that the script has done so.
"""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Iterator
from typing import Any

FABRIC_BASE, FABRIC_COUNT = "_dataloader", "_num_iter_calls"
STREAMS = "datasets.iterable_dataset"
SHUFFLE = "BufferShuffledExamplesIterable"
_MANY = "ex_iterables"


def iterates_in(value: Any) -> str:
    """Return the name of the module that defines how ``value`` is iterated."""
    return str(getattr(getattr(type(value), "__iter__", None), "__module__", ""))


def is_dispatcher(loader: Any) -> bool:
    return hasattr(type(loader), "_fetch_batches")


def drops_last(loader: Any) -> bool:
    return bool(loader._drop_last)


def is_torchdata(loader: Any) -> bool:
    return iterates_in(loader).startswith("torchdata.stateful_dataloader")


def has_unused_iterator(loader: Any) -> bool:
    """Return whether torchdata's loader has begun its next pass, only to tell its state."""
    return bool(getattr(loader, "_initial_iter_for_state_dict", False))


def take_unused_iterator(loader: Any) -> Any:
    """Return that pass's iterator. The loader keeps it alive, and will not give it out."""
    loader._initial_iter_for_state_dict = False
    return loader._iterator


def drop_unused_iterator(loader: Any) -> None:
    loader._initial_iter_for_state_dict = False
    if not loader.persistent_workers:
        loader._iterator = None


def stream_class(name: str) -> Any:
    return getattr(sys.modules[STREAMS], name)


def last_stage(stream: Any) -> Any:
    """Return the stage that a stream's samples come out of. Each stage holds those before it."""
    return stream._ex_iterable


def has_loaded_place(stream: Any) -> bool:
    """Return whether a stream has been told to start elsewhere than at its beginning."""
    if (loaded := stream._starting_state_dict) is None:
        return False
    fresh = with_stages(stream, copied_stages(last_stage(stream), lambda stage: None), stream.epoch)
    fresh._prepare_ex_iterable_for_iteration()
    return bool(loaded["epoch"] == stream.epoch and loaded != fresh.state_dict())


def with_stages(stream: Any, last: Any, epoch: int) -> Any:
    """Return a copy of ``stream``. One from ``copy.copy`` would share its attributes."""
    made = object.__new__(type(stream))
    vars(made).update(vars(stream), _ex_iterable=last, _epoch=epoch, _starting_state_dict=None)
    return made


def stages_before(stage: Any) -> list[Any]:
    return [stage.ex_iterable] if hasattr(stage, "ex_iterable") else vars(stage).get(_MANY, [])


def all_stages(stage: Any) -> Iterator[Any]:
    yield stage
    for each in stages_before(stage):
        yield from all_stages(each)


def copied_stages(stage: Any, adapt: Callable[[Any], None]) -> Any:
    """Return a copy of ``stage`` and of those before it, and call ``adapt`` on each new one."""
    made, before = copy.copy(stage), [copied_stages(x, adapt) for x in stages_before(stage)]
    if hasattr(made, "ex_iterable"):
        made.ex_iterable = before[0]
    elif before:
        setattr(made, _MANY, before)
    adapt(made)
    return made


class Stage:
    """The private part of a stage's interface, for a class that is mixed into a stage's."""

    ex_iterable: Any
    _state_dict: Any

    @property
    def place(self) -> dict[str, Any]:
        """The live state, which later stages refer to. Loading one fills it in place."""
        found: dict[str, Any] = self._state_dict or self._init_state_dict()
        return found

    def first_place(self) -> dict[str, Any]:
        raise NotImplementedError

    def tables(self) -> Iterator[Any]:
        raise NotImplementedError

    def load_state_dict(self, state: Any) -> Any:
        return stream_class("_BaseExamplesIterable").load_state_dict(self, state)

    def _init_state_dict(self) -> dict[str, Any]:
        self.ex_iterable._init_state_dict()
        self._state_dict = place = self.first_place()
        return place

    def _iter_arrow(self) -> Iterator[Any]:
        return self.tables()
