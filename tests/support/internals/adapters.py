"""The adapters for Lightning, Transformers and MindSpore."""

from contextlib import contextmanager

from tests.support.internals.engine import writing_at_once
from tests.support.internals.patching import replacing, returning, setting, wrapping


@contextmanager
def trainers_on(clock):
    """``attach`` uses this virtual clock, and so writes on the training thread."""
    from keepstep.trainers.attach import Attachment

    with setting(Attachment, "clock", clock), writing_at_once():
        yield


def in_place_of_counting_a_step(action):
    """``action()`` ends each step of a trainer, and returns whether the ranks are to vote."""
    from keepstep.trainers.session import Session

    return replacing(Session, Session.step, lambda session, step: action())


def needing_of_lightning(path):
    """The adapter relies on one more attribute of the trainer."""
    from keepstep.lightning import private

    return setting(private, "_NAMES", (*private._NAMES, path))


@contextmanager
def serving_in_lightning(strategy):
    """``attach`` does not refuse the strategy of this class name."""
    from keepstep.lightning import attachment

    with (
        setting(attachment, "_SUPPORTED", attachment._SUPPORTED | {strategy}),
        setting(attachment, "_REFUSED", attachment._REFUSED - {strategy}),
    ):
        yield


def serving_any_strategy_of_transformers():
    from keepstep.transformers import strategies

    return returning(strategies, strategies.check, None)


@contextmanager
def needing_of_transformers(method):
    """The adapter takes this to be the trainer's method that runs an epoch."""
    from keepstep.transformers import private

    assert "epoch" in private.HOOKS
    with setting(private, "HOOKS", {**private.HOOKS, "epoch": method}):
        yield


def mindspore_on(clock):
    from keepstep.mindspore import AdaptiveModelCheckpoint

    return setting(AdaptiveModelCheckpoint, "_clock", clock)


def as_mindspore_rank(number):
    from keepstep.mindspore import ranks

    return returning(ranks, ranks.get_rank, number)


def redirecting_mindspore_to(storage):
    """Each launch is given ``storage`` in place of its own, as under ``keepstep drill``."""
    from keepstep.mindspore import train

    return wrapping(train, train.start_launch, lambda start, own, *rest: start(storage, *rest))
