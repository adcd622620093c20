"""``init_from`` under a trainer: a checkpoint to start from while the run has none.

The trainer resumes from one that its own framework has written, with keepstep or without. From any
other, the model, the optimizers and the schedulers are loaded, and training begins at step 0.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from keepstep.format.decode import members
from keepstep.format.source import Source
from keepstep.interop.foreign.checkpoint import ForeignCheckpoint
from keepstep.interop.mismatch import Difference, listed, mismatch
from keepstep.interop.open_any import full_name
from keepstep.torch.loading.init_from import InitSource, check_entry_names, effects, renamed
from keepstep.torch.loading.match import match
from keepstep.torch.loading.restore import restore
from keepstep.torch.state.objects import State


class InitFrom:
    """The arguments ``init_from``, ``names`` and ``trusted``."""

    def __init__(self, path: Any, names: Any, trusted: Any) -> None:
        self._source = InitSource(path, "init_from", trusted)
        self._path, self._names = full_name(path, "init_from"), names

    def resumable(self, framework: str, is_own: Callable[[ForeignCheckpoint], bool]) -> str | None:
        """Return the path to resume from, or None if the objects must be loaded one by one.

        ``is_own`` tells the checkpoints from which the framework can resume without keepstep.
        """

        def look(source: Source) -> str | None:
            if isinstance(source, ForeignCheckpoint):
                return source.where if is_own(source) else None
            return self._path if writer_of(source) == framework else None

        return None if self._names else self._source.read(look)

    def load(self, state: State) -> str:
        """Load the objects that the checkpoint has. Return what could not be restored."""
        names = check_entry_names(self._names, state, "the trainer")

        def load(source: Source) -> str:
            found = match(source, state, names)
            if not found.entries:
                cause = f"not in the checkpoint, which holds {listed(source.manifest.objects)}"
                absent = [Difference(name, cause) for name in found.absent]
                raise mismatch(source.where, absent, ["To point at an entry, give names="])
            restore(renamed(source, found, state), state, only=found.entries, hints=found.hints())
            place = "the step, the data position and the random number generators: they start anew"
            lines = [*effects(state, found.absent), place]
            return f"{source.where} could not restore" + "".join(f"\n  {line}" for line in lines)

        return self._source.read(load)


def writer_of(source: Source) -> str | None:
    """Return the framework of the adapter that wrote a checkpoint, if one did."""
    ranks = source.manifest.ranks
    return (members(ranks[0]) or {}).get("framework") if ranks else None
