"""A directory for each node."""

import pytest

from keepstep.lightning import export
from tests.support import lightning_scripts, sharded_scripts
from tests.support.internals.storage import folder_calls
from tests.support.node_jobs import on_nodes
from tests.support.trainers import assert_exact_on_nodes, launch_ranks

pytestmark = pytest.mark.long


@pytest.mark.parametrize(
    "script", [lightning_scripts.fit, sharded_scripts.fit], ids=["ddp", "fsdp"]
)
@pytest.mark.parametrize("place", ["tmp_path", "memory"])
def test_a_fit_survives_swapped_and_lost_nodes(request, tmp_path, script, place):
    root = request.getfixturevalue(place) / "nodes"
    assert_exact_on_nodes(script, root, tmp_path / "mirror", ("step", 0, 1), ("step", 1, 0))


@pytest.mark.parametrize("nodes", ["ac", "ca"])
def test_a_new_node_does_not_go_back_to_ckpt_path_alone(tmp_path, nodes):
    def job(nodes, *end, **options):
        options |= dict(script=lightning_scripts.fit, nodes=nodes, ckpt_path=tmp_path / "1.ckpt")
        return launch_ranks(on_nodes, options, tmp_path / "nodes", *end, mirror=tmp_path / "mirror")

    launch_ranks(lightning_scripts.fit, dict(max_epochs=1), tmp_path / "first")
    export(tmp_path / "first", tmp_path / "1.ckpt")
    job("ab", ("step", 1, 1), uploads=False)
    assert all("the nodes disagree" in rank.told("error")[0] for rank in job(nodes))
    first, second = job(nodes)
    assert "resumed at step 4" in first.told("notice")[0]
    assert first.result["weights"][0] == second.result["weights"][0]


def fit_where_only_rank_zero_sees_files(job):
    def size(real, storage, name):
        return real(storage, f"elsewhere/{name}" if job.rank else name)

    with folder_calls(size=size):
        return lightning_scripts.fit(job)


def test_without_a_mirror_separate_directories_are_refused_before_training(tmp_path):
    for rank in launch_ranks(fit_where_only_rank_zero_sees_files, {}, tmp_path):
        assert "as mirror=, and each node may have a directory of its own" in rank.told("error")[0]
        assert rank.told("point") == []
