"""What decides how a model trains, and is in no state dict: ``training`` and ``requires_grad``."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from keepstep.torch.state import State


class Switches:
    """Only changes since the run was entered are saved, so an edit above ``with`` takes effect."""

    def __init__(self, state: State) -> None:
        self._switches: list[tuple[str, Any, str, bool]] = []
        for name, module in state.items():
            if isinstance(module, torch.nn.Module):
                for attribute, owners in (
                    ("training", module.named_modules(prefix=name)),
                    ("requires_grad", module.named_parameters(name)),
                ):
                    self._switches += [
                        (path, owner, attribute, getattr(owner, attribute))
                        for path, owner in owners
                    ]

    def export(self) -> dict[str, bool]:
        return {
            f"{path}.{attribute}": not initial
            for path, owner, attribute, initial in self._switches
            if getattr(owner, attribute) != initial
        }

    def restore(self, saved: Mapping[str, bool], saved_as: Mapping[str, str] | None = None) -> None:
        """``saved_as`` has the former names of what has since gained or lost a wrapper."""
        for path, owner, attribute, initial in self._switches:
            wanted = saved.get(f"{(saved_as or {}).get(path, path)}.{attribute}", initial)
            if getattr(owner, attribute) != wanted:
                setattr(owner, attribute, wanted)
