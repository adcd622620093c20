"""``attach`` for Transformers: checks the trainer, and chooses the checkpoint to start from."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from keepstep._arguments import argument_error
from keepstep.errors import KeepstepError
from keepstep.interop.foreign.checkpoint import ForeignCheckpoint
from keepstep.policy.intervals import Adaptive, Policy
from keepstep.policy.retention import Last, Rule
from keepstep.rundir.catalog import Checkpoint
from keepstep.system.deadline import Deadline
from keepstep.trainers.attach import Attached, Attachment, Patches, open_if_keepstep
from keepstep.transformers import pretrained, private, strategies
from keepstep.transformers.train import Training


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
    """Make ``trainer.train`` save to ``directory``, and resume from its newest good checkpoint.

    The arguments after ``trainer`` are those of ``Run``, except that ``frozen`` is only True or
    False. A ``resume_from_checkpoint`` that is given to ``train`` wins over the run's checkpoints,
    in the first launch that names it. Attaching again replaces the earlier attachment.

    Returns:
        An object whose ``stats`` are the training's measurements, like those of ``Run``.
    """
    if not any(kind.__module__ == "transformers.trainer" for kind in type(trainer).__mro__):
        raise argument_error("trainer", "a Transformers Trainer", trainer, of_type=True)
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
    private.check(trainer)
    strategies.check(trainer)
    earlier = trainer.train
    train = earlier.train if isinstance(earlier, _Train) else earlier
    trainer.train = _Train(trainer, train, attachment)
    return attachment.handle


def _is_the_trainers(checkpoint: ForeignCheckpoint) -> bool:
    """Whether the Trainer can resume from it. DeepSpeed may keep the scheduler in its own files."""
    folder = Path(checkpoint.where)
    has_scheduler = (folder / "scheduler.pt").is_file() or any(folder.glob("global_step*"))
    return has_scheduler and (folder / "trainer_state.json").is_file()


class _Train:
    """Replaces ``trainer.train``, and runs the original with a ``Training`` hooked into it."""

    def __init__(self, trainer: Any, train: Callable[..., Any], attachment: Attachment) -> None:
        self.train = train
        self._trainer = trainer
        self._attachment = attachment

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = args[0] if args else kwargs.get("resume_from_checkpoint")
        attachment, own, superseded = self._with_best(), None, None
        if given is True:
            last = self._last_trainer_checkpoint()
            trainer_loads = last and not attachment.takes_precedence(
                last, lambda: int(last.rpartition("-")[2])
            )
        elif given and attachment.takes_precedence(given):
            trainer_loads, superseded = False, given
        else:
            own = given if open_if_keepstep(given) else None
            trainer_loads = own is None
        path = given if trainer_loads else None
        if not (path or own) and (source := attachment.pending_init()):
            found = source.resumable(pretrained.FRAMEWORK, _is_the_trainers)
            path, own = (None, found) if open_if_keepstep(found) else (found, None)
        if args:
            args = (path, *args[1:])
        elif path is not given:
            kwargs["resume_from_checkpoint"] = path

        # auto_find_batch_size calls this again for each size that it tries.
        def loop(original: Callable[..., Any], batch_size: int, **options: Any) -> Any:
            if options.get("trial") is not None:
                raise KeepstepError(
                    "keepstep does not support hyperparameter_search: its trials would resume "
                    "from one another. Attach to the trainer that trains with the chosen values"
                )
            chosen = own or options.get("resume_from_checkpoint")
            with Training(self._trainer, attachment, chosen, superseded) as training:
                result = original(training.open(batch_size), **options)
                training.check_hooks_ran()
                return result

        with Patches() as patches:
            patches.wrap(self._trainer, private.HOOKS["loop"], loop)
            return self.train(*args, **kwargs)

    def _with_best(self) -> Attachment:
        """Add a rule to keep, for ``export``, the weights that ``load_best_model_at_end`` loads."""
        settings, best = self._attachment.settings, pretrained.best_rule(self._trainer.args)
        if best is None:
            return self._attachment
        return replace(
            self._attachment,
            settings=replace(settings, retention=settings.retention.with_rule(best)),
        )

    def _last_trainer_checkpoint(self) -> str:
        from transformers.trainer_utils import get_last_checkpoint

        folder = self._trainer.args.output_dir
        return (get_last_checkpoint(folder) or "") if os.path.isdir(folder) else ""
