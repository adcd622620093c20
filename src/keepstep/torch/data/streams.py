"""Finding the place in a stream of the ``datasets`` library, without reading up to it.

The library's own state is right for all stages but the shuffle buffer, which is replaced in a copy
of the stream. A resume repeats a little work: part of a shard, a batch of ``map``, the last rounds
of the buffer. If that work is seen to draw random numbers or to have a memory, the stream tells no
place, and is read again from its start.
"""

from __future__ import annotations

import inspect
import json
import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, cast

from keepstep.loop.draw_log import END
from keepstep.objects.rng import RngStates
from keepstep.torch.data import private
from keepstep.torch.data.search import attributes, find_generators
from keepstep.torch.data.shuffle_buffer import resumable_shuffle, shuffles_alike
from keepstep.torch.rng import CpuRngSet, freeze

_MAPS = {"MappedExamplesIterable", "FilteredExamplesIterable"}
_PASSING = {
    *("SelectColumnsIterable", "FormattedExamplesIterable"),
    *("SkipExamplesIterable", "TakeExamplesIterable"),
}
_KNOWN = {
    *(*_MAPS, *_PASSING, private.SHUFFLE, "ExamplesIterable", "ArrowExamplesIterable"),
    *("RebatchedArrowExamplesIterable", "StepExamplesIterable", "RepeatExamplesIterable"),
    *("CyclingMultiSourcesExamplesIterable", "RandomlyCyclingMultiSourcesExamplesIterable"),
    *("VerticallyConcatenatedMultiSourcesExamplesIterable", "InterleavedShardsExamplesIterable"),
}
_FUNCTIONS = ("function", "mask_function")
_FIRST_WATCHED, _THEN_EVERY = 32, 256


def is_library_stream(value: Any) -> bool:
    return private.iterates_in(value) == private.STREAMS and hasattr(value, "set_epoch")


class Stream:
    """Iterates a stream of the library. Its state is a string, which is empty if it is unknown."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        # The epoch is in shared memory, and a resume sets it back for as long as workers start.
        self._first_epoch: int | None = stream.epoch
        self._loaded = ""
        self._copy: Any = None
        self._has_drawn = False
        self._is_repeatable = True
        self._rng: CpuRngSet | None = None
        self._expected: RngStates | None = None
        """The random states, while a draw is watched."""

    def state_dict(self) -> str:
        if self._copy is None or not self._is_repeatable:
            return ""
        if not self._has_drawn:
            return self._loaded
        return json.dumps(self._copy.state_dict(), default=lambda value: value.tolist())

    def load_state_dict(self, state: str) -> None:
        """Make the next pass, and no later one, continue from ``state``."""
        self._loaded, self._has_drawn = state, False

    def __iter__(self) -> Iterator[Any]:
        stream, first_epoch, self._first_epoch = self._stream, self._first_epoch, None
        self._loaded, self._copy = "" if first_epoch is None else self._loaded, None
        self._has_drawn, self._is_repeatable = False, True
        if not _can_resume(stream):
            return iter(cast(Iterable[Any], stream))
        last = private.copied_stages(private.last_stage(stream), _adapt)
        memory = _memory_of(last)
        self._allow_random_numbers(last)
        state = json.loads(self._loaded) if self._loaded else None
        epoch = state["epoch"] if state else stream.epoch if first_epoch is None else first_epoch
        self._copy = private.with_stages(stream, last, epoch)
        if state is not None:
            self._copy.load_state_dict(state)
        return self._watched(iter(self._copy), memory)

    def _watched(self, samples: Iterator[Any], memory: Callable[[], Any]) -> Iterator[Any]:
        self._rng, at_first, count = CpuRngSet(), memory(), 0
        while True:
            if self._is_repeatable and (count < _FIRST_WATCHED or count % _THEN_EVERY == 0):
                self._expected = self._rng.get()
                sample = next(samples, END)
                self._check()
                self._expected = None
                self._is_repeatable &= memory() == at_first
            else:
                sample = next(samples, END)
            self._has_drawn, count = True, count + 1
            if sample is END:
                return
            yield sample

    def _check(self) -> None:
        assert self._rng is not None
        self._is_repeatable &= self._rng.get() == self._expected

    def _allow_random_numbers(self, stage: Any) -> None:
        """Exempt the last stages that map single samples, as no resume repeats their work."""
        while (name := type(stage).__name__) in _PASSING or name in _MAPS:
            if name in _MAPS:
                if stage.batched or (stage.formatting and stage.formatting.is_table):
                    return
                for key in vars(stage).keys() & _FUNCTIONS:
                    setattr(stage, key, partial(self._exempt, getattr(stage, key)))
            (stage,) = private.stages_before(stage)

    def _exempt(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._expected is None or self._rng is None:
            return function(*args, **kwargs)
        self._check()
        result = function(*args, **kwargs)
        self._expected = self._rng.get()
        return result


def _can_resume(stream: Any) -> bool:
    try:
        stages = list(private.all_stages(private.last_stage(stream)))
        is_known = all(map(_is_known, stages)) and not private.has_loaded_place(stream)
    except AttributeError:  # This is another version of the library.
        return False
    return is_known and shuffles_alike()


def _is_known(stage: Any) -> bool:
    kind, own = type(stage), attributes(stage)
    is_gathering = own.get("is_batch_accumulate_arrow_table_function")
    is_waiting = any(inspect.iscoroutinefunction(own.get(name)) for name in _FUNCTIONS)
    is_the_librarys = kind.__module__ == private.STREAMS and kind.__name__ in _KNOWN
    return is_the_librarys and not (is_gathering or is_waiting)


def _adapt(stage: Any) -> None:
    if type(stage).__name__ == private.SHUFFLE:
        stage.__class__ = resumable_shuffle()


def _memory_of(last: Any) -> Callable[[], Any]:
    """Return a function whose result changes if a map's own generators or sets of seen items do."""
    reached: list[Any] = []
    for stage in private.all_stages(last):
        own = attributes(stage)
        reached += (own.get("fn_kwargs") or {}).values()
        for name in own.keys() & _FUNCTIONS:
            reached += _reached_by(own[name])
    roots = {str(n): each for n, each in enumerate(reached) if not inspect.ismodule(each)}
    generators = find_generators(roots, known=[getattr(random.random, "__self__", None)]).values()
    sets = [each for each in reached if isinstance(each, set)]
    return lambda: (list(map(freeze, generators)), list(map(len, sets)))


def _reached_by(function: Any) -> list[Any]:
    if isinstance(function, partial):
        return [*function.args, *function.keywords.values(), *_reached_by(function.func)]
    found = list(attributes(getattr(function, "__self__", function)).values())
    with suppress(TypeError, ValueError):  # It is no function, or a variable has no value yet.
        variables = inspect.getclosurevars(function)
        found += (*variables.nonlocals.values(), *variables.globals.values())
    return [*found, *(getattr(function, "__defaults__", None) or ())]
