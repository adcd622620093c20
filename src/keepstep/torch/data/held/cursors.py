"""All the loaders of a ``Run``: those that it holds, and those only given to ``run.batches``."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from types import GeneratorType
from typing import Any

from keepstep.loop.cursor import CursorRegistry, Saved
from keepstep.loop.loop import Loop
from keepstep.objects.kinds import is_stateful
from keepstep.objects.rng import RngSet
from keepstep.torch import private
from keepstep.torch.data.cursor import LoaderContext, describe
from keepstep.torch.data.held import hooks, script
from keepstep.torch.data.held.choice import is_wrapper, may_be_data, wrappers_around
from keepstep.torch.data.held.loader import HeldLoader, Holding
from keepstep.torch.data.held.passes import HeldIterator, Lane
from keepstep.torch.data.held.unheld import UnheldIterators
from keepstep.torch.data.limits import keeps_workers
from keepstep.torch.data.parts import is_torch_part
from keepstep.torch.data.registry import is_plain
from keepstep.torch.data.search import inner_loaders, is_loader
from keepstep.torch.data.workers import is_proxy_work
from keepstep.torch.data.wrapped import UnwrappingRegistry
from keepstep.torch.data.wrappers import wrapper_class

_TICKS_WITHOUT_LOADER = (
    "run.tick() marks steps inside run.epochs(), and their loop is not over a DataLoader in state, "
    "so a resume starts the interrupted epoch over. Loop over run.batches() instead, which takes "
    "any iterable, such as a range"
)


class RunCursors(CursorRegistry):
    """Leads each pass to the lane of a held loader, or else to the ``LoaderRegistry``.

    Beside the loaders in ``state``, it holds those with persistent workers: inside a wrapper, so
    that reading it again repeats what they drew, and those that the script iterates by itself.
    """

    _context: LoaderContext

    def __init__(
        self,
        context: LoaderContext,
        saved: Mapping[str, Any] | None,
        loaders: Mapping[str, Any],
        objects: Mapping[str, Any],
    ) -> None:
        """``loaders`` are those in the state, and ``objects`` is the rest of it."""
        super().__init__(context, RngSet())
        self._parts, self._drawing = context.parts, context.drawing
        self._lane_context = replace(context, watch=lambda batches, taken, length: batches)
        self._saved, self._given, self._objects = saved or {}, loaders, objects
        self._registry = self._active = UnwrappingRegistry(context, saved)
        self._active_lane: tuple[str, int] | None = None
        self._held: dict[str, HeldLoader] = {}
        self._current: Mapping[str, Saved] = {}
        """The states for the loaders that are not held yet."""
        self._thread = threading.get_ident()
        self._is_restored = False

    @contextmanager
    def watching(
        self, loop: Loop, keep_vars: Callable[[], Callable[[], None]], ticks: Saved | None
    ) -> Iterator[None]:
        """Hold the state's loaders and watch all others, for the length of the block."""
        with self._registry.watching(loop), hooks.routing(self):
            self._loop, observer = loop, self._registry.observer
            self._holding = Holding(
                self._lane_context, observer, loop, self._rewind, keep_vars, ticks
            )
            has_warned = bool(self._saved and self._saved["observed"].get("own_iterator"))
            self._unheld = UnheldIterators(loop, self._objects.values(), has_warned)
            for name, value in self._objects.items():
                self._parts.known.add(f"state[{name!r}]", value)
            if self._given:
                found = self._read_variables()
                given = {**self._given, **wrappers_around(self._given, found)}
                variables = {id(value): name for name, value in found.items()}
                named = self._parts.stored_name
                self._parts.add({named(n, variables.get(id(x))): x for n, x in given.items()})
                for name, loader in given.items():
                    for path, each in {"": loader, **inner_loaders(loader)}.items():
                        self._hold(name + path, each)
                        self._hold_twin(name + path, each)
            if not loop.replaying:
                self.reset()
            try:
                yield
                for held in self._held.values():
                    held.habits.note_end()
            finally:
                for held in self._held.values():
                    held.close()
                self._held, self._active = {}, self._registry
                self._context.twins.clear()

    def begin_training(self) -> None:
        """Watch the data in the script's variables, before the first epoch's code changes it."""
        found = self._read_variables().items()
        if not self._is_restored:
            self._parts.begin()
            self._holding.after_set_up = self._parts.snapshot()
        iterators = {id(value): name for name, value in found if hasattr(type(value), "__next__")}
        self._context.iterators.update(iterators)
        data = {name: value for name, value in found if may_be_data(value)}
        order = sorted(data, key=lambda name: not is_loader(data[name]))
        new = self._parts.add({name: data[name] for name in order}, may_be_renamed=True)
        for watcher in new if self._is_restored else ():
            if watcher.checkpoint is not None:
                watcher.go_to(watcher.checkpoint)
        if self._is_restored:
            self._registry.drop_first_passes(self._saved.get("begun", ()))

    def mark(self) -> Saved:
        """Return the state at the start of an epoch, for the code there that a resume replays."""
        held = {name: each.save(lasting=True) for name, each in self._held.items()}
        begun = self._registry.begun_elsewhere()
        return {"parts": self._parts.snapshot(), "held": held, "begun": begun}

    def rewind(self, marked: Saved) -> None:
        self._parts.go_to(marked["parts"])
        self._registry.drop_first_passes(marked.get("begun", ()))
        self._current = marked["held"]
        self._rewind(self._current)

    def reset(self) -> None:
        """Make the parts of the loaders, and the held loaders, what they are in the checkpoint."""
        self._is_restored = bool(self._saved)
        self._parts.reset()
        self._registry.drop_first_passes(self._saved.get("begun", ()))
        self._current = self._saved.get("held", {})
        self._rewind(self._current)

    def saved_objects(self) -> list[Any]:
        """Return the held loaders, and the script's iterators of them."""
        held = self._held.values()
        iterators = [each for loader in held for each in loader.iterators()]
        # What next() takes straight from a loader is in none of its passes.
        loaders = (x for each in held if not isinstance(x := each.loader(), Iterator))
        found = [*loaders, *iterators, *(x.original() for x in iterators)]
        return [each for each in found if each is not None]

    def iterator_for(self, loader: Any) -> Iterator[Any] | None:
        if threading.get_ident() != self._thread:
            return None
        held = self._holder_of(loader) or self._hold_for_its_workers(loader)
        return None if held is None or held.is_busy else held.iterate()

    def inner_iterator_for(self, loader: Any) -> Iterator[Any] | None:
        twin = self._context.twins.get(loader)
        return None if twin is None else self.iterator_for(twin)

    def made(self, iterator: Any, loader: Any) -> None:
        if not (self._drawing or is_proxy_work(private.dataset_of(iterator))):
            self._unheld.made(iterator, loader)

    def drawing(self, iterator: Any) -> None:
        if is_proxy_work(private.dataset_of(iterator)) or not private.is_loader_iterator(iterator):
            return
        if private.is_redirected(iterator) or threading.get_ident() != self._thread:
            return
        for held in self._held.values():
            if is_plain(loader := held.loader()) and private.RunningPass(iterator).is_over(loader):
                if not held.is_busy:
                    held.join(iterator)
                return
        if not self._drawing:
            self._unheld.drawing(iterator)

    def open(
        self, loader: Any, accumulate: int, seed: int | None, step: int, slot: int
    ) -> Iterator[Any]:
        self._choose(loader, None)
        return self._watched(self._active.open(loader, accumulate, seed, step, slot))

    def resume(
        self, loader: Any, accumulate: int, seed: int | None, place: Saved, slot: int
    ) -> Iterator[Any]:
        name, number = place.get("lane") or (None, 0)
        saved = self._saved if name is None else self._saved["held"][name]["lanes"][number]
        self._choose(loader, number)
        if not place["exhausted"]:
            self._rewind(place.get("inner", {}))
        carried = None if place["feed"] is None else saved["carried"][place["feed"]]
        batches = self._active.resume(loader, accumulate, seed, place, slot, carried=carried)
        return self._watched(batches)

    def pass_over(self, loader: Any, seed: int | None) -> None:
        if self._holder_of(loader) is None:
            self._registry.pass_over(loader, seed)

    @property
    def taken(self) -> int:
        return self._active.taken

    def gave_last_batch(self) -> bool | None:
        return self._active.gave_last_batch()

    def lost_a_worker(self, error: BaseException) -> bool:
        return self._active.lost_a_worker(error)

    def close(self) -> None:
        self._active.close()
        if isinstance(self._active, Lane):
            self._active.is_loops = False

    def place(self, *, left: bool = False) -> Saved | None:
        place = self._active.place(left=left)
        return place and {**place, "lane": self._active_lane}

    def has_drawn(self) -> bool:
        return self._holding.drawn_at == self._loop.moment

    def tick_place(self) -> Saved | None:
        if (found := self._ticking()) is None:
            if not self._unheld.check():  # That names the loader.
                self._context.warn(_TICKS_WITHOUT_LOADER)
            return None
        name, iterator = found
        passes = {(n, x.facts["number"]) for n, h in self._held.items() for x in h.iterators()}
        ticked = {
            (name, number)
            for name, held in self._held.items()
            for epoch, number in held.habits.ticked
            if epoch == self._loop.epoch
        }
        place: Saved = {"ended": ticked - passes, "iter": set(), "next": set()}
        place["next" if iterator.facts["by_loop"] else "iter"].add((name, iterator.facts["number"]))
        return place

    def ticked_last_batch(self) -> bool:
        found = self._ticking()
        is_last = bool(found and found[1].lane and found[1].lane.gave_last_batch())
        return is_last and not script.ticks_again()

    def export(self, in_own_loop: bool) -> Saved:
        saved = self._registry.export(in_own_loop)
        saved["observed"]["own_iterator"] = self._unheld.check()
        held = {name: each.save() for name, each in self._held.items() if each.loader() is not None}
        begun = self._registry.begun_elsewhere()
        return {**saved, "held": {**self._current, **held}, "begun": begun}

    def _ticking(self) -> tuple[str, HeldIterator] | None:
        """Return the iterator that this epoch's ``tick`` loop runs over, with its loader's name."""
        loop = self._loop
        found = [
            (name, iterator)
            for name, held in self._held.items()
            for iterator in held.iterators()
            if iterator.moment == (loop.step - 1, False)
            if (facts := iterator.facts)["epoch"] == loop.epoch
            if not (facts["nested"] or facts["from_setup"])
            if facts["by_loop"] or (facts["stops"] and facts["in_head"])
        ]
        return min(found, key=lambda x: (not x[1].facts["by_loop"], x[1].turn), default=None)

    def _choose(self, loader: Any, number: int | None) -> None:
        """Choose the registry for a pass of ``run.batches``. ``number`` is its saved lane."""
        self._active, self._active_lane = self._registry, None
        if (held := self._holder_of(loader)) is not None:
            number, lane = held.free_lane() if number is None else held.lane_to_resume(number)
            self._active, self._active_lane, lane.is_loops = lane, (held.name, number), True
            return
        self._hold_twin(None, loader)
        observer = self._registry.observer
        is_read_again = is_wrapper(loader) and wrapper_class(loader) is None
        for path, inner in inner_loaders(loader).items() if is_read_again else ():
            is_free = inner not in observer.tracked and inner not in observer.made_in_loop
            if inner.persistent_workers and is_free and is_plain(inner):
                self._hold(f"{type(loader).__name__}{path} {describe(inner)}", inner)

    def _watched(self, batches: Iterator[Any]) -> Iterator[Any]:
        if self._active is self._registry:
            return batches
        return self._context.watch(batches, self.taken, self._active.length)

    def _hold(self, name: str, loader: Any) -> None:
        if (is_stateful(loader) and not wrapper_class(loader)) or self._holder_of(loader):
            return
        while name in self._held and self._held[name].loader() is not None:
            name += "'"
        hooks.route_class(type(loader))
        checkpoint = self._saved.get("held", {}).get(name)
        self._held[name] = held = HeldLoader(name, loader, self._holding, checkpoint)
        if name in self._current:
            held.rewind(self._current[name])
        elif checkpoint is None and (carried := self._registry.hand_over(loader)) is not None:
            # The checkpoint's script gave it only to run.batches.
            state = {"lanes": [{"carried": [carried], "pass": None}], "habits": held.habits.save()}
            self._saved = {**self._saved, "held": {**self._saved.get("held", {}), name: state}}

    def _hold_twin(self, name: str | None, loader: Any) -> None:
        """Hold the plain DataLoader that a subclass draws from, if its workers outlive a pass."""
        twins = self._context.twins
        if not keeps_workers(loader) or is_plain(loader) or is_stateful(loader) or loader in twins:
            return
        name = f"super() of {name or describe(loader)}"
        is_older = name not in self._saved.get("held", {}) and self._registry.saved_for(loader)
        if is_older or loader in self._registry.observer.made_in_loop:
            return
        if (twin := private.plain_twin(loader)) is not None and is_plain(twin):
            twins[loader] = twin
            self._hold(name, twin)

    def _hold_for_its_workers(self, loader: Any) -> HeldLoader | None:
        """Hold a loader whose persistent workers nothing else follows, such as for validation."""
        if self._drawing or not (is_plain(loader) and loader.persistent_workers):
            return None
        observer = self._registry.observer
        if is_proxy_work(loader.dataset) or loader in observer.tracked:
            return None
        name = self._parts.known.name_of(loader) or str(describe(loader))
        if name not in self._saved.get("held", {}):
            is_passing = loader in observer.made_in_loop or not self._loop.has_begun
            if is_passing or self._registry.saved_for(loader):
                return None
        self._hold(name, loader)
        return self._holder_of(loader)

    def _holder_of(self, loader: Any) -> HeldLoader | None:
        return next((each for each in self._held.values() if each.loader() is loader), None)

    def _rewind(self, states: Mapping[str, Saved]) -> None:
        for name in states.keys() & self._held.keys():
            self._held[name].rewind(states[name])

    def _read_variables(self) -> dict[str, Any]:
        """Return the script's variables, and take note of its generators and functions."""
        found = script.variables()
        for name, value in found.items():
            if type(value) is GeneratorType:
                self._holding.generators.add(value)
            elif callable(value) and not is_torch_part(value):
                with suppress(TypeError):  # It allows no weak reference.
                    self._parts.known.code[f"variable {name}"] = value
        return found
