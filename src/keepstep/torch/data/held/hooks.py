"""Hooks on ``iter(loader)``, and on ``next`` of the iterators that were made before a run began."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from torch.utils.data import DataLoader

from keepstep.torch import private


class Router(Protocol):
    """Decides what the script's own iteration of a loader does."""

    def iterator_for(self, loader: Any) -> Iterator[Any] | None:
        """Return what ``iter(loader)`` is to give, or None to leave that to the loader."""

    def inner_iterator_for(self, loader: Any) -> Iterator[Any] | None:
        """Return what ``super().__iter__()`` is to give in a subclass of DataLoader, or None."""

    def made(self, iterator: Any, loader: Any) -> None:
        """Note one of torch's iterators, which is new or has been reset."""

    def drawing(self, iterator: Any) -> None:
        """Note that a batch is about to be drawn from one of torch's iterators."""


_routers: list[Router] = []
_originals: dict[tuple[type, str], Any] = {}


@contextmanager
def routing(router: Router) -> Iterator[None]:
    """Tell ``router`` of all DataLoaders. The classes are as they were once no run is open."""
    _routers.append(router)
    route_class(DataLoader)
    _wrap(private.LoaderIterator, "__next__", _wrap_next)
    try:
        yield
    finally:
        _routers.remove(router)
        while _originals and not _routers:
            (owner, name), original = _originals.popitem()
            if getattr(vars(owner).get(name), "__wrapped__", None) is original:
                setattr(owner, name, original)


def route_class(kind: type) -> None:
    """Also tell the routers of ``iter`` on this class of loader."""
    owner = _owner_of_iter(kind)
    _wrap(owner, "__iter__", functools.partial(_wrap_iter, owner))


def _owner_of_iter(kind: type) -> type:
    return next(base for base in kind.__mro__ if "__iter__" in vars(base))


def _wrap(owner: type, name: str, wrap: Callable[[Any], Any]) -> None:
    if (owner, name) not in _originals:
        _originals[owner, name] = original = vars(owner)[name]
        setattr(owner, name, functools.wraps(original)(wrap(original)))


def _wrap_iter(owner: type, original: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def iterate(loader: Any) -> Any:
        is_outermost = _owner_of_iter(type(loader)) is owner  # Not a call through super().
        for router in _routers if is_outermost or owner is DataLoader else ():
            route = router.iterator_for if is_outermost else router.inner_iterator_for
            if (iterator := route(loader)) is not None:
                return iterator
        iterator = original(loader)
        for router in _routers if private.is_loader_iterator(iterator) else ():
            private.spare_queues(iterator)
            router.made(iterator, loader)
        return iterator

    return iterate


def _wrap_next(original: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def draw(iterator: Any) -> Any:
        for router in _routers:
            router.drawing(iterator)
        return original(iterator)

    return draw
