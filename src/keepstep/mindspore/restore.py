"""Loading a checkpoint into a network, once all of it is known to be sound and to fit."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import mindspore
import numpy as np
from mindspore import Parameter, Tensor
from mindspore.experimental import MapParameter

from keepstep.engine.catalog import OWN_STEM
from keepstep.engine.reader import Stored
from keepstep.errors import KeepstepError, MismatchError
from keepstep.format.compare import Form, compare, mismatch
from keepstep.mindspore import exactness, files
from keepstep.mindspore.training import GENERATOR, Plan


class Restorer:
    def __init__(self, plan: Plan, trained: Any, dataset: Any, steps_per_epoch: int) -> None:
        self.stored: Stored | None = None
        """The checkpoint that was loaded."""
        self.inexact: list[str] = []
        """Why training will not go on just as it would have."""
        self._config = plan.config
        self._trained = trained
        self._network = plan.network(trained)
        self._dataset = dataset
        self._steps_per_epoch = steps_per_epoch

    def restore(self, stored: Stored) -> None:
        if stored.manifest.native is None:
            raise KeepstepError(f"{stored.where} was not saved by AdaptiveModelCheckpoint")
        stored.verify()
        path, (own,) = stored.native_path(), stored.manifest.ranks
        if own["steps_per_epoch"] != self._steps_per_epoch:
            raise MismatchError(
                f"{path} was saved with {own['steps_per_epoch']} steps to an epoch, and now there "
                f"are {self._steps_per_epoch}; nothing was loaded. To train on with other data or "
                "another batch size, use mindspore.load_checkpoint and then Model.train"
            )
        name = f"{OWN_STEM}/{GENERATOR}"
        generator = np.empty(stored.manifest.tensor(name).shape, np.uint8)
        stored.read([(name, generator)])
        entries = files.read(path, self._config)
        names = {parameter.name for parameter in self._network.get_parameters()}
        appended = {n: entries.pop(n) for n in own["appended"] if n in entries and n not in names}
        self._check_fit(path, entries)
        mindspore.load_param_into_net(self._network, entries, True, self._config.remove_redundancy)
        mindspore.set_rng_state(Tensor(generator))
        self._restore_appended(appended)
        self.stored = stored
        self.inexact = list(exactness.causes(own, self._trained, self._network, self._dataset))

    def _check_fit(self, path: str, entries: Mapping[str, Any]) -> None:
        mode = mindspore.get_auto_parallel_context("parallel_mode")
        if mode in ("auto_parallel", "semi_auto_parallel") or self._network.parameter_layout_dict:
            return  # Which slices belong here is for MindSpore to say.
        live = {parameter.name: _form(parameter) for parameter in self._network.get_parameters()}
        if self._config.remove_redundancy:  # The others come from other workers.
            live = {name: form for name, form in live.items() if name in entries}
        saved = {name: _form(value) for name, value in entries.items()}
        if found := compare("network", saved, live):
            raise mismatch(path, found)

    def _restore_appended(self, saved: Mapping[str, Any]) -> None:
        """Of what ``append_info`` holds, these two kinds change as training goes."""
        for name, target in (self._config.append_dict or {}).items():
            if name in saved and isinstance(target, mindspore.Generator):
                target.set_state(Tensor(saved[name].asnumpy()))
            elif name in saved and isinstance(target, Parameter):
                target.set_data(saved[name].data)


def _form(value: Any) -> Form | None:
    if not isinstance(value, Tensor) or isinstance(value, MapParameter):
        return None
    return str(value.dtype), tuple(value.shape)
