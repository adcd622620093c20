"""Telling the script's own attributes from the bookkeeping of a trainer framework."""

from __future__ import annotations

import dis
import inspect
from collections.abc import Collection, Iterator
from functools import cache
from itertools import pairwise
from typing import Any

from torch.nn import Module
from torch.utils.data import DataLoader, Dataset, Sampler

from keepstep.torch.state.kinds import TorchKinds
from keepstep.trainers.entries import Entries

_LIGHTNING = ("Trainer", "Logger", "Strategy", "Profiler", "LightningOptimizer")
_HANDLES = {
    "lightning": _LIGHTNING,
    "lightning_fabric": _LIGHTNING,
    "pytorch_lightning": _LIGHTNING,
    "transformers": (
        *("Trainer", "TrainerState", "TrainerControl", "TrainingArguments", "CallbackHandler"),
        *("PreTrainedTokenizerBase", "ProcessorMixin"),
    ),
    "accelerate": ("Accelerator", "AcceleratedOptimizer"),
    "datasets": ("Dataset", "DatasetDict", "IterableDataset", "IterableDatasetDict"),
    "torch": ("SummaryWriter", "RemovableHandle"),
    "tqdm": ("tqdm",),
    "rich": ("Progress", "Console"),
}
"""By package, the classes whose objects each launch makes for itself."""
_SET_FROM_OUTSIDE = {"_output_capturing_hooks_installed"}
"""Transformers sets this on a model, beside hooks that no checkpoint holds."""
_OF_MODELS = (
    "transformers.models.",
    "transformers.configuration_utils",
    "transformers.generation.configuration_utils",
)
"""What changes in a model's layers, such as rotary frequencies, or in its configs is training's."""


class TrainerKinds(TorchKinds):
    """Leaves out the attributes that a framework's classes assign, and its loggers and bars.

    The attributes that a script adds in a subclass are watched. Datasets and samplers are not, as
    they are saved with their loaders.
    """

    def __init__(self, packages: tuple[str, ...]) -> None:
        """``packages`` are those of the framework."""
        super().__init__()
        self.of_model: Collection[int] = ()
        """The ids of the model's modules."""
        self.handles: set[str] = set()
        """The names of the attributes that have held a logger, a bar, a loader or the like."""
        self.packages = packages

    def is_frameworks(self, value: Any) -> bool:
        """Return whether the class of an object, or the function, is the framework's own."""
        return _is_in(value if inspect.isroutine(value) else type(value), self.packages)

    def is_code(self, value: Any) -> bool:
        return _is_handle(value.__class__) or super().is_code(value)

    def has_only_attributes(self, value: Any) -> bool:
        """Allow the quick comparison only for layers: others hold objects whose ``==`` may fail."""
        is_layer = isinstance(value, Module) and not hasattr(type(value), "training_step")
        return is_layer and super().has_only_attributes(value)

    def children(self, value: Any) -> dict[str, Any]:
        found = super().children(value)
        if id(value) in self.of_model:
            return found
        return {name: child for name, child in found.items() if id(child) not in self.of_model}

    def set_attribute(self, owner: Any, name: str, value: Any) -> None:
        if isinstance(owner, Entries):
            return owner.set(name, value)
        return super().set_attribute(owner, name, value)

    def delete_attribute(self, owner: Any, name: str) -> None:
        if isinstance(owner, Entries):
            return owner.delete(name)
        return super().delete_attribute(owner, name)

    def watched_attributes(self, value: Any) -> dict[str, Any]:
        if isinstance(value, Entries):
            return vars(value)
        own = _bookkeeping(value.__class__, self.packages)
        if "torchmetrics" in self.packages and isinstance(value, Module):
            own = own.union(vars(value).get("_defaults") or ())  # These totals are saved already.
        found = {n: x for n, x in super().watched_attributes(value).items() if n not in own}
        self.handles.update(name for name, x in found.items() if _is_handle(x.__class__))
        return found


@cache
def _is_handle(kind: type) -> bool:
    return issubclass(kind, DataLoader | Dataset | Sampler) or any(
        base.__name__ in _HANDLES.get(base.__module__.partition(".")[0], ())
        for base in kind.__mro__
    )


def _is_in(code: Any, packages: tuple[str, ...]) -> bool:
    module = code.__module__ or ""
    return module.partition(".")[0] in packages and not module.startswith(_OF_MODELS)


@cache
def _bookkeeping(kind: type, packages: tuple[str, ...]) -> frozenset[str]:
    """Return the names that the framework assigns in a class's objects, and its methods' names."""
    names = set(_SET_FROM_OUTSIDE)
    for base in kind.__mro__:
        names.update(name for name, member in vars(base).items() if inspect.isfunction(member))
        names.update(_assigned_by(base) if _is_in(base, packages) else ())
    return frozenset(names)


@cache
def _assigned_by(kind: type) -> list[str]:
    return [
        store.argval
        for code in _code_of(kind)
        for load, store in pairwise(dis.get_instructions(code))
        if store.opname == "STORE_ATTR"
        # Python 3.13 loads two variables in one instruction.
        if (load.argval[-1] if type(load.argval) is tuple else load.argval) == "self"
    ]


def _code_of(kind: type) -> Iterator[Any]:
    for member in vars(kind).values():
        for function in (member.fget, member.fset) if isinstance(member, property) else (member,):
            if inspect.isfunction(function):
                yield getattr(inspect.unwrap(function), "__code__", function.__code__)
