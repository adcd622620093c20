"""Telling cheaply what the current step has changed, for a loop that saves or breaks early.

``TorchActivity`` tells whether the step has done any work. ``TorchStepStart`` keeps enough of the
step's start to take a checkpoint as of that moment.
"""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch.nn.parameter import is_lazy
from torch.optim.lr_scheduler import LRScheduler

from keepstep.errors import UnstorableError
from keepstep.loop.steps import Place, StepActivity, StepStart
from keepstep.loop.vars import scalars_in
from keepstep.objects.plain import own_state
from keepstep.objects.rng import RngSet
from keepstep.torch.private import version_of
from keepstep.torch.state.checks import OptimizerWatch
from keepstep.torch.state.gradients import optimizers_in
from keepstep.torch.state.kinds import KINDS
from keepstep.torch.state.objects import State, content_hash, kind_of, state_dict_has_effects
from keepstep.torch.state.optimizers import parameters_of

_MOST_WATCHED = 4
_FOLLOWED = ("module", "optimizer", "generator")
_SAMPLED = 2


class TorchActivity(StepActivity):
    """Detects a step's work from optimizer updates, new gradients and in-place writes.

    What it learns of whole steps is saved, so that each launch judges a step alike.
    """

    def __init__(self, state: State, watch: OptimizerWatch, saved: Any) -> None:
        self._state, self._watch = state, watch
        optimizers = list(optimizers_in(state).values())
        self._has_optimizers = bool(optimizers)
        modules = (each for each in state.values() if isinstance(each, torch.nn.Module))
        owners = [*map(parameters_of, optimizers)] or [each.parameters() for each in modules]
        trained = ([p for p in owned if p.requires_grad][-1:] for owned in owners)
        self._trained = [p for last in trained for p in last][:_MOST_WATCHED]
        bare = (each for each in state.values() if isinstance(each, torch.Tensor))
        self._written = versioned([*([] if optimizers else self._trained), *bare])[:_MOST_WATCHED]
        self._at_start: list[Any] = []
        self._gradients: list[object] = []
        self._first_hash: str | None = None
        self._steps_show: bool | None = saved[0]
        """Whether each whole step has changed the signs. None before the first step."""
        self._fewest_updates: int | None = saved[1]

    def export(self) -> tuple[bool | None, int | None]:
        return self._steps_show, self._fewest_updates

    def carried_gradients(self) -> dict[str, list[int]]:
        return self._watch.gradients.carried()

    def expect_gradients(self, carried: Mapping[str, Sequence[int]]) -> None:
        self._watch.gradients.expect(carried)

    def watching(self, current_step: Callable[[], int]) -> AbstractContextManager[None]:
        return self._watch.gradients.watching(current_step)

    def begin_loop(self, may_ask: bool) -> None:
        self._at_start, self._gradients = self._signs()
        self._watch.gradients.begin_loop()
        if may_ask and self._steps_show is None:
            self._first_hash = self._hash(with_modules=not self._has_optimizers)

    def end_step(self) -> None:
        """Note a completed step. This is the hot path."""
        before = self._at_start
        now, self._gradients = self._signs()
        self._at_start, updates = now, now[0] - before[0]
        self._steps_show = self._steps_show is not False and before != now
        if self._fewest_updates is None or updates < self._fewest_updates:
            self._fewest_updates = updates

    def lacks_updates(self) -> bool:
        updates = self._watch.updates - self._at_start[0]
        return updates < (self._fewest_updates or 0) and self.has_worked(is_idle=True)

    def has_worked(self, is_idle: bool = False) -> bool:
        """Return whether the step has done work. In doubt it has, unless ``is_idle``."""
        pairs = zip(self._signs()[0], self._at_start, strict=True)
        if any(sign not in (old, None) for sign, old in pairs):
            return True
        if is_idle or self._steps_show is not None:
            return not (is_idle or self._steps_show)
        return self._first_hash is None or self._first_hash != self._hash(not self._has_optimizers)

    def same_weights(self) -> Callable[[], bool]:
        """Return a test of whether the weights have had no update since this call."""
        if self._has_optimizers:
            updates = self._watch.updates
            return lambda: self._watch.updates == updates
        weights = self._hash(with_modules=True, with_objects=False)
        return lambda: self._hash(with_modules=True, with_objects=False) == weights

    def _signs(self) -> tuple[list[Any], list[object]]:
        """Return values that change with an update, a backward pass or an in-place write.

        A gradient is identified by the id of a weak reference, which the second list keeps alive. A
        cleared gradient is None.
        """
        signs: list[Any] = [self._watch.updates]
        references: list[object] = []
        for parameter in self._trained:
            if (gradient := parameter.grad) is None:
                signs.append(None)
            else:
                references.append(reference := weakref.ref(gradient))
                signs.append((id(reference), version_of(gradient)))
        for tensor in self._written:
            signs.append(version_of(tensor))
        return signs, references

    def _hash(self, with_modules: bool, with_objects: bool = True) -> str | None:
        kinds = {"tensor", *["module"] * with_modules, *["object"] * with_objects}
        chosen = (
            x for x in self._state.values() if kind_of(x) in kinds and not state_dict_has_effects(x)
        )
        with suppress(UnstorableError):  # A DTensor cannot be hashed.
            return content_hash(
                [x if kind_of(x) == "tensor" else own_state(x, KINDS) for x in chosen]
            )
        return None


def versioned(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Return the tensors that have a version counter."""
    return [tensor for tensor in tensors if not (is_lazy(tensor) or tensor.is_inference())]


class _Small(NamedTuple):
    """What ``TorchStepStart`` keeps of a step's start."""

    variables: dict[Any, Any]
    groups: list[dict[str, Any]]
    versions: list[Hashable] | None
    """Values that change with the rest of the state. None if some object's changes do not show."""
    samples: list[torch.Tensor]


class TorchStepStart(StepStart):
    """Also keeps ``run.vars`` and the optimizers' settings from the start of the step.

    The rest of the state is too large to keep. Version counters and a few samples show whether it
    has changed.
    """

    def __init__(self, state: State, variables: dict[Any, Any], rng: RngSet) -> None:
        super().__init__(rng)
        self._state, self._variables = state, variables
        self._small: _Small | None = None

    def forget(self) -> None:
        super().forget()
        self._small = None

    def keep(self, place: Callable[[], Place], in_full: bool) -> None:
        super().keep(place, in_full)
        if in_full and self.rng is not None:
            variables, groups = dict(self._variables), list(map(scalars_in, self._groups()))
            samples = [each.detach().clone() for each in self._sampled]
            self._small = _Small(variables, groups, self._versions(variables), samples)

    def can_rewind(self) -> bool:
        if (small := self._small) is None or small.versions is None:
            return False
        samples = [each.detach() for each in self._sampled]
        is_swapped = content_hash(small.samples) != content_hash(samples)
        return not is_swapped and small.versions == self._versions(small.variables)

    @contextmanager
    def rewound(self) -> Iterator[None]:
        assert self._small is not None
        variables, groups = dict(self._variables), list(map(dict, self._groups()))
        with super().rewound():
            try:
                self._set(self._small.variables, self._small.groups)
                yield
            finally:
                self._set(variables, groups)

    def _set(self, variables: dict[Any, Any], groups: list[dict[str, Any]]) -> None:
        self._variables.clear()
        self._variables.update(variables)
        for group, values in zip(self._groups(), groups, strict=True):
            group.update(values)

    def _groups(self) -> list[dict[str, Any]]:
        return [group for each in self._optimizers for group in each.param_groups]

    def _versions(self, variables: dict[Any, Any]) -> list[Hashable] | None:
        versions: list[Hashable] = [len(self._groups()), *map(version_of, self._watched)]
        scalars = scalars_in(variables)
        others = (value for name, value in variables.items() if name not in scalars)
        for value in (*self._state.values(), *others):
            if isinstance(value, torch.Tensor) and not value.is_inference():
                versions.append(version_of(value))
            elif isinstance(value, list | deque):
                versions.append((len(value), id(value[-1]) if value else 0))
            elif isinstance(value, LRScheduler):
                versions.append(getattr(value, "last_epoch", None))
            elif not isinstance(value, torch.amp.GradScaler) and kind_of(value) not in _FOLLOWED:
                return None
        return versions

    @cached_property
    def _optimizers(self) -> list[torch.optim.Optimizer]:
        return list(optimizers_in(self._state).values())

    @cached_property
    def _watched(self) -> list[torch.Tensor]:
        return [*self._sampled, *versioned(b for each in self._modules() for b in each.buffers())]

    @cached_property
    def _sampled(self) -> list[torch.Tensor]:
        """Small parameters to compare by value, as a swap through ``.data`` shows only there."""

        def smallest(module: torch.nn.Module) -> list[torch.Tensor]:
            found = versioned(module.parameters())
            return sorted(found, key=lambda p: (not p.requires_grad, p.numel()))[:_SAMPLED]

        return [parameter for module in self._modules() for parameter in smallest(module)]

    def _modules(self) -> Iterable[torch.nn.Module]:
        return (each for each in self._state.values() if isinstance(each, torch.nn.Module))
