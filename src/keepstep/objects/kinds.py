"""Telling what kind of value an attribute holds: data, an object with attributes, or code."""

from __future__ import annotations

import functools
import logging
import random
import re
import types
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from keepstep.format.checksums import digest
from keepstep.format.encode import array_bytes
from keepstep.format.scalars import CODECS, is_omegaconf
from keepstep.objects import rng

MAX_BYTES = 16 << 20
"""An array that is larger is only sampled for changes, and is never saved as an attribute."""
SAMPLES = 4096
SCALARS = frozenset({type(None), bool, int, float, str})
_ATOMS = {type(None), bool, bytes, *CODECS}
_CODE = (
    *(type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType, types.MethodType),
    *(functools.partial, np.ufunc, re.Pattern, logging.Logger, weakref.ref, slice),
)
_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")


class Kinds:
    """Knows Python's and NumPy's types. A framework adds its own in a subclass."""

    ignored_flags: tuple[str, ...] = ()
    """Attributes that change often, and that ``watched_attributes`` leaves out."""

    def is_atom(self, value: Any) -> bool:
        """Return whether a value cannot change, and is stored as it is."""
        return type(value) in _ATOMS or isinstance(value, np.generic | np.dtype)

    def is_code(self, value: Any) -> bool:
        """Return whether a value is part of the script, which each launch makes again."""
        is_ours = type(value).__module__.startswith("keepstep.")
        return isinstance(value, _CODE) or type(value) is object or is_ours or is_omegaconf(value)

    def is_array(self, value: Any) -> bool:
        return type(value) is np.ndarray and not value.dtype.hasobject

    def is_rng(self, value: Any) -> bool:
        is_python = type(value) is random.Random
        return is_python or isinstance(value, np.random.RandomState | np.random.Generator)

    def is_separate(self, value: Any) -> bool:
        """Return whether an object inside a plain one is saved under a name of its own."""
        return is_stateful(value)

    def attributes(self, value: Any) -> dict[str, Any] | None:
        """Return an object's attributes, or None if it has state that Python cannot see."""
        kind = type(value)
        made_by = next(b for b in kind.__mro__ if isinstance(vars(b).get("__new__"), type(len)))
        if made_by not in (object, types.SimpleNamespace):
            return None
        slots = {
            name: getattr(value, name)
            for base in kind.__mro__
            for name in (vars(base) if "__slots__" in vars(base) else ())
            if isinstance(vars(base)[name], types.MemberDescriptorType) and hasattr(value, name)
        }
        if not hasattr(value, "__dict__"):
            return slots if hasattr(kind, "__slots__") else None
        return {**vars(value), **slots}

    def watched_attributes(self, value: Any) -> dict[str, Any]:
        """Return the attributes that training may change, without the framework's own."""
        return self.attributes(value) or {}

    def has_only_attributes(self, value: Any) -> bool:
        """Return whether all of ``watched_attributes`` lie in the object's ``__dict__``."""
        return not hasattr(type(value), "__slots__") or not type(value).__slots__

    def children(self, value: Any) -> dict[str, Any]:
        """Return the parts that are no attributes, such as a module's submodules."""
        return {}

    def is_part_of_training(self, value: Any) -> bool:
        """Return whether a library's object is worth watching inside another package's."""
        return hasattr(type(value), "state_dict") or callable(value)

    def set_attribute(self, owner: Any, name: str, value: Any) -> None:
        if isinstance(getattr(type(owner), name, None), types.MemberDescriptorType):
            object.__setattr__(owner, name, value)
        else:
            vars(owner)[name] = value

    def delete_attribute(self, owner: Any, name: str) -> None:
        vars(owner).pop(name, None)

    def detached(self, array: Any) -> Any:
        return array

    def form(self, array: Any) -> Hashable:
        """Return a key that is equal for arrays that can be stacked; None if this one cannot."""
        return array.dtype, array.shape

    def stack(self, arrays: Sequence[Any]) -> Any:
        return np.array(arrays)

    def unstack(self, array: Any) -> list[Any]:
        return [array[index, ...].copy() for index in range(len(array))]

    def overwrite(self, live: Any, new: Any) -> bool:
        """Copy ``new`` into ``live``, or return False if that cannot take its place."""
        is_like = type(live) is type(new) and (live.shape, live.dtype) == (new.shape, new.dtype)
        if is_like and live.flags.writeable:
            live[...] = new
        return bool(is_like and live.flags.writeable)

    def checksum(self, array: Any) -> Hashable:
        """Return a value that changes with the array's content."""
        part = array if array.nbytes <= MAX_BYTES else array.flat[:: array.size // SAMPLES | 1]
        return array.dtype, array.shape, digest(array_bytes(part))

    def rng_state(self, generator: Any) -> tuple[str, Any]:
        """Return a generator's algorithm, and its state in a form that can be stored."""
        if isinstance(generator, np.random.Generator):
            return type(generator.bit_generator).__name__, rng.RngSet.freeze(generator)
        return type(generator).__name__, rng.RngSet.freeze(generator)

    def new_rng(self, algorithm: str) -> Any:
        if algorithm in _BIT_GENERATORS:
            return np.random.Generator(getattr(np.random, algorithm)(0))
        return {"Random": random.Random, "RandomState": np.random.RandomState}[algorithm](0)

    def set_rng_state(self, generator: Any, state: Any) -> None:
        rng.RngSet.thaw(generator, state)


def is_stateful(value: object) -> bool:
    methods = (getattr(value, name, None) for name in ("state_dict", "load_state_dict"))
    return not isinstance(value, type) and all(map(callable, methods))
