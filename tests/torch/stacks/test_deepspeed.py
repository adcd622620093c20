"""A DeepSpeed engine in a Run's state. Only the ranks import DeepSpeed."""

import sys

import pytest
import torch
from safetensors.torch import load_file

from keepstep.torch import Run, load, save
from tests.support import engines, jobs, processes
from tests.support.commands import keepstep
from tests.support.engines import accelerated, stored, train
from tests.support.exactness import bits
from tests.support.jobs import results, told
from tests.support.stacks import ON_SERVER, assert_exact, assert_in_parts, launch, steps
from tests.support.sweeps import long

pytestmark = ON_SERVER
EVERY, SOME = range(1, 12), [5, 6]


@pytest.mark.parametrize(
    ("stage", "size", "options", "kills"),
    [
        (2, 2, {}, [5]),
        (3, 2, {}, [5]),
        *(long(stage, 2, dict(given="all"), EVERY) for stage in (1, 2, 3)),
        *(long(stage, 3, dict(precision="fp32", given="left out"), SOME) for stage in (1, 2, 3)),
        *(long(stage, 2, dict(sums="fp32"), SOME) for stage in (1, 2, 3)),
        *(long(stage, 2, dict(offload=True), SOME) for stage in (1, 2, 3)),
        *(long(stage, 2, dict(precision="fp16"), SOME) for stage in (1, 2, 3)),
        long(2, 2, dict(offload=True, sums="fp32"), SOME),
        long(1, 2, dict(precision="fp16", sums="fp32"), SOME),
        long(2, 3, dict(round_robin_gradients=True, overlap_comm=True), SOME),
        long(2, 2, dict(kind="Adagrad", given="left out"), SOME),
        long(3, 2, dict(offload=True, offload_param={"device": "cpu"}), SOME),
        long(3, 1, {}, [4]),
        long(0, 2, dict(precision="fp32", given="left out"), SOME),
    ],
)
def test_an_engine_resumes_exactly_and_loads_whole(tmp_path, stage, size, options, kills):
    kills = steps(size, *kills)
    expected = assert_exact(train, size, tmp_path, kills, stage=stage, **options)
    whole, (_, _, skipped, _) = expected[0][:2]
    assert bool(skipped) == (options.get("precision") == "fp16")
    state = load(tmp_path)
    assert bits(dict(state["model"])) == whole["weights"]
    for name, master in state["optimizer"].get("master_weights", {}).items():
        weight = state["model"][name.removeprefix("model.")]
        assert torch.equal(master.to(weight.dtype), weight)
    # DeepSpeed's own gathering mixes up the parameters that it has reordered.
    if stage and not options.get("round_robin_gradients"):
        assert stored(state) == whole
    if stage and size > 1:
        assert_in_parts(tmp_path, size, "model", "optimizer")


@pytest.mark.parametrize(
    ("stage", "given"), [long(1, "accelerator"), long(2, "left out"), long(3, "accelerator")]
)
def test_an_engine_under_accelerate_resumes_exactly(tmp_path, stage, given):
    kills = steps(2, *SOME)
    expected = assert_exact(accelerated, 2, tmp_path, kills, stage=stage, given=given)
    assert stored(load(tmp_path)) == expected[0][0]
    assert_in_parts(tmp_path, 2, "model", "optimizer")


@pytest.mark.parametrize(
    ("before", "after", "size", "options"),
    [
        (2, 3, 3, {}),
        *(long(stage, stage, size, {}) for stage in (1, 2, 3) for size in (1, 3)),
        long(3, 2, 3, dict(precision="fp32")),
    ],
)
def test_an_engines_state_is_exact_on_other_ranks(tmp_path, before, after, size, options):
    saved = results(launch(train, 2, tmp_path, dict(options, stage=before, epochs=1)))[0][0]
    resumed = launch(train, size, tmp_path, dict(options, stage=after, look=True))
    final = results(resumed)[0][0]
    assert told(resumed, "entered") == [saved] * size
    (warning,) = told(resumed, "warning")
    assert "gradients that were still being accumulated" in warning
    assert final != saved and stored(load(tmp_path)) == final


def train_at_rate(rank, rate, steps):
    net, optimizer = engines.parts()
    for group in optimizer.param_groups:
        group["lr"] = rate
    settings = engines.config(3, window=1)
    engine = engines.join(rank).initialize(model=net, optimizer=optimizer, config=settings)[0]
    with rank.open(dict(model=engine)) as run:
        for _ in run.steps(steps):
            engine.backward(engines.loss_of(engine, torch.ones(4, 7)))
            engine.step()
    return engine.get_lr(), engine.global_steps


@pytest.mark.long
def test_a_changed_learning_rate_takes_effect(tmp_path):
    launch(train_at_rate, 2, tmp_path, dict(rate=0.01, steps=2))
    resumed = launch(train_at_rate, 2, tmp_path, dict(rate=0.02, steps=3))
    assert results(resumed) == [([0.02, 0.02], 3)] * 2
    (warning,) = told(resumed, "warning")
    assert "`lr` of optimizer was 0.01 and is now 0.02" in warning


def read_without_deepspeed(directory):
    assert keepstep("export", directory, directory / "weights.safetensors").code == 0
    net, optimizer = engines.parts()
    load(directory, dict(model=net, optimizer=optimizer))
    moments = bits(optimizer.state[net.up.weight]["exp_avg"])
    net(torch.ones(1, 7)).sum().backward()
    optimizer.step()
    counts = {int(each["step"]) for each in optimizer.state.values()}
    return "deepspeed" in sys.modules, moments, counts


@pytest.mark.long
def test_one_process_loads_and_exports_without_deepspeed(tmp_path):
    whole = results(launch(train, 2, tmp_path, dict(stage=3, precision="fp32")))[0][0]
    has_deepspeed, moments, counts = processes.call(read_without_deepspeed, tmp_path).result
    assert not has_deepspeed and counts == {5}
    assert moments == whole["moments"]["up.weight"]["exp_avg"]
    assert bits(load_file(tmp_path / "weights.safetensors")) == whole["weights"]


def load_weights(rank, stage):
    engine, _ = engines.build(rank, stage, window=1)
    x = torch.ones(4, 7)
    engine.backward(engines.loss_of(engine, x))
    engine.step()
    load(rank.directory, engine)
    return engines.whole(engine)


@pytest.mark.parametrize("stage", [2, long(1), long(3)])
def test_the_master_weights_follow_weights_that_are_loaded_alone(tmp_path, stage):
    torch.manual_seed(5)
    save(tmp_path, dict(model=(net := jobs.Net(normed=False).bfloat16())))
    for whole in results(launch(load_weights, 2, tmp_path, dict(stage=stage))):
        assert whole["weights"] == bits(dict(net.state_dict()))
        assert whole["masters"]["up.weight"] == bits(net.up.weight.float())


def refusal(rank, feature):
    deepspeed = engines.join(rank)
    net, settings = jobs.Net(normed=False), engines.config(0, "fp32")
    if feature == "pipeline parallelism":
        net = deepspeed.PipelineModule([net.up, net.down], num_stages=1)
    elif feature == "a mixture of experts":
        net.tied = deepspeed.moe.layer.MoE(7, torch.nn.Linear(7, 7), num_experts=2)
    elif feature == "a FP16_UnfusedOptimizer":
        settings = engines.config(0)
    optimizer = torch.optim.AdamW(net.parameters())
    engine = deepspeed.initialize(model=net, optimizer=optimizer, config=settings)[0]
    if feature == "offload to NVMe":  # To start with it, DeepSpeed would have to compile.
        offload = deepspeed.runtime.zero.offload_config.DeepSpeedZeroOffloadParamConfig
        engine.zero_offload_param = lambda: offload(device="nvme")
    with pytest.raises(TypeError) as caught:
        Run(rank.directory, dict(model=engine))
    return str(caught.value)


@pytest.mark.parametrize(
    "feature",
    ["pipeline parallelism", "a mixture of experts", "offload to NVMe", "a FP16_UnfusedOptimizer"],
)
def test_an_engine_with_other_state_is_refused_on_entry(tmp_path, feature):
    (message,) = results(launch(refusal, 1, tmp_path, dict(feature=feature)))
    assert f"state['model'] is trained by a DeepSpeed engine with {feature}" in message
    assert not any(tmp_path.iterdir())
