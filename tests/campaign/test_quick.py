"""A few trials of each kind in the campaign."""

import pytest

from keepstep.torch import Run
from tests.campaign import nodes, trials


@pytest.mark.disk
def test_kills(tmp_path):
    tally = trials.kills(tmp_path, 25)
    assert tally["lost"] == 0 and tally["during a write or a prune"] > 0


def test_flipped_bits(tmp_path):
    assert trials.flipped_bits(tmp_path, 40) == {"lost": 0, "flips": 40}


def test_full_disks(tmp_path):
    assert trials.full_disks(tmp_path, 5) == {"lost": 0, "that were too full": 4, "disks": 5}


def test_power_cuts(tmp_path):
    tally = trials.power_cuts(tmp_path, every=9)
    assert tally["lost"] == 0 and tally["cuts"] > 10


@pytest.mark.long
@pytest.mark.xdist_group("jobs")
@pytest.mark.parametrize("trial", [nodes.nodes_on_disks, nodes.nodes_in_memory])
def test_nodes(tmp_path, trial):
    tally = trial(tmp_path, len(nodes.FAULTS))
    assert tally["lost"] == 0 and tally["resumed from the mirror"] > 0


def test_launches_leave_no_thread_or_descriptor_behind(tmp_path):
    early, late = trials.endurance(tmp_path, 20, 50)
    assert late["step"] == 1000
    assert (late["threads"], late["descriptors"]) == (early["threads"], early["descriptors"])


def test_a_checkpoint_does_not_grow_with_the_loops_behind_it(tmp_path):
    def size(passes):
        with Run(tmp_path / str(passes), {}, every=None) as run:
            for _ in range(passes):
                list(run.batches(range(2)))
        return sum(file.stat().st_size for file in tmp_path.glob(f"{passes}/step-*/*"))

    assert size(1000) < size(20) + 200
