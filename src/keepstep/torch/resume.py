"""What a run saves beside its objects, and the restoring of both."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from keepstep._log import WarnOnce, warn
from keepstep.engine.reader import Stored
from keepstep.format.compare import Difference
from keepstep.format.config import config_changes
from keepstep.torch import marks, own_part
from keepstep.torch.gradients import restore_gradients
from keepstep.torch.position import Position
from keepstep.torch.refill import refill
from keepstep.torch.restore import changed, restore
from keepstep.torch.rng import accelerator
from keepstep.torch.state import State, addresses_in, content_hash
from keepstep.torch.switches import Switches
from keepstep.torch.tensors import read_value

_WAY_ON = "To go on with other objects in state, give a new directory and this one as init_from="


def environment() -> dict[str, Any]:
    """What changes the bits that kernels compute."""
    found = accelerator()
    return {
        "the torch version": str(torch.__version__),
        "the number of CPU threads": torch.get_num_threads(),
        "the accelerator": found[0] if found else "none",
    }


class Resumer:
    def __init__(
        self, state: State, variables: dict[Any, Any], config: Mapping[str, Any] | None
    ) -> None:
        self.switches = Switches(state)
        self.stored: Stored | None = None
        self.saved: dict[str, Any] = {}
        """The run's own part of the checkpoint; empty if that was made by ``save``."""
        self._state = state
        self._vars = variables
        self._config = config
        self._groups: dict[str, int] = {}
        self._warn_once = WarnOnce()

    def restore(self, stored: Stored, *, adopting: bool = False) -> None:
        """When ``adopting`` another run's checkpoint, only the objects in both are loaded."""
        manifest, state = stored.manifest, self._state
        changes = config_changes(manifest.summary.config, self._config)
        stored.check_files()
        saved = own_part.read(stored)
        shared = [name for name in state if name in manifest.objects]
        dropped = [name for name in manifest.objects if name not in state]
        at_start = saved["position"]["top"]["marked"].get("groups", {}) if saved else {}
        growing = [name for name, n in marks.group_counts(state).items() if at_start.get(name) == n]
        if adopting and shared:
            restore(stored, state, only=shared, growing=growing, hints=changes)
            if fresh := [name for name in state if name not in shared]:
                self.inexact(f"{stored.where} does not hold {', '.join(fresh)}")
        else:
            known = [Difference(name, "in the checkpoint, but not in state") for name in dropped]
            hints = [_WAY_ON] if shared and (dropped or len(shared) < len(state)) else []
            restore(stored, state, growing=growing, known=known, hints=[*changes, *hints])
        own_part.check_generators(stored, saved, state)
        self.stored, self.saved, self._groups = stored, saved, marks.group_counts(state)
        if changes:
            warn(
                f"{'; '.join(changes)}. What the checkpoint holds, learning rates included, "
                "is restored as it was"
            )
        if saved:
            self._put_back_own_part(stored)
            for what, now in environment().items():
                if (then := saved["environment"].get(what, now)) != now:
                    self.inexact(f"{what} was {then} and is now {now}")

    def position(self, after_break: bool) -> Position | None:
        """With ``after_break``, a loop that was left by ``break`` is taken up again."""
        if not self.saved:
            return None
        return Position.parse((after_break and self.saved["unbroken"]) or self.saved["position"])

    def is_unchanged(self) -> bool:
        assert self.stored is not None
        same_vars = content_hash(self._vars) == content_hash(self._saved_vars(self.stored))
        return same_vars and not changed(self.stored, self._state)

    def mark(self) -> dict[str, Any]:
        return marks.mark(self._state, self._vars)

    def rewind(self, marked: Mapping[str, Any]) -> None:
        marks.rewind(self._state, self._vars, marked, self.saved["var_names"])

    def put_back(self) -> None:
        assert self.stored is not None
        self._restore_again(changed(self.stored, self._state))
        self._put_back_own_part(self.stored)

    def put_back_groups(self) -> None:
        counts = marks.group_counts(self._state)
        self._restore_again([name for name in counts if counts[name] < self._groups[name]])

    def put_back_vars(self) -> None:
        assert self.stored is not None
        saved = self._saved_vars(self.stored)
        # A name that the checkpoint's script never had belongs to a newer script, and stays.
        known = {*saved, *self.saved["var_names"]}
        saved.update((name, value) for name, value in self._vars.items() if name not in known)
        refill(self._vars, saved, addresses_in(self._state) if self._vars else ())

    def inexact(self, reason: str) -> None:
        self._warn_once(f"this resume is not exact: {reason}")

    def _restore_again(self, names: list[str]) -> None:
        if names and self.stored is not None:
            restore(self.stored, self._state, only=names, growing=names)

    def _put_back_own_part(self, stored: Stored) -> None:
        self.put_back_vars()
        self.switches.restore(self.saved["switches"])
        restore_gradients(self._state, self._read(stored, "gradients"))

    def _saved_vars(self, stored: Stored) -> dict[Any, Any]:
        return dict(self._read(stored, "vars"))

    def _read(self, stored: Stored, part: str) -> Any:
        """A new copy each time, as the script may change the one that it is given."""
        return read_value(stored, stored.manifest.ranks[0][part], to_device=True)
