"""A proxy for a loader that a framework iterates by itself, and may prefetch from."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from keepstep.loop.cursor import Saved
from keepstep.torch.data.prefetch import Prefetch
from keepstep.torch.data.registry import LoaderRegistry
from keepstep.torch.rng import CpuRngSet


class TrackedLoader:
    """Iterates a loader for a framework, and can export and resume its position."""

    def __init__(self, registry: LoaderRegistry, rng: CpuRngSet) -> None:
        self.loader: Any = None
        self.dormant = False
        """While this is set, each pass is empty and costs nothing."""
        self.registry = registry
        self._rng = rng
        self._pass: Prefetch | None = None
        self._reads_ahead = 0
        self._resumed = False

    @property
    def draws(self) -> int:
        """The calls of ``next`` in this pass, including those that found it exhausted."""
        return 0 if self._pass is None else self._pass.draws

    def track(self, loader: Any, reads_ahead: int) -> None:
        """Iterate ``loader`` from now on. At most ``reads_ahead`` draws are ever prefetched."""
        if loader is not self.loader:
            self.close()
            self.loader, self._reads_ahead = loader, reads_ahead
            self.registry.meet(loader)

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        if self.dormant:
            return iter(())
        if not self._resumed:
            self.close()
            self._begin(self.registry.open(self.loader, 1, None, 0, 0), 0)
        self._resumed = False
        return _Pass(self)

    def resume(self, saved: Saved | None) -> None:
        """Make the next pass continue the one in ``saved``. The random state is left unchanged."""
        self.dormant = False
        if saved is None:
            return
        with self._rng.preserved():
            source = self.registry.resume(self.loader, 1, None, saved["place"], 0)
            self._begin(source, self.registry.taken).draw_again(saved["ahead"])
        self._resumed = True

    def skip(self, count: int) -> None:
        """Make the next pass begin after ``count`` draws, where only that count is known."""
        self._begin(self.registry.skip(self.loader, count), count)
        self._resumed = True

    def export(self, used: int) -> Saved | None:
        """Return the position after ``used`` draws of this pass, or None between passes."""
        return None if self._pass is None else self._pass.export(used)

    def close(self) -> None:
        self.registry.close()
        self._pass, self._resumed = None, False

    def draw(self) -> Any:
        if self._pass is None:
            raise StopIteration
        return next(self._pass)

    def _begin(self, source: Iterator[Any], draws: int) -> Prefetch:
        self._pass = Prefetch(source, self.registry.place, self._rng, self._reads_ahead, draws)
        return self._pass


class _Pass(Iterator[Any]):
    def __init__(self, tracked: TrackedLoader) -> None:
        self._tracked = tracked

    def __next__(self) -> Any:
        return self._tracked.draw()
