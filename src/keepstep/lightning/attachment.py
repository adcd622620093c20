"""``attach`` for Lightning: checks the strategy, and routes the trainer's runs through keepstep."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal

from keepstep._arguments import argument_error
from keepstep.errors import Interrupted, KeepstepError, Preempted, preempted
from keepstep.lightning import checkpoint_dict
from keepstep.lightning.fit import Fit
from keepstep.lightning.private import Internals, package_of
from keepstep.policy.intervals import Adaptive, Policy
from keepstep.policy.retention import Last, Rule
from keepstep.rundir.catalog import Checkpoint
from keepstep.rundir.lookup import read_newest
from keepstep.system.deadline import Deadline
from keepstep.trainers.attach import Attached, Attachment, Method, Patches, open_if_keepstep

_SUPPORTED = {"SingleDeviceStrategy", "DDPStrategy", "ModelParallelStrategy"}
_REFUSED = {"DeepSpeedStrategy", "XLAStrategy", "SingleDeviceXLAStrategy"}
"""These inherit from supported strategies, but keep state that ``state_dict`` does not show."""


def attach(
    trainer: Any,
    directory: str | os.PathLike[str],
    *,
    every: Policy | None = Adaptive(),  # noqa: B008 - it is frozen
    keep: Rule | Sequence[Rule] = Last(2),  # noqa: B008
    mirror: str | os.PathLike[str] | None = None,
    resume: Literal["auto", "must", "never"] | int = "auto",
    deadline: Deadline = "auto",
    max_failed_saves: int = 5,
    staging_limit: int | str = "auto",
    frozen: bool = False,
    config: object = None,
    init_from: str | os.PathLike[str] | None = None,
    names: Mapping[str, str | None] | None = None,
    trusted: bool = False,
    on_save: Callable[[Checkpoint], object] | None = None,
) -> Attached:
    """Make ``trainer.fit`` save to ``directory``, and resume from its newest good checkpoint.

    The arguments after ``trainer`` are those of ``Run``, except that ``frozen`` is only True or
    False. A ``ckpt_path`` that is given to ``fit`` wins over the run's checkpoints, in the first
    launch that names it. Attaching again replaces the earlier attachment.

    Returns:
        An object whose ``stats`` are the training's measurements, like those of ``Run``.
    """
    if package_of(trainer) is None:
        raise argument_error("trainer", "a Lightning Trainer", trainer, of_type=True)
    attachment = Attachment.checked(
        directory,
        mirror=mirror,
        every=every,
        keep=keep,
        resume=resume,
        deadline=deadline,
        max_failed_saves=max_failed_saves,
        staging_limit=staging_limit,
        frozen=frozen,
        config=config,
        init_from=init_from,
        names=names,
        trusted=trusted,
        on_save=on_save,
    )
    kinds = {kind.__name__ for kind in type(trainer.strategy).__mro__}
    if kinds & _REFUSED or not kinds & _SUPPORTED:
        raise KeepstepError(
            f"keepstep does not support {type(trainer.strategy).__name__}: no test has shown "
            'that it resumes exactly. Use one device, strategy="ddp" or ModelParallelStrategy, '
            "or leave attach() out"
        )
    # Unlike closures, these can be pickled with a trainer that spawns its ranks.
    Internals(trainer).route_runs(partial(_run, trainer, attachment))
    trainer.fit = partial(_fit, trainer, attachment.handle)
    return attachment.handle


def _fit(trainer: Any, handle: Attached, /, *args: Any, **kwargs: Any) -> Any:
    """Replace ``trainer.fit``, and raise Ctrl-C as a KeyboardInterrupt outside Lightning's code.

    Lightning would catch a KeyboardInterrupt, and exit with 1.
    """
    try:
        with Patches() as patches:
            if hasattr(launcher := trainer.strategy.launcher, "get_extra_results"):
                patches.wrap(launcher, "get_extra_results", partial(_send_stats, handle))
                patches.wrap(launcher, "update_main_process_results", partial(_take_stats, handle))
            return type(trainer).fit(trainer, *args, **kwargs)
    except Preempted as stop:
        if stop.cause != signal.SIGINT.name:
            raise
        raise preempted(signal.SIGINT, stop.step) from None


def _send_stats(handle: Attached, results: Method, trainer: Any) -> Any:
    """Add the stats to what rank 0 hands back to the process that has spawned it."""
    return {**results(trainer), "keepstep": handle.stats}


def _take_stats(handle: Attached, update: Method, trainer: Any, results: Any) -> None:
    handle.follow(results.pop("keepstep").copy)
    update(trainer, results)


def _run(
    trainer: Any, attachment: Attachment, model: Any, ckpt_path: Any = None, **options: Any
) -> Any:
    """Run ``fit``, ``validate``, ``test`` or ``predict``, in the process that does the work."""
    internals = Internals(trainer)
    if trainer.state.fn == "fit" and not trainer.fast_dev_run and not internals.is_tuning:
        try:
            with Fit(internals, attachment, ckpt_path, options.get("weights_only")):
                return internals.run(model, ckpt_path, **options)
        except Interrupted as stop:
            raise Preempted(128 + signal.SIGINT, stop.step, stop.cause) from None
    with Patches() as patches:
        patches.wrap(trainer.strategy, "load_checkpoint", partial(_load_any, internals, patches))
        return internals.run(model, ckpt_path, **options)


def _load_any(
    internals: Internals, patches: Patches, original: Method, path: Any, *args: Any, **kwargs: Any
) -> Any:
    if (storage := open_if_keepstep(path)) is None:
        return original(path, *args, **kwargs)
    patches.enter_context(internals.plain_state_dicts())
    sharded = internals.trainer if internals.is_sharded else None
    return read_newest(storage, partial(checkpoint_dict.read, like=sharded)).checkpoint()
