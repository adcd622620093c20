"""``Run``: a training loop that survives being killed."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from datetime import timedelta
from typing import Any, Literal

from torch import Tensor
from torch.nn import Module

from keepstep._arguments import argument_error, require_seconds
from keepstep.engine.settings import Settings
from keepstep.loop.run import BaseRun
from keepstep.policy.intervals import Adaptive, Policy
from keepstep.policy.retention import Last, Rule
from keepstep.rundir.catalog import Checkpoint
from keepstep.storage import open_storage
from keepstep.system.deadline import Deadline
from keepstep.torch.data.held.choice import split_state
from keepstep.torch.data.registry import check_seed
from keepstep.torch.distributed.rank import RankContext
from keepstep.torch.frontend import Options, TorchState
from keepstep.torch.loading.init_from import InitSource, check_entry_names
from keepstep.torch.state.frozen import check_frozen
from keepstep.torch.state.objects import check_restorable


class Run(BaseRun):
    """Starts or resumes the training in ``directory``; use it as a context manager.

    Killed anywhere, a deterministic script ends with the same bits as an uninterrupted run.
    Checkpoints are taken only between steps and epochs, at the end of a loop, and on leaving the
    block normally.

    Args:
        directory: The run's folder, or an ``s3://``, ``gs://`` or ``az://`` URL.
        state: Names, each with an object that has ``state_dict`` and ``load_state_dict``, a
            tensor, a random number generator of torch, NumPy or ``random``, a container or plain
            object, or a DataLoader, which then continues from its place however it is iterated.
        every: When to save. None saves only on request, on preemption and at the end.
        keep: A rule or a list of rules. A checkpoint stays if any rule wants it.
        config: Hyperparameters, stored and compared on resume.
        resume: ``"auto"``, ``"must"``, ``"never"``, or a step to roll back to, once. For
            ``"auto"``, the variable ``KEEPSTEP_RESUME`` may give another.
        init_from: A checkpoint in any known format to start from, while ``directory`` has none.
        names: For names in ``state``, the entry of ``init_from`` to load; None leaves one out.
        trusted: Whether ``init_from`` may run code. A torch file with custom classes needs this.
        mirror: A second folder or URL, filled in the background. A resume takes the newest
            good checkpoint of either.
        deadline: A duration or a time to have saved and stopped by. ``"auto"`` takes the end
            of the SLURM job, if there is one.
        max_failed_saves: How many background saves may fail in a row before that is an error.
        rank_timeout: Under torch.distributed, the longest that one rank waits for another.
        staging_limit: The most memory to copy the state into, such as ``"2GB"``. Training waits
            while the rest is written. ``"auto"`` takes half of what is available.
        frozen: Modules and tensors that never change, and so need no copy; True for all the
            parameters that need no gradient. After a change is noticed, all are copied again.
        hide_copy: Whether CUDA tensors are copied within their device, and fetched during the
            next steps. Other tensors are copied at once.
        on_save: Called with each checkpoint once it is durable, on rank 0 and in a background
            thread. Calls that fall behind skip to the newest checkpoint, but never one that
            ``Best`` or ``Milestones`` keeps, or the final one. An exception is only a warning.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        state: Mapping[str, Any],
        *,
        every: Policy | None = Adaptive(),  # noqa: B008 - it is frozen
        keep: Rule | Sequence[Rule] = Last(2),  # noqa: B008
        config: object = None,
        resume: Literal["auto", "must", "never"] | int = "auto",
        init_from: str | os.PathLike[str] | None = None,
        names: Mapping[str, str | None] | None = None,
        trusted: bool = False,
        mirror: str | os.PathLike[str] | None = None,
        deadline: Deadline = "auto",
        max_failed_saves: int = 5,
        rank_timeout: float | str | timedelta = "30m",
        staging_limit: int | str = "auto",
        frozen: bool | Module | Tensor | Iterable[Module | Tensor] = False,
        hide_copy: bool = False,
        on_save: Callable[[Checkpoint], object] | None = None,
    ) -> None:
        storage = open_storage(directory)
        objects, loaders = split_state(state, "state")
        self._objects = check_restorable(objects, "state")
        source = None if init_from is None else InitSource(init_from, "init_from", trusted)
        entries = check_entry_names(names, self._objects, "state")
        settings = Settings.checked(
            self._clock,
            every=every,
            keep=keep,
            config=config,
            resume=resume,
            deadline=deadline,
            max_failed_saves=max_failed_saves,
            mirror=mirror,
            staging_limit=staging_limit,
            on_save=on_save,
        )
        super().__init__(storage, settings)
        frozen = check_frozen(frozen)
        self._rank_timeout = require_seconds("rank_timeout", rank_timeout)
        if not isinstance(hide_copy, bool):
            raise argument_error("hide_copy", "True or False", hide_copy, of_type=True)
        self._options = Options(state, loaders, frozen, hide_copy, source, entries)

    def _open_state(self, closing: ExitStack) -> TorchState:
        ranks = RankContext(self._objects, self._rank_timeout, closing)
        state = TorchState(self._objects, self._vars, self._settings.config, ranks, self._options)
        state.read_settings(self._storage.root, closing)
        return state

    def _check_loader(self, loader: object, seed: object) -> None:
        check_seed(loader, seed)
