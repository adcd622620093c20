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
    """Start the training in ``directory``, or resume it. Use it as a context manager.

    A deterministic script ends with the same bits however often it is killed and started again.
    Checkpoints are taken only between steps, between epochs, after an outermost loop, and when the
    ``with`` block ends without an error.

    Args:
        directory: The folder for the run's checkpoints, which is created if needed; or an
            ``s3://``, ``gs://`` or ``az://`` URL. A folder in memory, such as one under
            ``/dev/shm``, needs a ``mirror`` to survive a reboot.
        state: The objects to save and restore, by name. Each is an object with ``state_dict`` and
            ``load_state_dict``, a tensor, a NumPy array, a random number generator, a container or
            plain object, a DataLoader, an ``Accelerator`` or a DeepSpeed engine.
        every: The policy that decides when to save. With None, the run saves only on request, at
            milestones, on preemption and at the end.
        keep: A retention rule, or a list of them. A checkpoint stays if any rule wants it.
        config: The hyperparameters, as a mapping, a Namespace or a dataclass. They are stored with
            secrets masked, and a resume warns of each one that has changed.
        resume: ``"auto"`` resumes if there is a checkpoint. ``"must"`` raises if there is none, and
            ``"never"`` raises if there is one. A step number rolls the run back to that step, once.
            The environment variable ``KEEPSTEP_RESUME`` overrides ``"auto"``.
        init_from: A checkpoint in any known format, or a folder of them, to continue from. It is
            used only while ``directory`` has no checkpoint. It also sets the epoch and the step, so
            to take only the weights, call ``load`` above the ``with`` block instead.
        names: Maps names in ``state`` to the entries of ``init_from`` that they load, as in ``{"G":
            "netG_ema"}``. A value of None leaves that object as it is.
        trusted: Whether reading ``init_from`` may run code from the file. A torch file that holds
            custom classes needs this.
        mirror: A second folder or URL, to which checkpoints are copied in the background. A resume
            takes the newest good checkpoint from either place.
        deadline: When the run must have saved and stopped: a duration from now, a ``datetime`` or
            an ISO time. ``"auto"`` takes the end of the SLURM job, if there is one, and None sets
            no deadline.
        max_failed_saves: The run raises when this many background saves have failed in a row.
        rank_timeout: Under ``torch.distributed``, the longest that one rank waits for another.
        staging_limit: The most host memory that a save may copy the state into, in bytes or as a
            size such as ``"2GB"``. Training waits while the rest is written. ``"auto"`` takes half
            of the available memory.
        frozen: Modules and tensors that never change, so that a save need not copy them. True means
            all parameters that need no gradient. If one does change, keepstep warns and copies all
            of them from then on.
        hide_copy: Whether a save copies CUDA tensors within the GPU, and moves them to the host
            during the next steps. This shortens the stall, and takes GPU memory.
        on_save: A function that is called with each ``Checkpoint`` once that is durable. It runs on
            rank 0 in a background thread, so it must not use the global random number generators.
            Calls that fall behind skip to the newest checkpoint, but never past one that ``Best``
            or ``Milestones`` keeps, or the final one. An exception is only a warning.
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
