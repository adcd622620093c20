"""The interface that MindSpore's adaptive checkpoints were proposed with."""

import itertools
import math
import os
import sys

import pytest

from tests.support.mindspore_server import JOBS, Lazy, forked, warnings

api, jobs, ms = Lazy("keepstep.mindspore"), Lazy(JOBS), Lazy("mindspore")


def gaps(steps):
    return [later - earlier for earlier, later in itertools.pairwise(steps)]


@forked
def test_config_basics():
    for arguments, mode in [
        ((5.0, None), "percentage"),
        ((100, None), "percentage"),
        ((None, 1e-3), "failure_rate"),
        ((None, 1), "failure_rate"),
        ((None, None), None),
    ]:
        config = api.AdaptiveCheckpointConfig(*arguments, keep_checkpoint_max=7)
        assert isinstance(config, ms.train.CheckpointConfig)
        assert (config.target_overhead_percentage, config.failure_rate) == arguments
        assert config.adaptive_mode == mode and config.is_adaptive is (mode is not None)
        assert (config.save_checkpoint_steps, config.keep_checkpoint_max) == (1, 7)
    assert api.AdaptiveCheckpointConfig(3, learn_failure_rate=True).adaptive_mode == "hybrid"
    assert api.AdaptiveCheckpointConfig(save_checkpoint_step=9).save_checkpoint_steps == 9
    assert warnings == []
    assert api.AdaptiveCheckpointConfig(save_checkpoint_seconds=9).save_checkpoint_seconds is None
    assert "give save_checkpoint_steps=0" in warnings[0]


@forked
def test_config_validation():
    never = [0, -1, math.nan, math.inf, True, "3"]
    for options, said in [
        *(({"target_overhead_percentage": x}, "at most 100") for x in [*never, 100.5]),
        *(({"failure_rate": x}, "failures per step") for x in [*never, 1.5]),
        (dict(target_overhead_percentage=3, failure_rate=0.1), "not both"),
        (dict(failure_rate=0.1, learn_failure_rate=True), "needs a target_overhead_percentage"),
        (dict(target_overhead_percentage=3, learn_failure_rate=1), "True or False"),
        (dict(save_checkpoint_steps=True), "save_checkpoint_steps must be a whole number"),
        (dict(keep_checkpoint_max=math.nan), "keep_checkpoint_max must be a whole number"),
        (dict(save_checkpoint_step=1, save_checkpoint_steps=2), "give one"),
        (dict(format="pth"), '"ckpt" or "safetensors"'),
        (dict(format="safetensors", crc_check=True), "safetensors"),
    ]:
        with pytest.raises(ValueError, match=said):
            api.AdaptiveCheckpointConfig(**options)
    for typo, meant in [("keep_max", "keep_checkpoint_max"), ("failure_rates", "failure_rate")]:
        with pytest.raises(TypeError, match=f"Did you mean '{meant}'"):
            api.AdaptiveCheckpointConfig(**{typo: 1})


@forked
def test_callback_basics(tmp_path):
    os.chdir(tmp_path)
    time, saver = jobs.VirtualTime(1, 0.25), api.AdaptiveModelCheckpoint()
    assert isinstance(saver, ms.train.ModelCheckpoint)
    assert saver.latest_ckpt_file_name == "" and saver.stats == {}
    trained = jobs.tiny()
    trained.train(3, jobs.dataset(), callbacks=[time.steps, saver])
    assert saver.stats["interval"] == 25  # 1%: 99 * 0.25 steps, rounded up.
    files = ["CKP-1_1.ckpt", "CKP-3_10.ckpt", "CKP-3_6.ckpt", "CKP-graph.meta", "CKP.keepstep"]
    assert sorted(os.listdir()) == files
    assert saver.latest_ckpt_file_name == str(tmp_path / "CKP-3_10.ckpt")
    assert jobs.loaded(saver.latest_ckpt_file_name) == jobs.weights(trained)
    assert sys.modules["torch"] is None and warnings == []


@forked
def test_callback_validation(tmp_path):
    for config in ("fast", ms.train.CheckpointConfig()):
        with pytest.raises(TypeError, match="AdaptiveCheckpointConfig"):
            api.AdaptiveModelCheckpoint(config=config)
    for prefix in ("a/b", 3, "x" * 300):
        with pytest.raises(ValueError, match="prefix must be"):
            api.AdaptiveModelCheckpoint(prefix, tmp_path)
    with pytest.raises(ValueError, match="directory must be"):
        api.AdaptiveModelCheckpoint(directory="s3://bucket/run")
    with pytest.raises(ValueError, match="needs a first interval"):
        jobs.callback(tmp_path, failure_rate=0.1, save_checkpoint_steps=0)
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("mode", ["GRAPH", "PYNATIVE"])
@forked
def test_percentage_mode_moves_to_its_formula(tmp_path, mode):
    ms.runtime.launch_blocking()
    time = jobs.VirtualTime(step_time=2, write_time=3)
    saver = jobs.callback(tmp_path, target_overhead_percentage=10, save_checkpoint_steps=5)
    jobs.tiny(mode).train(5, jobs.dataset(), callbacks=[time.steps, saver])
    interval = math.ceil((100 * 3 / 10 - 3) / 2)
    assert time.saves == [*range(5, 50, interval), 50]
    assert saver.stats["interval"] == interval and saver.stats["save_cost"] == 3


@forked
def test_failure_rate_mode_moves_to_its_formula(tmp_path):
    time = jobs.VirtualTime(step_time=2, write_time=9)
    saver = jobs.callback(tmp_path, failure_rate=0.01, save_checkpoint_steps=5)
    jobs.tiny().train(10, jobs.dataset(), callbacks=[time.steps, saver])
    assert round(math.sqrt(2 * 9 / (0.01 * 2))) == 30
    assert time.saves == [5, 35, 65, 95, 100]


@forked
def test_keep_checkpoint_max(tmp_path):
    time, counts = jobs.VirtualTime(1, 2), []
    saver = jobs.callback(tmp_path, target_overhead_percentage=50, keep_checkpoint_max=2)
    count = jobs.Watch(lambda step: counts.append(len(jobs.names(tmp_path))))
    jobs.tiny().train(2, jobs.dataset(), callbacks=[time.steps, saver, count])
    assert counts == [1, 1] + [2] * 18
    assert jobs.names(tmp_path) == ["p-2_10.ckpt", "p-2_9.ckpt"]


@forked
def test_the_proposals_examples_run_as_written(tmp_path):
    os.chdir(tmp_path)
    trained = jobs.tiny()
    for config in (
        api.AdaptiveCheckpointConfig(
            save_checkpoint_step=1, target_overhead_percentage=3, failure_rate=None
        ),
        api.AdaptiveCheckpointConfig(target_overhead_percentage=None, failure_rate=5e-6),
    ):
        saver = api.AdaptiveModelCheckpoint(
            prefix="large_model", directory="./model_checkpoints", config=config
        )
        assert os.path.isdir("model_checkpoints")
        trained.train(1, jobs.dataset(), callbacks=[saver])
        assert jobs.loaded("model_checkpoints/large_model-1_10.ckpt") == jobs.weights(trained)


@forked
def test_hybrid_mode_keeps_to_the_percentage_until_a_failure(tmp_path):
    time, trained = jobs.VirtualTime(step_time=1, write_time=2), jobs.tiny()
    saver = jobs.callback(tmp_path, target_overhead_percentage=5, learn_failure_rate=True)
    with pytest.raises(jobs.Crash):
        api.train_or_resume(trained, 9, jobs.dataset(), [time.steps, jobs.crash_at(45), saver])
    assert time.saves == [1, 39]
    time.step = 39
    assert api.train_or_resume(trained, 9, jobs.dataset(), [time.steps, saver]) == 39
    # One failure in all the uptime so far: 49 s before it, and what has passed since.
    assert time.saves[2:] == [55, 73, 90] and saver.stats["failures"] == 1
    assert round(math.sqrt(2 * 2 * (49 + 16))) == 55 - 39
    assert round(math.sqrt(2 * 2 * (49 + 34 + 2))) == 73 - 55


@forked
def test_the_overhead_holds_through_compilation_and_slower_storage(tmp_path):
    time, trained = jobs.VirtualTime(step_time=1, write_time=0.5), jobs.tiny()

    class Weather(ms.Callback):
        def on_train_step_begin(self, run_context):
            step = run_context.original_args().cur_step_num
            time.now += 500 * (step == 2)
            time.write_time = 0.5 if step < 150 else 2.5

    saver = jobs.callback(tmp_path, target_overhead_percentage=3)
    trained.train(6, jobs.dataset(100), callbacks=[Weather(), time.steps, saver])
    assert set(gaps([step for step in time.saves if step < 150])) == {17}
    assert gaps(time.saves)[-4:-1] == [81] * 3


@forked
def test_waiting_for_data_counts_as_part_of_a_step(tmp_path):
    time = jobs.VirtualTime(step_time=1, write_time=0.5)

    class Loader(ms.Callback):
        def on_train_step_end(self, run_context):
            time.now += 1  # After the save: the next step begins that much later.

    saver = jobs.callback(tmp_path, target_overhead_percentage=3, save_checkpoint_steps=9)
    jobs.tiny().train(1, jobs.dataset(40), callbacks=[time.steps, saver, Loader()])
    assert time.saves == [9, 18, 27, 36, 40] and math.ceil((100 * 0.5 / 3 - 0.5) / 2) == 9


@forked
def test_sink_mode_counts_each_step_of_a_call(tmp_path):
    """The CPU cannot sink, so this makes the calls that ``Model`` makes on a device."""
    from mindspore.train.callback import _InternalCallbackParam

    time, trained = jobs.VirtualTime(step_time=0.01, write_time=0.09), jobs.tiny()
    params = _InternalCallbackParam(
        train_network=trained.train_network, dataset_sink_mode=True, batch_num=100, cur_step_num=0
    )
    context = ms.train.RunContext(params)
    with jobs.callback(tmp_path, target_overhead_percentage=3) as saver:
        saver.on_train_begin(context)
        for params.cur_epoch_num in range(1, 14):
            saver.on_train_epoch_begin(context)
            params.cur_step_num += 100
            saver.on_train_step_begin(context)
            time.advance(params.cur_step_num)
            saver.on_train_step_end(context)
            saver.on_train_epoch_end(context)
        saver.on_train_end(context)
    assert saver.stats["interval"] == 291 and saver.stats["step_time"] == pytest.approx(0.01)
    assert time.saves == [100, 400, 700, 1000, 1300]
    assert saver.latest_ckpt_file_name.endswith("p-13_100.ckpt")
