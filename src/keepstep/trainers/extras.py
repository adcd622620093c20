"""What a trainer's objects hold beyond their state dicts, and when in a launch it is restored.

It is stored in the ranks' own state, so exports and ``load`` give the plain state dicts. A launch
calls ``before_load``, runs the start hooks, and calls ``begin``. A resume then calls ``finish``.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol

import torch

from keepstep._log import WarnOnce, warn_for_all
from keepstep.format.decode import members
from keepstep.objects.capture import items_of
from keepstep.snapshot.snapshot import EncodedState
from keepstep.torch import dtensor, private
from keepstep.torch.state.kinds import unwrapped
from keepstep.torch.state.objects import State, addresses_of
from keepstep.torch.state.small_state import TrainFlags
from keepstep.trainers import outside, pruning
from keepstep.trainers.attributes import PlainValues, TrainerAttributes, plain_values, watched_in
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
        self._keys: set[str] = set()
        self._warn_once = WarnOnce(warn_for_all)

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

    def prune(self) -> None:
        """Give the model the masks that it had, so that it fits the checkpoint."""
        pruning.restore(self._model(), self._read("pruned", of_rank_zero=True))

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
        self.weights.keep_new_copies()
        self.weights.saved.update(self._read("copies"))
        if elsewhere := elsewhere | self.weights.addresses():
            self._attributes.begin(elsewhere)
        self._flags = TrainFlags({"model": model} if "model" in self.late else {})
        self._outside_flags = TrainFlags(self.weights.modules)
        self._keys, self._outlines = set(model.state_dict()), {}

    # Hooks that a resume runs again

    def plain_values(self) -> PlainValues:
        return plain_values(self._objects(), self._kinds)

    def before_hook(self, label: str) -> None:
        """Give a hook the plain attributes that it saw the first time, and remember them."""
        objects = self._objects()
        for name, values in self._saved_marks.pop(label, {}).items():
            if name in objects:
                vars(unwrapped(objects[name])).update(copy.deepcopy(values))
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
        self.prune()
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
        if self._has_grown(shared, pruned) or pruned:
            self.late.add("model")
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

    def _has_grown(self, shared: EncodedState, pruned: dict[str, Any]) -> bool:
        """Warn if the model has entries that no resume would build."""
        gained = (members(shared.objects["model"].tree) or {}).keys() - self._keys
        gained -= {key + suffix for key in pruned for suffix in ("", *pruning.SUFFIXES)}
        if gained and not self._adapts_on_load(min(gained)):
            self._warn_once(
                f"the model has gained entries since training began ({min(gained)}), so a resume "
                "will find that the checkpoint does not fit. Build them in the model's "
                "constructor, or in a hook that runs once before the first epoch"
            )
        return bool(gained)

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
