"""Merging three versions of each setting: as given then, as given now, and as training left it.

A setting that the script now gives differently takes the new value. Any other stays as it was
restored, so an unchanged script resumes exactly.
"""

from __future__ import annotations

import copy
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from keepstep.format.config import Changes, in_brief, other_experiment
from keepstep.format.manifest import Summary
from keepstep.objects.plain import PlainObject
from keepstep.torch.hyperparameters import given, schedules
from keepstep.torch.hyperparameters.given import Entry, differ, differing, plain, shown
from keepstep.torch.hyperparameters.schedules import Schedule
from keepstep.torch.hyperparameters.unrecorded import Unrecorded, guess
from keepstep.torch.state import small_state
from keepstep.torch.state.gradients import held_by
from keepstep.torch.state.objects import State

_NEEDS_STATE = {"amsgrad": "max_exp_avg_sq", "centered": "grad_avg", "momentum": "momentum_buffer"}
_MOST_LISTED = 8


class Hyperparameters:
    """Applies the script's changed settings to the restored objects, and reports them."""

    def __init__(self, place: str) -> None:
        """``place`` is the run's directory."""
        self._place = place
        self._holders: dict[str, Any] = {}
        self.given: dict[str, Entry] = {}
        self.changes: list[str] = []
        """One line for each setting that has taken effect."""
        self._remarks: list[str] = []
        self._groups: dict[str, list[dict[str, Any]]] = {}
        self._states: dict[str, dict[str, Any]] = {}

    def read(self, state: State) -> None:
        """Note the settings of these objects, before anything is restored into them."""
        new = {name: each for name, each in given.holders(state).items() if name not in self.given}
        self._holders |= new
        self.given |= given.as_given(new, self._place)

    def merge(
        self,
        recorded: Mapping[str, Entry] | Unrecorded,
        config: Changes,
        at: Summary,
        only: Collection[str] | None = None,
    ) -> None:
        """Apply changed settings to the objects, or those in ``only``, just restored to ``at``."""
        self.changes, self._remarks, self._groups, self._states = [], [], {}, {}
        for name, holder in self._holders.items():
            if only is not None and name.partition(".")[0] not in only and name not in only:
                continue
            if isinstance(holder, Optimizer):
                self._merge_optimizer(name, holder, recorded, config)
            elif not isinstance(holder, LRScheduler) and not isinstance(recorded, Unrecorded):
                self._merge_object(name, holder, recorded.get(name), config)
        self.apply()
        for name in list(self._states):
            self._ask_for_rate(self._holders[name], at)

    def apply(self) -> None:
        """Set the merged values. Call it again each time that the objects are restored."""
        for name, values in self._states.items():
            holder = self._holders[name]
            if isinstance(holder, PlainObject):
                holder.set_settings(values)
            else:
                holder.load_state_dict({**holder.state_dict(), **copy.deepcopy(values)})
        for name, groups in self._groups.items():
            optimizer = self._holders[name]
            for group, values in zip(optimizer.param_groups, groups, strict=False):
                for key, value in values.items():
                    _set(optimizer, group, key, value)

    def report(self, config: Changes) -> str | None:
        """Return the one warning for a resume with other settings, or None if none has changed."""
        sentences = ["; ".join(config.lines)] if config.lines else []
        if self.changes:
            sentences.append(f"These take effect: {in_brief(self.changes)}")
        elif sentences and not self._remarks:
            sentences.append("The script uses the new values, and saved objects keep their state")
        return ". ".join([*sentences, *self._remarks[:_MOST_LISTED]]) or None

    def refuse_other_experiment(self, config: Changes) -> None:
        """Raise if settings have changed. Call it if the run had finished, and has no step left."""
        if config.is_other_experiment or self.changes:
            raise other_experiment(self._place, [*config.lines, *self.changes])

    def close(self) -> None:
        given.remember(self._holders, self.given, self._place)

    def _merge_object(self, name: str, holder: Any, then: Entry | None, config: Changes) -> None:
        old, new = then["values"] if then else {}, self.given[name]["values"]
        changed = [
            key
            for key in differing(old, new)
            if config.is_other_experiment or _is_typed([old[key], new[key]])
        ]
        restored = given.read(holder)["values"] if changed else {}
        for key in (key for key in changed if not differ(restored.get(key), old[key])):
            self._states.setdefault(name, {})[key] = new[key]
            if Changes({key: old[key]}, {key: new[key]}).is_other_experiment:  # It is no path.
                self._note(name, key, old[key], new[key])

    def _ask_for_rate(self, holder: Any, at: Summary) -> None:
        """Have a scheduler like timm's, which keeps no count, set the rate for ``at``."""
        if not all(hasattr(holder, each) for each in ("t_in_epochs", "step_update", "optimizer")):
            return
        if hasattr(holder, "lr_scheduler"):  # It wraps a scheduler that follows a metric.
            return
        holder.step(at.epoch)
        holder.step_update(at.step)
        for name in (name for name, each in self._holders.items() if each is holder.optimizer):
            groups = holder.optimizer.param_groups
            known: list[Any] = [*self._groups.get(name, ()), *[{}] * len(groups)]
            self._groups[name] = [
                {**x, "lr": plain(g["lr"])} for x, g in zip(known, groups, strict=False)
            ]

    def _merge_optimizer(
        self,
        name: str,
        optimizer: Optimizer,
        recorded: Mapping[str, Entry] | Unrecorded,
        config: Changes,
    ) -> None:
        schedulers = {
            label: each
            for label, each in self._holders.items()
            if isinstance(each, LRScheduler) and _drives(each, optimizer)
        }
        new = _schedule(self.given, name, schedulers)
        restored = Schedule(given.read(optimizer)["values"], small_state.schedules_in(schedulers))
        # Objects that the script has loaded or trained above the block do not show their start.
        if not isinstance(recorded, Unrecorded) and all(
            recorded.get(label, {}).keys() == self.given[label].keys()
            and recorded[label]["age"] == self.given[label]["age"]
            for label in (name, *schedulers)
        ):
            old = _schedule(recorded, name, schedulers)
            reshaped = [
                n for n in schedulers if differ(recorded[n]["factors"], self.given[n]["factors"])
            ]
        else:
            known = recorded if isinstance(recorded, Unrecorded) else None
            is_held = any(optimizer in held_by(each) for each in self._holders.values())
            old, doubts = guess(name, new, restored, known, config, is_held)
            self._remarks += doubts
            reshaped = [
                n for n in schedulers if self.given[n]["factors"] and config.is_other_experiment
            ]
        before = len(self.changes)
        for label in schedulers:
            if schedules.is_remade(old.states[label], new.states[label], restored.states[label]):
                old.states[label] = new.states[label]
            for change in schedules.changed_keys(old.states[label], new.states[label]):
                self._note(label, *change)
        is_rescheduled = len(self.changes) > before or bool(reshaped)
        for then, now in zip(old.groups, new.groups, strict=False):
            for key in schedules.own_settings(now):
                if key in then and differ(then[key], now[key]):
                    self._note(name, key, then[key], now[key])
            # With a scheduler, only a rate that was set by hand differs by itself.
            is_explained = len(self.changes) > before or reshaped
            if not is_explained and differ(then.get("lr"), now.get("lr")):
                self._note(name, "lr", then["lr"], now["lr"])
        if len(self.changes) > before or reshaped:
            old, new = (schedules.advanced(optimizer, schedulers, start) for start in (old, new))
            self._override(name, old, new, restored, reshaped, is_rescheduled)

    def _override(
        self,
        name: str,
        old: Schedule,
        new: Schedule,
        restored: Schedule,
        reshaped: list[str],
        is_rescheduled: bool,
    ) -> None:
        """Store what to change. ``old`` and ``new`` are the two scripts' schedules at this step."""
        groups = self._groups[name] = []
        for then, now, live in zip(old.groups, new.groups, restored.groups, strict=False):
            values = differing(then, now)
            if reshaped and "lr" in now:  # The former function is gone, and so is its rate.
                values["lr"] = plain(now["lr"])
            elif "lr" in values and None not in (now["lr"], then["lr"], live["lr"]):
                values["lr"] = schedules.decayed(
                    plain(now["lr"]), plain(then["lr"]), live["lr"], is_rescheduled
                )
            groups.append(values)
        rates = [
            values.get("lr", live.get("lr"))
            for values, live in zip(groups, restored.groups, strict=False)
        ]
        rates += (live.get("lr") for live in restored.groups[len(rates) :])
        for label, state in new.states.items():
            values = differing(old.states[label], state)
            if "base_lrs" in values:  # Training may have added groups.
                values["base_lrs"] += restored.states[label]["base_lrs"][len(values["base_lrs"]) :]
            self._states[label] = values | ({"_last_lr": rates} if "_last_lr" in state else {})
        moved = [
            (live["lr"], rate)
            for live, rate in zip(restored.groups, rates, strict=True)
            if live.get("lr") != rate
        ]
        if moved:
            self.changes += (f"the function of {label} has changed" for label in reshaped)
            was, rate = map(shown, moved[0])
            self._remarks.append(f"The learning rate of {name} goes from {was} to {rate}")

    def _note(self, name: str, key: str, old: Any, new: Any) -> None:
        key = "lr" if key == "initial_lr" else key.lstrip("_")
        line = f"`{key}` of {name} was {shown(old)} and is now {shown(new)}"
        self.changes += [line] * (line not in self.changes)


def _schedule(entries: Mapping[str, Entry], name: str, schedulers: Mapping[str, Any]) -> Schedule:
    return Schedule(entries[name]["values"], {n: entries[n]["values"] for n in schedulers})


def _is_typed(value: Any) -> bool:
    """Return whether a number looks typed by hand.

    One with many digits was computed, perhaps from a sample that differs at each launch.
    """
    if isinstance(value, list | tuple):
        return all(map(_is_typed, value))
    return not isinstance(value, float) or float(f"{value:.6g}") == value


def _drives(scheduler: LRScheduler, optimizer: Optimizer) -> bool:
    """Return whether ``scheduler`` schedules ``optimizer``, even through a framework's wrapper."""
    driven = getattr(scheduler, "optimizer", None)
    return getattr(driven, "param_groups", None) is optimizer.param_groups


def _set(optimizer: Optimizer, group: dict[str, Any], key: str, value: Any) -> None:
    if isinstance(live := group.get(key), torch.Tensor):  # A captured graph reads this tensor.
        live.fill_(value)
    else:
        group[key] = value
    slot = _NEEDS_STATE.get(key) if value else None
    if slot and isinstance(optimizer, torch.optim.Adam | torch.optim.AdamW | torch.optim.RMSprop):
        for parameter in filter(optimizer.state.get, group["params"]):
            optimizer.state[parameter].setdefault(slot, torch.zeros_like(parameter))
