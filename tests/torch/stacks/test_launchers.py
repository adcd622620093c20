"""Loops of Accelerate and Fabric inside a Run, and the folders of ``save_state``."""

import json

import pytest
import torch
from accelerate import Accelerator
from lightning.fabric import Fabric
from safetensors.torch import save_file

from keepstep import Every, KeepstepError
from keepstep.torch import Run, load, save
from tests.support import launchers
from tests.support.commands import keepstep
from tests.support.exactness import bits
from tests.support.jobs import Net, results, told
from tests.support.launchers import accelerated, fabricated
from tests.support.stacks import ON_SERVER, assert_exact, assert_in_parts, launch, steps
from tests.support.sweeps import long

pytestmark = ON_SERVER
EVERY = range(1, 8)
NAMES = {"accelerator", "model", "optimizer", "scheduler", "custom_checkpoint_0"}


@pytest.mark.parametrize(
    ("size", "given", "precision", "kills"),
    [
        (2, "accelerator", "bf16", [2, 4]),
        (1, "left out", "scaled", [4, 7]),
        (1, "held", "no", [5]),
        long(1, "inner", "no", EVERY),
        long(1, "all", "scaled", EVERY),
        long(2, "left out", "bf16", EVERY),
        long(3, "all", "no", EVERY),
    ],
)
def test_an_accelerate_loop_resumes_within_an_accumulation(tmp_path, size, given, precision, kills):
    options = dict(given=given, precision=precision)
    expected = assert_exact(accelerated, size, tmp_path, steps(size, *kills), **options)
    flags = expected[0][1]["flags"]
    assert [step for step, (synced, _) in enumerate(flags) if synced] == [2, 5]
    assert any(skipped for _, skipped in flags) == (precision == "scaled")
    if given == "accelerator":
        stored = load(tmp_path)
        assert stored.keys() == NAMES
        assert bits(dict(stored["model"])) == expected[0][0][0]


@pytest.mark.parametrize(
    ("size", "precision", "with_fabric", "kills"),
    [
        (2, "bf16-mixed", True, [4]),
        (1, "scaled", False, [4]),
        long(2, "scaled", True, EVERY),
        long(3, "32-true", False, EVERY),
    ],
)
def test_a_fabric_loop_resumes_within_an_accumulation(
    tmp_path, size, precision, with_fabric, kills
):
    options = dict(precision=precision, with_fabric=with_fabric)
    assert_exact(fabricated, size, tmp_path, steps(size, *kills), **options)
    stored = load(tmp_path)
    assert stored["model"].keys() == Net(normed=True).state_dict().keys()
    assert ("scaler" in stored) == (precision == "scaled")


@pytest.mark.parametrize("by", [launchers.by_accelerate, launchers.by_fabric])
@pytest.mark.parametrize("kills", [[4], long(EVERY)])
def test_a_loop_that_is_sharded_resumes_within_an_accumulation(tmp_path, by, kills):
    assert_exact(launchers.sharded, 2, tmp_path, steps(2, *kills), by=by)
    assert_in_parts(tmp_path, 2, "optimizer")


@pytest.mark.parametrize("given", ["accelerator", "left out"])
def test_init_from_opens_the_folder_of_save_state(tmp_path, given):
    options = dict(given=given, precision="scaled")
    folder = tmp_path / "old" / "checkpoints" / "checkpoint_3"
    (before,) = results(launch(accelerated, 1, None, dict(options, save_state=folder)))
    after = launch(accelerated, 1, tmp_path / "run", options, init_from=tmp_path / "old")
    assert told(after, "entered") == [before[0]]
    assert told(after, "point")[0] == ("step", 0)  # The folder's number counts saves.
    (warning,) = told(after, "warning")
    assert warning.count("\n") == 1 and "the data position" in warning
    assert {"model", "optimizer", "scheduler", "scaler"} <= load(folder).keys()
    assert "Accelerate" in keepstep("show", folder).out


class Averages:
    """Has the attributes of diffusers' ``EMAModel``, and like it a default for each key."""

    def __init__(self, net):
        self.shadow_params = [torch.zeros_like(each) for each in net.parameters()]
        self.optimization_step = 0

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update({key: state.get(key, value) for key, value in vars(self).items()})


def write_as_diffusers(folder):
    """Return the model and its average, which hooks of ``save_state`` put in a folder each."""
    nets = {"unet": torch.nn.Linear(2, 2), "unet_ema": torch.nn.Linear(2, 2)}
    for name, config in [("unet", {}), ("unet_ema", {"optimization_step": 7, "width": 2})]:
        (folder / name).mkdir(parents=True)
        save_file(nets[name].state_dict(), folder / name / "diffusion_pytorch_model.safetensors")
        (folder / name / "config.json").write_text(json.dumps(config))
    torch.save({"torch_manual_seed": torch.get_rng_state()}, folder / "random_states_0.pkl")
    return nets.values()


@pytest.mark.parametrize("name", ["ema", "unet_ema"])
def test_init_from_restores_an_average_that_diffusers_has_saved_as_a_model(tmp_path, name):
    unet, average = write_as_diffusers(tmp_path / "checkpoint-7")
    ema = Averages(model := torch.nn.Linear(2, 2))
    with Run(tmp_path / "run", {"model": model, name: ema}, init_from=tmp_path / "checkpoint-7"):
        assert bits([model, ema.shadow_params]) == bits([unet, list(average.parameters())])
        assert ema.optimization_step == 7


def test_an_object_that_takes_nothing_from_its_entry_is_an_error(tmp_path):
    write_as_diffusers(tmp_path)
    with pytest.raises(KeepstepError, match="takes nothing from this entry"):
        load(tmp_path, {"unet_ema": Averages(torch.nn.Linear(3, 3))})


def save_and_load(rank):
    accelerator, net, model, optimizer, _, ema, loader = launchers.prepared(rank)

    def train():
        for _, x in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(x).sum())
                optimizer.step()
                ema.step(model.parameters())
        return bits([net, optimizer, ema, accelerator.step, accelerator.sync_gradients])

    before = train()
    save(rank.directory, dict(accelerator=accelerator))
    assert train() != before
    load(rank.directory, accelerator)
    return before, bits([net, optimizer, ema, accelerator.step, accelerator.sync_gradients])


def test_save_and_load_take_an_accelerator(tmp_path):
    ((before, after),) = results(launch(save_and_load, 1, tmp_path))
    assert before == after
    assert load(tmp_path).keys() == NAMES


def updates_with_window(rank, window, steps):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=window)
    model = accelerator.prepare(torch.nn.Linear(2, 2))
    with rank.open(dict(accelerator=accelerator)) as run:
        for step in run.steps(steps):
            with accelerator.accumulate(model):
                run.vars.setdefault("updates", []).extend([step] * accelerator.sync_gradients)
    return run.vars["updates"]


def test_a_changed_window_takes_effect_from_the_last_update(tmp_path):
    launch(updates_with_window, 1, tmp_path, dict(window=2, steps=4))
    resumed = launch(updates_with_window, 1, tmp_path, dict(window=3, steps=10))
    assert results(resumed) == [[1, 3, 6, 9]]


def with_saved_wrappers(rank, as_plain_objects):
    accelerator, net, model, optimizer, scheduler, ema, _ = launchers.prepared(rank)
    state = dict(model=model, optimizer=optimizer, scheduler=scheduler, ema=ema)
    for name in ("optimizer", "scheduler") if as_plain_objects else ():
        methods = {key: getattr(state[name], key) for key in ("state_dict", "load_state_dict")}
        state[name] = type(type(state[name]).__name__, (), methods)()
    if as_plain_objects:  # So that it brings nothing into the state.
        accelerator.free_memory()
    with rank.open(state) as run:
        for _ in run.steps(2):
            model(torch.randn(2, 7)).sum().backward()
            optimizer.step()
            scheduler.step()
    return bits([net, optimizer, scheduler])


@pytest.mark.long
def test_a_checkpoint_that_holds_the_state_dicts_of_the_wrappers_resumes(tmp_path):
    before, after = (
        launch(with_saved_wrappers, 1, tmp_path, dict(as_plain_objects=each))
        for each in (True, False)
    )
    assert results(after) == results(before)
    assert "resumed at step 2" in told(after, "notice")[0]


def refuse_strategy(rank):
    fabric = Fabric(accelerator="cpu")
    fabric.strategy.__class__ = type("FSDPStrategy", (type(fabric.strategy),), {})
    accelerator = Accelerator(cpu=True)
    accelerator.state.distributed_type = type(accelerator.distributed_type).MEGATRON_LM
    messages = []
    for launcher in (fabric, accelerator):
        with pytest.raises(TypeError) as caught:
            Run(rank.directory, dict(launcher=launcher))
        messages.append(str(caught.value))
    return messages


def test_a_strategy_that_needs_a_gpu_is_refused_on_entry(tmp_path):
    ((of_fabric, of_accelerate),) = results(launch(refuse_strategy, 1, tmp_path))
    assert "Fabric's FSDPStrategy" in of_fabric and "MEGATRON_LM plugin" in of_accelerate


def made_too_late(rank):
    model = torch.nn.Linear(2, 2)
    with Run(rank.directory, dict(model=model), every=Every(steps=1)) as run:
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=4)
        for _ in run.steps(3):
            with accelerator.accumulate(model):
                accelerator.backward(model(torch.ones(2)).sum())


def test_an_accelerator_that_is_made_inside_the_block_stops_the_first_save(tmp_path):
    (error,) = told(launch(made_too_late, 1, tmp_path), "error")
    assert "an Accelerator is accumulating gradients, but is not in state" in error
