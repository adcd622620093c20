"""What a user of ``attach`` sees, in this process."""

import pickle
import signal
from itertools import pairwise
from unittest import mock

import lightning as L
import pytest
import pytorch_lightning
import torch
from lightning.pytorch import callbacks as stock
from lightning.pytorch import strategies
from lightning.pytorch.tuner import Tuner
from omegaconf import OmegaConf
from torch.utils.data import DataLoader

import keepstep.torch
from keepstep import (
    Adaptive,
    Best,
    CorruptCheckpointError,
    Every,
    KeepstepError,
    Last,
    Milestones,
    MismatchError,
    Optimal,
    Overhead,
    checkpoints,
)
from keepstep.lightning import attach, export
from tests.support import lightning_scripts as scripts
from tests.support.commands import keepstep as command
from tests.support.exactness import bits, seed_all
from tests.support.internals.adapters import needing_of_lightning, trainers_on
from tests.support.lightning_scripts import QUIET, Net, Noisy
from tests.support.runs import VirtualTime, contents, flip, steps_in
from tests.support.trainers import InProcess

pytestmark = pytest.mark.filterwarnings("ignore")


def fit(directory=None, settings=None, **options):
    seed_all()
    return bits(scripts.fit(InProcess(directory, settings=settings or {}), **options))


@pytest.mark.parametrize("limit", [dict(max_epochs=1), dict(max_steps=4), dict(max_steps=6)])
def test_a_fit_that_reached_its_limit_goes_on_exactly_under_a_higher_one(tmp_path, limit):
    fit(tmp_path, {"every": None}, **limit)
    assert fit(tmp_path) == fit()


def test_a_fit_that_a_callback_stopped_goes_on_from_that_batch(tmp_path):
    fit(tmp_path, stop_at=4, val_check_interval=2)
    assert steps_in(tmp_path)[-1] == 4
    assert fit(tmp_path, val_check_interval=2) == fit(val_check_interval=2)


def test_the_same_trainer_can_fit_again(tmp_path):
    job, (train, validation) = InProcess(tmp_path), scripts.make_loaders("map", 1, True, 2)
    model, trainer = Net(), scripts.make_trainer(job, max_epochs=1)
    trainer.fit(model, train, validation)
    trainer.fit_loop.max_epochs = 2
    trainer.fit(model, train, validation)
    assert [point[1:] for point in job.points if point[0] == "step"] == [
        (epoch, batch) for epoch in range(2) for batch in range(6)
    ]
    assert trainer.train_dataloader is train and len(list(train)) == 6
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


@pytest.mark.parametrize(
    ("policy", "interval"),
    [(Overhead(10), 18), (Optimal(failure_rate=0.01, exact=False), 20), (Adaptive(10, None), 18)],
)
def test_the_interval_follows_the_policy_and_leaves_validation_out(tmp_path, policy, interval):
    time = VirtualTime()

    class Timed(Net):
        def training_step(self, batch, index):
            time.now += 1
            return super().training_step(batch, index)

        def on_save_checkpoint(self, checkpoint):
            time.now += 2

    trainer = L.Trainer(max_epochs=1, enable_checkpointing=False, **QUIET)
    with trainers_on(time.clock):
        attach(trainer, tmp_path, every=policy, keep=Last(99))
        trainer.fit(Timed(), DataLoader(Noisy(180), batch_size=2))
    steps = steps_in(tmp_path)
    assert [b - a for a, b in pairwise(steps[1:-1])] == [interval] * 3


def test_best_is_fed_from_logged_metrics_and_only_with_their_weights(tmp_path, warned):
    keep = [Best("val", n=9), Best("loss_epoch", n=9), Milestones(steps=5)]
    result = fit(tmp_path, dict(every=None, keep=keep), val_check_interval=4)
    scored = {c.step: c.metrics for c in checkpoints(tmp_path)}
    assert sorted(scored) == [4, 5, 6, 10, 12]
    validations = {step: value for kind, step, (value, *_) in result["history"] if kind == "val"}
    assert {step: m["val"] for step, m in scored.items() if "val" in m} == validations
    assert [step for step in scored if "loss_epoch" in scored[step]] == [6, 12]
    assert warned() == []


def test_a_metric_that_is_never_logged_is_warned_of_with_those_that_are(tmp_path, warned):
    fit(tmp_path, dict(keep=Best("val_loss")))
    assert warned() == [
        "keepstep: keep has Best('val_loss'), but so far the run has logged "
        "a, b, loss, loss_epoch, loss_step, val"
    ]


def test_best_is_fed_from_an_epoch_that_max_steps_cuts_short(tmp_path):
    result = fit(tmp_path, dict(every=None, keep=Best("loss_epoch", n=9)), max_steps=8)
    scores = [(c.step, c.metrics["loss_epoch"]) for c in checkpoints(tmp_path)]
    assert scores == [(6, result["history"][1][2][0]), (8, result["history"][2][2][0])]
    assert fit(tmp_path) == fit()


@pytest.mark.parametrize("finder", [stock.LearningRateFinder, stock.BatchSizeFinder])
def test_a_finder_has_its_turn_once(tmp_path, finder):
    def found(*args, **options):
        made = finder(num_training_steps=3) if "Rate" in finder.__name__ else finder(max_trials=1)
        own = dict(net=scripts.OwnData, data="own", default_root_dir=tmp_path)
        return fit(*args, callbacks=[made], **own, **options)

    found(tmp_path / "run", max_epochs=1)
    assert found(tmp_path / "run") == found()


def test_weight_averaging_with_batch_norm_ends_with_the_same_weights_each_time(tmp_path):
    options = dict(net=scripts.OneSchedule, callbacks=["swa"], max_epochs=3)
    fit(tmp_path, max_steps=15, **options)
    for _ in range(2):
        assert fit(tmp_path, **options)["weights"] == fit(**options)["weights"]


def test_a_fit_whose_time_is_up_takes_no_more_steps(tmp_path):
    positions = [fit(tmp_path, max_time={"microseconds": 1})["position"] for _ in range(2)]
    assert positions == [[1, 1], [1, 1]]


def test_a_second_training_in_one_directory_is_warned_of(tmp_path, warned):
    fit(tmp_path, max_steps=1)
    fit(tmp_path, max_steps=1)
    (second,) = warned()
    assert "attach another directory" in second


def test_it_gets_along_with_model_checkpoint(tmp_path):
    def with_own(folder, *args, **options):
        own = stock.ModelCheckpoint(tmp_path / folder, monitor="val", save_top_k=2)
        result = fit(*args, callbacks=[own], enable_checkpointing=True, **options)
        return result, own.best_model_score, sorted(p.name for p in (tmp_path / folder).iterdir())

    with_own("broken", tmp_path / "run", max_epochs=2)
    assert with_own("broken", tmp_path / "run", max_epochs=4) == with_own("whole", max_epochs=4)


def test_an_explicit_ckpt_path_wins_and_later_checkpoints_are_set_aside(tmp_path):
    own = stock.ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    run = tmp_path / "run"
    fit(run, callbacks=[own], enable_checkpointing=True, max_epochs=3)
    options = dict(ckpt_path=tmp_path / "epoch=0.ckpt")
    assert fit(run, **options) == fit(**options)
    assert steps_in(run) == [11, 12]
    assert len(list((run / "set-aside").iterdir())) == 2


def test_ckpt_path_may_be_a_keepstep_checkpoint(tmp_path):
    fit(tmp_path / "a", dict(keep=Last(99)))
    earlier = checkpoints(tmp_path / "a")[3]
    assert fit(tmp_path / "b", ckpt_path=earlier.path) == fit()
    model, trainer = Net(), scripts.make_trainer(InProcess(tmp_path / "a"))
    trainer.validate(model, DataLoader(Noisy(4)), ckpt_path=earlier.path, verbose=False)
    assert bits(model) == bits(keepstep.torch.load(earlier.path)["model"])


def test_a_file_that_lightning_would_pick_by_itself_does_not_outrank_the_run(tmp_path):
    rescue = stock.OnExceptionCheckpoint(tmp_path)
    own = stock.ModelCheckpoint(tmp_path, rescue.filename)
    fit(callbacks=[own], enable_checkpointing=True, max_epochs=1)
    fit(tmp_path / "run", max_steps=9)
    assert (
        fit(
            tmp_path / "run",
            callbacks=[rescue],
            enable_checkpointing=True,
            default_root_dir=tmp_path,
        )
        == fit()
    )


def test_damage_falls_back_loudly_and_is_never_a_fresh_start(tmp_path, warned):
    fit(tmp_path, max_steps=4)
    flip(tmp_path / "step-000000004" / "optimizer.safetensors", 8 * 2000)
    assert command("verify", tmp_path).code == 1
    assert fit(tmp_path) == fit()
    assert "optimizer.safetensors is damaged" in warned()[0]
    assert [each["step"] for each in command("ls", tmp_path, "--json").json] == [11, 12]
    (report,) = command("report", tmp_path, "--json").json["runs"]
    assert [(x["first_step"], x["last_step"]) for x in report["launches"]] == [(0, 4), (3, 12)]
    for checkpoint in checkpoints(tmp_path):
        (checkpoint.path / "model.safetensors").write_bytes(b"")
    with pytest.raises(CorruptCheckpointError, match="no usable checkpoint"):
        fit(tmp_path)


def test_a_model_that_does_not_fit_is_explained_and_left_unchanged(tmp_path):
    fit(tmp_path, max_steps=2)
    model, trainer = Net(width=4), scripts.make_trainer(InProcess(tmp_path))
    before = bits(model)
    with pytest.raises(MismatchError, match=r"(?s)2x wider.*`width` was 8 and is now 4"):
        trainer.fit(model, DataLoader(Noisy(4)))
    assert bits(model) == before
    with pytest.raises(MismatchError, match="AdamW in the checkpoint, a SGD here"):
        fit(tmp_path, net=scripts.Plateau)
    assert fit(tmp_path) == fit()


def test_a_wrapper_that_is_added_between_launches_changes_nothing(tmp_path):
    class Wrapped(Net):
        def __init__(self):
            super().__init__()
            self.backbone = torch.nn.DataParallel(self.backbone)

    fit(tmp_path, max_steps=4)
    assert fit(tmp_path, net=Wrapped) == fit(net=Wrapped)


def test_a_new_batch_size_loses_no_validation_and_says_so(tmp_path, warned):
    fit(tmp_path, max_steps=4)
    result = fit(tmp_path, batch_size=4)
    assert [entry[:2] for entry in result["history"]] == [
        ["val", 5],
        ["epoch", 0],
        ["val", 8],
        ["epoch", 1],
    ]
    assert "the batch size was 2 and is now 4" in warned()[0]


def test_the_export_opens_with_load_from_checkpoint_and_resumes_without_keepstep(tmp_path, warned):
    hparams = dict(width=6, activation=torch.nn.GELU)
    result = fit(tmp_path / "run", hparams=hparams, max_epochs=1)
    export(tmp_path / "run", tmp_path / "model.ckpt")
    model = Net.load_from_checkpoint(tmp_path / "model.ckpt")
    assert bits(dict(model.named_parameters())) == result["weights"][0]
    assert "the hyperparameters activation are objects" in warned()[0]
    assert fit(hparams=hparams, ckpt_path=tmp_path / "model.ckpt")["position"] == [12, 2]
    before = contents(tmp_path)
    with pytest.raises(KeepstepError, match="exists, and is not overwritten"):
        export(tmp_path / "run", tmp_path / "model.ckpt")
    assert contents(tmp_path) == before
    assert {name.rpartition(".")[2] for name in contents(tmp_path / "run")} == {
        "json",
        "safetensors",
    }


class Configured(Net):
    def __init__(self, cfg):
        super().__init__(cfg.width)
        self.cfg = cfg

    def configure_optimizers(self):
        return torch.optim.RAdam(self.parameters(), betas=self.cfg.betas)


class ConfiguredWhole(Configured):
    def __init__(self, cfg):
        super().__init__(cfg)
        self._hparams = None
        self.save_hyperparameters(cfg)


@pytest.mark.parametrize("net", [Configured, ConfiguredWhole])
def test_omegaconf_is_stored_without_its_secrets_and_exported_as_it_was(tmp_path, monkeypatch, net):
    monkeypatch.setenv("TOKEN", "not-to-be-stored")
    model = dict(width="${size}", betas=[0.8, 0.9], token="${oc.env:TOKEN}")
    model |= {"unused": "???"} if net is Configured else {}  # The other form refuses it by itself.
    options = dict(net=net, hparams={"cfg": OmegaConf.create(dict(size=6, model=model)).model})
    fit(tmp_path / "run", max_steps=4, **options)
    assert fit(tmp_path / "run", **options) == fit(**options)
    export(tmp_path / "run", tmp_path / "model.ckpt")
    assert not any(b"not-to-be-stored" in data for data in contents(tmp_path).values())
    opened = net.load_from_checkpoint(tmp_path / "model.ckpt", weights_only=False)
    assert (opened.cfg.width, opened.cfg.token) == (6, "not-to-be-stored")


def test_a_run_of_another_adapter_is_refused_by_name(tmp_path):
    with keepstep.torch.Run(tmp_path, dict(model=Net())):
        pass
    with pytest.raises(KeepstepError, match=r"written by Run.*not by keepstep\.lightning"):
        fit(tmp_path)


def test_trial_runs_leave_no_checkpoint(tmp_path):
    fit(tmp_path / "run", fast_dev_run=True)
    trainer = scripts.make_trainer(InProcess(tmp_path / "run"), default_root_dir=tmp_path)
    Tuner(trainer).lr_find(Net(), DataLoader(Noisy(12), batch_size=2), num_training=3)
    assert not (tmp_path / "run").exists()


def test_the_older_package_is_served_too(tmp_path):
    class Old(pytorch_lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)

        def training_step(self, batch):
            self.log("loss", loss := self.layer(batch).square().mean(), on_epoch=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    def run(steps, directory=None):
        seed_all()
        trainer = pytorch_lightning.Trainer(max_steps=steps, enable_checkpointing=False, **QUIET)
        InProcess(directory).attach(attach, trainer)
        trainer.fit(model := Old(), DataLoader(Noisy(4), shuffle=True))
        return bits([model, trainer.callback_metrics])

    run(3, tmp_path)
    assert run(6, tmp_path) == run(6)


def test_an_attached_trainer_can_be_sent_to_spawned_ranks(tmp_path):
    trainer = L.Trainer(max_steps=3, enable_checkpointing=False, **QUIET)
    attach(trainer, tmp_path, every=Every(steps=2))
    pickle.loads(pickle.dumps(trainer)).fit(Net(), DataLoader(Noisy(8), batch_size=2))
    assert steps_in(tmp_path) == [2, 3]


def test_a_strategy_that_is_not_served_is_refused_by_name(tmp_path):
    trainer = L.Trainer(**QUIET)
    for kind in (strategies.FSDPStrategy, strategies.DeepSpeedStrategy, strategies.XLAStrategy):
        # These cannot be set up without their hardware.
        strategy = mock.patch.object(L.Trainer, "strategy", object.__new__(kind))
        with strategy, pytest.raises(KeepstepError, match=f"does not support {kind.__name__}"):
            attach(trainer, tmp_path)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(trainer=Net()), "trainer must be a Lightning Trainer"),
        (dict(every=5), "every must be a policy"),
        (dict(keep=2), "keep must be"),
        (dict(directory=None), "directory must be a path"),
    ],
)
def test_a_wrong_argument_is_named(tmp_path, arguments, message):
    with pytest.raises(ValueError, match=message):
        attach(**{"trainer": L.Trainer(**QUIET), "directory": tmp_path, **arguments})


def test_a_private_name_that_has_moved_is_refused_at_set_up(tmp_path):
    with (
        needing_of_lightning("fit_loop.moved"),
        pytest.raises(KeepstepError, match=r"has no fit_loop\.moved\. Install version"),
    ):
        attach(L.Trainer(**QUIET), tmp_path)


def test_a_fit_resumes_from_a_store_and_from_a_mirror_and_is_exported(tmp_path, store):
    first, second = f"{store.url}/first", f"{store.url}/second"
    fit(first, {"every": None, "mirror": second}, max_steps=4)
    whole = fit()
    assert fit(first, {"every": None, "resume": "must"}) == whole
    assert fit(tmp_path / "named", {"every": None}, ckpt_path=second) == whole
    assert fit(tmp_path / "new", {"every": None, "mirror": second, "resume": "must"}) == whole
    export(second, tmp_path / "model.ckpt")
    model = Net.load_from_checkpoint(tmp_path / "model.ckpt")
    assert bits(dict(model.named_parameters())) == whole["weights"][0]
