"""What ``attach`` returns, ``init_from`` and ``config``."""

import os
from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from keepstep import Last, Milestones
from tests.support import lightning_scripts as scripts
from tests.support.commands import keepstep
from tests.support.exactness import bits, seed_all
from tests.support.runs import steps_in
from tests.support.trainers import InProcess, launch

pytestmark = pytest.mark.filterwarnings("ignore")


def fit(directory=None, settings=None, **options):
    seed_all()
    return bits(scripts.fit(InProcess(directory, settings=settings or {}), **options))


def note(folder, checkpoint):
    assert (checkpoint.path / "manifest.json").exists()
    (folder / f"called-{checkpoint.step}").touch(exist_ok=False)


def stats_of(job, **options):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    scripts.fit(job, max_steps=2, **options)
    return job.attached.stats


def stats_of_spawned_ranks(job):
    return stats_of(
        InProcess(job.directory, settings=job.settings), devices=2, strategy="ddp_spawn"
    )


@pytest.mark.parametrize("options", [{}, dict(devices=2, strategy="ddp_fork")])
def test_the_stats_are_there_after_a_fit(tmp_path, options):
    assert launch(stats_of, options, tmp_path).result["saves"] == 2


@pytest.mark.long
def test_all_arguments_reach_ranks_that_are_spawned(tmp_path):
    fit(tmp_path / "old", max_steps=1)
    settings = dict(init_from=tmp_path / "old", config={"corpus": "a"})
    settings["on_save"] = partial(note, tmp_path)
    assert launch(stats_of_spawned_ranks, {}, tmp_path / "new", **settings).result["saves"] == 1
    assert keepstep("show", tmp_path / "new", "--json").json["config"]["corpus"] == "a"
    assert [x.name for x in tmp_path.glob("called-*")] == ["called-2"]


def test_on_save_is_called_with_each_milestone_and_the_last_checkpoint(tmp_path):
    settings = dict(every=None, keep=[Last(1), Milestones(steps=5)])
    fit(tmp_path / "run", dict(settings, on_save=partial(note, tmp_path)))
    assert {x.name for x in tmp_path.glob("called-*")} == {"called-5", "called-10", "called-12"}


def test_a_config_is_stored_beside_the_hparams_and_compared(tmp_path, warned):
    fit(tmp_path, dict(config={"corpus": "a"}), max_steps=2)
    stored = keepstep("show", tmp_path, "--json").json["config"]
    assert stored.items() >= {"corpus": "a", "width": 8}.items()
    fit(tmp_path, dict(config={"corpus": "b"}))
    assert '`corpus` was "a" and is now "b"' in warned()[0]


def test_init_from_another_run_goes_on_exactly_and_is_used_only_once(tmp_path, warned):
    fit(tmp_path / "old", max_steps=3)
    settings = dict(init_from=tmp_path / "old", keep=Last(99))
    fit(tmp_path / "new", settings, max_steps=8)
    (tmp_path / "old").rename(tmp_path / "gone")
    assert fit(tmp_path / "new", settings) == fit()
    assert steps_in(tmp_path / "new") == list(range(4, 13)) and warned() == []


def test_init_from_lightnings_own_folder_resumes_as_lightning_does(tmp_path):
    fit(max_epochs=1, enable_checkpointing=True, callbacks=[ModelCheckpoint(tmp_path / "own")])
    expected = fit(ckpt_path=next((tmp_path / "own").iterdir()))
    assert fit(tmp_path / "run", dict(init_from=tmp_path / "own", keep=Last(99))) == expected
    assert steps_in(tmp_path / "run")[0] == 7


def test_init_from_weights_alone_starts_from_them_and_says_what_is_lacking(tmp_path, warned):
    class Loaded(scripts.Net):
        def setup(self, stage):
            self.load_state_dict(weights)

    torch.manual_seed(7)
    torch.save(weights := scripts.Net().state_dict(), tmp_path / "weights.pth")
    assert fit(tmp_path / "run", dict(init_from=tmp_path / "weights.pth")) == fit(net=Loaded)
    (warning,) = warned()
    assert "optimizer: momentum and moment estimates start from zero" in warning
