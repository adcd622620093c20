"""Finding the values that start hooks compute from the weights.

On a resume those hooks see the restored weights, so what they computed the first time is saved.
"""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from keepstep.objects.attributes import MAX_VALUES
from keepstep.objects.capture import SEQUENCES, items_of
from keepstep.torch.dtensor import local
from keepstep.torch.stacks.private import zero
from keepstep.torch.state.tensors import is_dense
from keepstep.trainers.kinds import TrainerKinds

_TO_PYTHON = {
    *("item", "tolist", "numpy"),
    *("__array__", "__float__", "__int__", "__index__", "__bool__"),
}
_FROM_PYTHON = {"tensor", "as_tensor", "full"}
_CLOCKS = (time.time, time.monotonic, time.perf_counter)


class WeightReads(TorchFunctionMode):
    """While it is entered, follows the weights through torch's operations.

    A number that leaves torch cannot be followed. So whatever the reading code's objects are given
    from then on counts as computed from it.
    """

    def __init__(self, model: torch.nn.Module, kinds: TrainerKinds) -> None:
        super().__init__()
        self._model, self._kinds = model, kinds
        self._storages: WeakSet[Any] = WeakSet()
        self._readers: dict[int, tuple[Any, dict[str, list[Any]]]] = {}
        """Each object of code that has read a number, with its attributes' values until then."""
        self._has_read_integers = False
        self._began = [clock() for clock in _CLOCKS]

    def __enter__(self) -> Any:
        self._mark([*self._model.parameters(), *self._model.buffers()])
        return super().__enter__()  # type: ignore[no-untyped-call]

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        if not torch.compiler.is_compiling():
            self._follow(getattr(function, "__name__", ""), [args, kwargs], result)
        return result

    def is_derived(self, tensor: Any) -> bool:
        if isinstance(tensor, torch.nn.Parameter) and zero.is_partitioned(tensor):
            return True  # ZeRO gives it new storage each time that it is gathered.
        return is_dense(held := local(tensor)) and held.untyped_storage() in self._storages

    def attributes(self, owners: Iterable[Any], others: Callable[[Any], bool]) -> list[Any]:
        """Return the owner and the name of each attribute with such a value, but for ``others``."""
        return [
            (owner, name)
            for owner in owners
            for name, value in self._kinds.watched_attributes(owner).items()
            if any(self.is_derived(x) and not others(x) for x in _leaves(value))
            or self._follows_a_read(owner, name, value)
        ]

    def _follows_a_read(self, owner: Any, name: str, value: Any) -> bool:
        if id(owner) not in self._readers:
            return False
        now, before = list(_leaves(value)), self._readers[id(owner)][1].get(name, [])
        if list(map(id, now)) == list(map(id, before)) or any(map(self._is_of_launch, now)):
            return False
        if isinstance(value, int | str):  # Such as a limit on the steps, which may be raised.
            return self._has_read_integers
        return all(self._kinds.is_atom(x) or isinstance(x, np.ndarray) for x in now)

    def _is_of_launch(self, value: Any) -> bool:
        """Return whether a value is a path or a clock's reading, which each launch makes anew."""
        if isinstance(value, float):
            return any(at <= value <= now() for at, now in zip(self._began, _CLOCKS, strict=True))
        return isinstance(value, os.PathLike) or (isinstance(value, str) and os.sep in value)

    def _follow(self, name: str, arguments: list[Any], result: Any) -> None:
        if name in _FROM_PYTHON and self._readers:
            return self._mark(result)
        is_form = name.endswith("_like") or name.startswith("new_")
        if is_form or not any(map(self.is_derived, _leaves(arguments, depth=4))):
            return None
        if name not in _TO_PYTHON:
            return self._mark(arguments[0][0] if name == "__setitem__" else result)
        self._has_read_integers |= not arguments[0][0].is_floating_point() or name == "__int__"
        for reader in self._in_calling_code():
            if id(reader) not in self._readers:
                found = self._kinds.watched_attributes(reader).items()
                self._readers[id(reader)] = reader, {n: list(_leaves(x)) for n, x in found}
        return None

    def _mark(self, value: Any) -> None:
        held = filter(is_dense, map(local, _leaves(value)))
        self._storages.update(tensor.untyped_storage() for tensor in held)

    def _in_calling_code(self) -> Iterator[Any]:
        """Yield ``self`` and the model, of each of the script's functions on the stack."""
        frame: FrameType | None = sys._getframe()
        while frame is not None:
            package = frame.f_globals.get("__name__", "").partition(".")[0]
            if package in self._kinds.packages:  # It has called the hook.
                return
            if package not in ("keepstep", "torch"):
                yield from (x for n, x in frame.f_locals.items() if n == "self" or x is self._model)
            frame = frame.f_back


def _leaves(value: Any, depth: int = 3) -> Iterator[Any]:
    if depth and isinstance(value, (dict, *SEQUENCES)) and len(value) <= MAX_VALUES:
        for _, member in items_of(value):
            yield from _leaves(member, depth - 1)
    else:
        yield value
