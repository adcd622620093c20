"""What a trainer's objects hold beyond their state dicts, and when in a launch it is restored.

It is stored in the ranks' own state, so exports and ``load`` give the plain state dicts. A launch
calls ``before_load``, runs the start hooks, and calls ``begin``. A resume then calls ``finish``.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Protocol

import torch
from torch.optim import Optimizer

from keepstep._log import warn_for_all
from keepstep.errors import UnstorableError
from keepstep.format.decode import members
from keepstep.objects.capture import items_of
from keepstep.snapshot.snapshot import EncodedState
from keepstep.torch import dtensor, private
from keepstep.torch.state.kinds import unwrapped
from keepstep.torch.state.objects import State, addresses_of
from keepstep.torch.state.small_state import TrainFlags
from keepstep.trainers import outside, pruning
from keepstep.trainers.attributes import PlainValues, TrainerAttributes, plain_values, watched_in
from keepstep.trainers.derived import WeightReads
from keepstep.trainers.growth import Growth
from keepstep.trainers.kinds import TrainerKinds
from keepstep.trainers.late import Stashes, outline, state_if_built


class Reader(Protocol):
    """Reads what ``ExtraState.export`` gave under a key, on this rank or on rank 0.

    Tensors are sharded as their counterparts in ``like`` are.
    """

    def __call__(self, key: str, *, of_rank_zero: bool = False, like: Any = None) -> Any: ...


class ExtraState:
    """Saves attributes, weights outside the model and pruning masks, and knows what is built late.

    What the start hooks set counts as the script's settings, so a changed one takes effect.
    """

    def __init__(
        self,
        objects: Callable[[], State],
        packages: tuple[str, ...],
        read: Reader,
        warn_inexact: Callable[[str], None],
    ) -> None:
        """``objects`` returns the trainer's objects by name, and ``packages`` are its own."""
        self._objects, self._read, self._warn_inexact = objects, read, warn_inexact
        self._kinds = TrainerKinds(packages)
        self.late = set(read("late"))
        """The objects that do not fit a checkpoint until the start hooks have run."""
        self.marks: dict[str, PlainValues] = {}
        """For each hook that a resume runs again, the plain attributes from before it."""
        self.weights = outside.OutsideWeights(self._kinds)
        self._saved_marks: dict[str, PlainValues] = read("marks")
        self._outlines: dict[str, Any] = {}
        self._stashes = Stashes()
        self._attributes: TrainerAttributes | None = None
        self._flags = self._outside_flags = TrainFlags({})
        self._growth: Growth | None = None
        self._grown_by: dict[str, list[str]] = read("grown_by")
        """For each hook that a resume runs again, the parts that the model had gained before it."""
        self._reads: WeightReads | None = None
        self._has_warned = False

    # The start of a launch

    def before_load(self, state: State) -> None:
        """Note the objects as they are when a resume loads ``state``."""
        if not self._outlines:
            self._find_weights(TrainerAttributes(self._objects(), self._kinds, {}))
        self._outlines |= {name: outline(value) for name, value in state.items()}

    def first_load(self) -> AbstractContextManager[None]:
        trained = {name: saved.get("", ()) for name, saved in self._read("attributes").items()}
        return self._stashes.noting(self._objects(), trained)

    def further_load(self) -> AbstractContextManager[None]:
        return self._stashes.kept_empty(self._objects())

    @contextmanager
    def as_training(self) -> Iterator[None]:
        """Count the block's changes as training's: it precedes ``begin``, and a resume skips it."""
        self._attributes = TrainerAttributes(self._objects(), self._kinds, {})
        self._attributes.begin(self._in_state_dicts())
        yield
        self._attributes.export()

    def start_hook(self, name: str) -> AbstractContextManager[Any]:
        """Note what the block computes from the weights, if the script has a hook ``name``."""
        hooks = (getattr(each, name, None) for each in self._objects().values())
        if all(hook is None or self._kinds.is_frameworks(hook) for hook in hooks):
            return nullcontext()
        self._reads = self._reads or WeightReads(self._model(), self._kinds)
        return self._reads

    def reshape(self) -> None:
        """Give the model the parts and the masks that it had, so that it fits the checkpoint."""
        model = self._model()
        self._growth = self._growth or Growth(model, self._objects(), self._kinds)
        self._growth.restore(self._read("grown", of_rank_zero=True), _device_of(model))
        pruning.restore(model, self._read("pruned", of_rank_zero=True))

    def begin(self, state: State, is_resume: bool) -> None:
        """Watch for changes from here on. The start hooks have made ``state`` what it is now."""
        if not is_resume:
            self.late = {n for n, was in self._outlines.items() if outline(state.get(n)) != was}
        model, elsewhere = self._model(), self._in_state_dicts()
        if self._attributes is None:
            self._attributes = TrainerAttributes(self._objects(), self._kinds, self._stashes.names)
        else:
            self._attributes.begin(elsewhere)
        self._find_weights(self._attributes)
        reads, self._reads = self._reads, None
        self.weights.keep_new_copies(reads.is_derived if reads else lambda tensor: False)
        self.weights.saved.update(self._read("copies"))
        if elsewhere := elsewhere | self.weights.addresses():
            self._attributes.begin(elsewhere)
        if reads is not None:
            self._keep_derived(self._attributes, reads, elsewhere)
        self._flags = TrainFlags({"model": model} if "model" in self.late else {})
        self._outside_flags = TrainFlags(self.weights.modules)
        self._growth = self._growth or Growth(model, self._objects(), self._kinds)
        self._outlines = {}

    def _keep_derived(
        self, attributes: TrainerAttributes, reads: WeightReads, elsewhere: set[int]
    ) -> None:
        """Count the attributes that start hooks have computed from the weights as training's."""
        known, kinds = elsewhere | attributes.in_model(), self._kinds
        found = reads.attributes(
            (owner for _, owner in attributes.owners() if not isinstance(owner, Optimizer)),
            others=lambda tensor: addresses_of([tensor]) <= known,
        )
        values = [kinds.watched_attributes(owner)[name] for owner, name in found]
        for owner, name in found:
            kinds.set_attribute(owner, name, None)
        if found:
            attributes.begin(elsewhere)
        for (owner, name), value in zip(found, values, strict=True):
            kinds.set_attribute(owner, name, value)

    # Hooks that a resume runs again

    def plain_values(self) -> PlainValues:
        return plain_values(self._objects(), self._kinds)

    def before_hook(self, label: str) -> None:
        """Give a hook the plain attributes that it saw the first time, and remember them."""
        objects = self._objects()
        if self._growth is not None:
            if label in self._saved_marks and label in self._grown_by:
                self._growth.rewind(self._grown_by[label])
            self._grown_by[label] = self._growth.paths()
        for name, values in self._saved_marks.pop(label, {}).items():
            for key, value in copy.deepcopy(values).items() if name in objects else ():
                self._kinds.set_attribute(unwrapped(objects[name]), key, value)
        self.marks[label] = self.plain_values()

    def restore_early(self, name: str) -> None:
        """Restore one object's attributes before the start hooks, for its loaders to be made."""
        saved = self._saved_attributes()
        if name in saved:
            TrainerAttributes(self._objects(), self._kinds, {}).restore({name: saved[name]})

    # Restoring and saving

    def restore(self) -> None:
        assert self._attributes is not None
        self._attributes.restore(self._saved_attributes())
        for key, is_shared in (("weights", True), ("statistics", False)):
            saved = self._read(key, of_rank_zero=is_shared, like=self.weights.live())
            self.weights.restore(saved, self._warn_inexact)
        outside.restore_parameters(self._objects(), self._read("parameters"))
        self.reshape()
        self._flags.restore(self._read("flags"))
        self._outside_flags.restore(self._read("flags"))

    def finish(self, reload_if_changed: Callable[[], bool]) -> None:
        """Restore everything, once the hooks that a resume runs again have had their effects."""
        assert self._attributes is not None
        self.restore()
        with self.further_load():
            has_reloaded = reload_if_changed()
        if has_reloaded:  # The state dicts are rank 0's.
            self._attributes.begin(self._in_state_dicts() | self.weights.addresses())
            self.restore()
        self._attributes.warn_of_lost(self.weights.saved)
        self._saved_marks = {}

    def export(self, shared: EncodedState, is_gathered: bool) -> dict[str, Any]:
        """Return this rank's part. ``shared`` has the state dicts of the same checkpoint."""
        assert self._attributes is not None
        objects, model = self._objects(), self._model()
        attributes, weights = self._attributes.export(), self.weights.export()
        self._attributes.warn_of_lost(self.weights.saved)
        pruned = pruning.export(model)
        grown = self._export_growth(shared, pruned)
        self.late.update(["model"] * bool(pruned))
        # Another rank's tensors are sent to rank 0 by way of the CPU.
        is_moved = is_gathered and _device_of(model).type != "cpu"
        places = _tensor_places(attributes) if is_moved else ()
        return {
            "late": sorted(self.late),
            "attributes": attributes,
            "on_device": [holder[key].device.type != "cpu" for holder, key in places],
            "marks": {label: _changed(mark, attributes) for label, mark in self.marks.items()},
            "copies": sorted(weights),
            "weights": {} if is_gathered else weights,
            "statistics": self.weights.statistics(weights) if is_gathered else {},
            "pruned": {} if is_gathered else pruned,
            "grown": {} if is_gathered else grown,
            "grown_by": self._grown_by,
            "parameters": outside.export_parameters(objects, with_optimizer_state=is_gathered),
            "flags": self._flags.export() | self._outside_flags.export(),
        }

    def _model(self) -> torch.nn.Module:
        model: torch.nn.Module = unwrapped(self._objects()["model"])
        dtensor.reshard([model])  # After validation, FSDP2 leaves whole parameters in their place.
        return model

    def _saved_attributes(self) -> Any:
        saved, on_device = self._read("attributes"), self._read("on_device")
        places = list(_tensor_places(saved)) if on_device else []
        for (holder, key), was_there in zip(places, on_device, strict=True):
            if was_there:
                holder[key] = holder[key].to(_device_of(self._model()))
        return saved

    def _find_weights(self, attributes: TrainerAttributes) -> None:
        self.weights.find(attributes.owners(), self._model(), attributes.in_model())

    def _in_state_dicts(self) -> set[int]:
        """Return the addresses of the tensors in the callbacks' state dicts."""
        objects = watched_in(self._objects(), self._kinds)
        states = [state_if_built(x) for name, x in objects.items() if name.startswith("callback")]
        return addresses_of([part for _, part in outside.parts_of(states, depth=5)])

    def _export_growth(self, shared: EncodedState, pruned: dict[str, Any]) -> dict[str, Any]:
        """Describe what the model has gained. Warn if a resume could not build it."""
        assert self._growth is not None
        keys, built = dict.fromkeys(members(shared.objects["model"].tree) or ()), self._growth.keys
        if not keys.keys() <= built or len(keys) < len(built):  # The state dict may be edited.
            keys = dict.fromkeys(self._model().state_dict())
        for key in pruned:
            for suffix in pruning.SUFFIXES:
                keys.pop(key + suffix, None)
            keys[key] = None
        gained = keys.keys() - built
        try:
            grown = self._growth.export(keys)
        except UnstorableError as error:
            grown, first = {}, min(gained or self._growth.paths())
            is_known = self._has_warned or first in self._growth.modules
            if not (is_known or self._adapts_on_load(first)):
                self._has_warned = True
                warn_for_all(
                    f"the model has gained entries since training began ({first}), and a resume "
                    f"cannot build them: {str(error).partition('. Keep')[0]}. Build them in the "
                    "model's constructor, or in a hook that runs once before the first epoch"
                )
        if grown or gained:
            self.late.update(["model", "optimizer"] if grown else ["model"])
        return grown

    def _adapts_on_load(self, key: str) -> bool:
        model = self._model()
        hooks = (getattr(x, "on_load_checkpoint", None) for x in self._objects().values())
        return (
            any(hook is not None and not self._kinds.is_frameworks(hook) for hook in hooks)
            or type(model).load_state_dict is not torch.nn.Module.load_state_dict
            or any(
                private.resizes_on_load(x) for at, x in model.named_modules() if key.startswith(at)
            )
        )


def _changed(mark: PlainValues, attributes: dict[str, Any]) -> PlainValues:
    """Keep the values that training has changed: the others are the script's settings."""
    return {
        name: {key: value for key, value in mark[name].items() if key in saved.get("", ())}
        for name, saved in attributes.items()
        if name in mark
    }


def _device_of(model: torch.nn.Module) -> torch.device:
    return next((parameter.device for parameter in model.parameters()), torch.device("cpu"))


def _tensor_places(data: Any) -> Iterator[tuple[Any, Any]]:
    """Yield the container and the key of each tensor in captured data."""
    for key, member in items_of(data):
        if isinstance(member, torch.Tensor):
            yield data, key
        elif type(member) in (dict, list):
            yield from _tensor_places(member)
