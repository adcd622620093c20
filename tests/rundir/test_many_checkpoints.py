"""Runs that keep so many checkpoints that a save looks at only a few of them."""

import random
from types import SimpleNamespace

import pytest

from keepstep import Best, Last, Milestones
from keepstep.policy.retention import Retention
from tests.support.internals.constants import tuned
from tests.support.internals.storage import folder_calls
from tests.support.runs import count_to, steps_in


def saved(chance, step, rules):
    return SimpleNamespace(
        step=step,
        epoch=step // 7,
        mid_epoch=bool(step % 7),
        metrics={"loss": chance.random()} if chance.random() < 0.3 else {},
        diverged=chance.random() < 0.1,
        unhealthy={"moments": "NaN"} if step % 40 > 25 else {},
        created=float(step),
        series=0,
        reason="interval",
        launch=2,
        rules=rules,
    )


@pytest.mark.parametrize("seed", range(20))
def test_looking_at_few_keeps_the_same_checkpoints_as_looking_at_all(seed):
    chance = random.Random(seed)
    some = [Milestones(steps=3), Milestones(epochs=2), Best("loss", n=3), Best("loss", "max")]
    rules = Retention([Last(chance.choice([1, 2, 9, 40])), *chance.sample(some, seed % 4)])
    stored = {**Retention(some).stored(1), **rules.stored(2)}
    kept, step = [saved(chance, step, stored) for step in range(1, 30)], 30
    for each in kept:
        each.launch = 1

    def after(retention, checkpoints):
        gone = set(map(id, retention.unwanted(checkpoints)))
        return [each for each in checkpoints if id(each) not in gone], gone

    kept, _ = after(rules, kept)
    for saves in (1, 5, 20, 3, 50, 10):
        few, their_rules = rules.in_play(kept, saves, ())
        for _ in range(saves):
            step += chance.random() < 0.9
            new = saved(chance, step, stored)
            kept, gone = after(rules, [*kept, new])
            few, removed = after(their_rules, [*few, new])
            assert removed == gone


@pytest.mark.parametrize(
    ("keep", "left"),
    [(Last(25), range(36, 61)), ([Last(2), Milestones(steps=2)], [*range(2, 60, 2), 59, 60])],
)
def test_the_directory_is_listed_seldom_and_pruned_as_ever(tmp_path, keep, left):
    listings = []

    def listing(real, storage, folder):
        listings.extend([folder] * (not folder))
        return real(storage, folder)

    with tuned(listed_per_save=4):
        count_to(tmp_path, 30, keep=keep)
        with folder_calls(list=listing):
            count_to(tmp_path, 31, keep=keep)
            for_one, listings[:] = len(listings), []
            count_to(tmp_path, 60, keep=keep)
    assert steps_in(tmp_path) == list(left) and len(listings) < for_one + 10
