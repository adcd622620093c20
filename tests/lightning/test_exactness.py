import pytest

from keepstep import checkpoints
from keepstep.rundir.reader import CheckpointReader
from keepstep.storage import open_storage
from tests.support import lightning_scripts as scripts
from tests.support.lightning_scripts import fit
from tests.support.sweeps import quick_only
from tests.support.trainers import InProcess, assert_exact

CASES = {
    "plain": dict(stride=1),
    "workers, accumulation and validation inside the epoch": dict(
        workers=2, accumulate=4, batches_a_step=4, val_check_interval=3
    ),
    "persistent workers": dict(workers=2, persistent=True),
    "a stream": dict(data="stream"),
    "a stream with workers": dict(data="stream", workers=2, val_check_interval=2),
    "loaders that cycle": dict(data="cycle"),
    "a stream beside a loader": dict(data="mixed", val_check_interval=2),
    "loaders that run out": dict(data="longest"),
    "reloaded loaders": dict(
        net=scripts.Remade, data="own", reload_dataloaders_every_n_epochs=2, max_epochs=3
    ),
    "a limit on batches": dict(limit_train_batches=4, workers=2, persistent=True),
    "max_steps inside an epoch": dict(max_steps=9, max_epochs=-1),
    "a schedule that counts the steps": dict(net=scripts.OneCycle, workers=1),
    "loaders that hooks make and change": dict(net=scripts.OwnData, data="own"),
    "a plateau scheduler": dict(net=scripts.Plateau, val_check_interval=4, max_epochs=3),
    "hooks that change the state": dict(net=scripts.BusyHooks),
    "manual optimization": dict(net=scripts.Manual, stride=2),
    "gradients that are carried over": dict(net=scripts.NeverZeroes, stride=1, max_steps=8),
    "a step that pulls its batches": dict(net=scripts.PullsBatches, stride=2),
    "early stopping": dict(callbacks=["stopping"], max_epochs=20, val_check_interval=4),
    "weight averaging": dict(callbacks=["ema"]),
    "unfreezing": dict(net=scripts.OneSchedule, callbacks=["unfreeze"], max_epochs=3),
    "scheduled accumulation": dict(callbacks=["accumulation"], batches_a_step=2),
    "double precision": dict(precision="64-true"),
    "mixed precision": dict(precision="bf16-mixed"),
}
QUICK = (
    "plain",
    "workers, accumulation and validation inside the epoch",
    "a stream",
    "loaders that cycle",
    "hooks that change the state",
    "weight averaging",
)


@pytest.mark.parametrize("case", quick_only(CASES, *QUICK))
def test_a_killed_fit_ends_as_one_without_keepstep(tmp_path, case):
    assert_exact(fit, tmp_path, **{"stride": 3, **CASES[case]})


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("net", "stored"), [(scripts.Net, False), (scripts.NeverZeroes, True)])
def test_a_first_step_stores_its_gradients_only_if_nothing_clears_them(tmp_path, net, stored):
    fit(InProcess(tmp_path), net=net, max_steps=1)
    tensors = CheckpointReader(open_storage(checkpoints(tmp_path)[0].path), "").manifest.tensors
    assert any("pending" in name for name in tensors) == stored
