"""Dropout, random transforms and other callbacks, through real kills."""

import signal

import numpy as np
import pytest

from tests.support.mindspore_server import Lazy, call_function, forked, warnings

jobs, api = Lazy("tests.support.mindspore_jobs"), Lazy("keepstep.mindspore")
scripts, ms = Lazy("tests.support.mindspore_random"), Lazy("mindspore")
STEPS = 4
long = pytest.mark.long


def _train(directory, epochs, options):
    return scripts.train(directory, epochs, **options)


def train(directory, epochs, **options):
    return call_function(_train, directory, epochs, options)


def killed(directory, epochs, kills, **options):
    """Return the last launch. Each one before it dies in a step, before that is saved."""
    for step in kills:
        ended = train(directory, epochs, kill=step, **options)
        assert (ended.code, ended.warnings) == (-signal.SIGKILL, []), ended.error
    return train(directory, epochs, **options)


@pytest.mark.parametrize(
    ("options", "kills"),
    [
        (dict(mode="GRAPH", net="dropout", rows="transforms"), [7]),
        (dict(net="function", rows="globals"), [3, 5, 10]),
        (dict(steer=True, rows="transforms"), [3, 5, 10]),
        *(
            pytest.param(dict(mode=mode, net="dropout", steer=True), range(2, 13), marks=long)
            for mode in ("GRAPH", "PYNATIVE")
        ),
    ],
    ids=str,
)
def test_it_ends_with_the_bits_of_a_run_without_keepstep(tmp_path, options, kills):
    epochs = 9 if options.get("steer") else 3  # EarlyStopping ends that after three.
    expected, last = train(None, epochs, **options), killed(tmp_path, epochs, kills, **options)
    assert len(expected.result["steps"]) == 3 * STEPS and last.warnings == []
    assert last.result["steps"] == expected.result["steps"][kills[-1] - 1 :]
    assert last.result["weights"] == expected.result["weights"]


@pytest.mark.parametrize(
    ("rows", "epochs"),
    [
        ("transforms", 19),
        pytest.param("transforms", 81, marks=long),
        *(
            pytest.param(rows, 19, marks=long)
            for rows in ("buffer", "globals", "generator", "workers", "sampler", "shards")
        ),
    ],
)
def test_a_late_resume_is_exact_and_reads_only_its_own_epoch(tmp_path, rows, epochs):
    options, total = dict(net="channels", rows=rows), epochs * STEPS
    whole = train(tmp_path / "whole", epochs, every=999, **options).result
    last = killed(tmp_path / "cut", epochs, [total], every=total - 2, **options)
    assert last.result["steps"] == whole["steps"][-2:] and last.warnings == []
    assert last.result["weights"] == whole["weights"] and last.result["reads"] <= 7
    batches = [batch for batch, _ in whole["steps"]]
    assert len({tuple(batches[at : at + STEPS]) for at in range(0, total, STEPS)}) == epochs


@pytest.mark.parametrize(
    "options", [dict(rows="plain"), pytest.param(dict(rows="transforms", fast=False), marks=long)]
)
def test_with_no_random_stage_or_no_fast_recovery_all_epochs_are_mindspores(tmp_path, options):
    last = killed(tmp_path, 18, [71], every=70, net="dropout", **options)
    expected = train(None, 18, net="dropout", **options).result
    assert last.result["weights"] == expected["weights"] and last.warnings == []


def test_what_model_train_saved_resumes_quickly_with_new_numbers_and_a_warning(tmp_path):
    options = dict(rows="transforms", every=66)
    assert train(tmp_path, 18, kill=67, plain=True, **options).code == -signal.SIGKILL
    first, last = train(None, 1, **options).result, train(tmp_path, 18, **options)
    (warning,) = last.warnings
    assert "not exact" in warning and "RandomCrop" in warning and last.result["reads"] <= 14
    assert not {batch for batch, _ in last.result["steps"]} & {b for b, _ in first["steps"][:4]}


@pytest.mark.parametrize(
    ("mode", "net", "named"),
    [
        ("PYNATIVE", "noise", "StandardNormal"),
        pytest.param("GRAPH", "function", "ops.dropout", marks=long),
    ],
)
def test_an_operator_that_cannot_be_restored_is_named(tmp_path, mode, net, named):
    (warning,) = killed(tmp_path, 1, [3], mode=mode, net=net).warnings
    assert "not exact" in warning and named in warning


@pytest.mark.parametrize("mode", ["PYNATIVE", pytest.param("GRAPH", marks=long)])
def test_dropout_of_channels_by_a_function_continues_its_masks(tmp_path, mode):
    whole = train(tmp_path / "whole", 2, mode=mode, net="rows")
    last = killed(tmp_path / "cut", 2, [4], mode=mode, net="rows")
    assert last.result["steps"] == whole.result["steps"][3:] and last.warnings == []
    assert last.result["weights"] == whole.result["weights"]


@long
def test_in_sink_mode_no_resume_repeats_an_earlier_epochs_transforms(tmp_path):
    launches = [train(tmp_path, epochs, rows="transforms", sink=True) for epochs in (1, 2, 3)]
    assert len({tuple(batch for batch, _ in each.result["steps"]) for each in launches}) == 3
    assert all(len(each.result["steps"]) == STEPS for each in launches)


def _masks_seen(directory, mode, function, kill):
    return scripts.masks_seen(directory, mode, function, kill)


@pytest.mark.parametrize(
    ("mode", "function"),
    [
        ("PYNATIVE", "dropout1d"),
        pytest.param("PYNATIVE", "operator", marks=long),
        *(pytest.param("GRAPH", each, marks=long) for each in ("dropout1d", "dropout", "operator")),
    ],
)
def test_no_mask_of_a_function_comes_twice(tmp_path, mode, function):
    masks = [
        mask
        for kill in (3, 5, 0)
        for mask in call_function(_masks_seen, tmp_path, mode, function, kill).result
    ]
    assert len(masks) == len(set(masks)) == 6


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@forked
def test_the_masks_are_those_of_mindspores_kernel_with_one_thread(dtype):
    ms.device_context.cpu.op_tuning.threads_num(1)
    dropout = Lazy("keepstep.mindspore.exact.dropout")
    theirs, ours = ms.ops.Dropout(0.7, 5, 9), dropout.Dropout(dropout.Masks(0.7, (5, 9)))
    for shape in [(3, 9001), (5,)] * 4:
        x = ms.Tensor(np.random.default_rng(0).normal(size=shape).astype(dtype))
        for mine, expected in zip(ours(x), theirs(x), strict=True):
            assert np.array_equal(mine.asnumpy(), expected.asnumpy())


@forked
def test_a_network_that_has_trained_past_its_checkpoint_draws_the_same_masks_again(tmp_path):
    ms.device_context.cpu.op_tuning.threads_num(1)
    whole = scripts.build("GRAPH", "dropout")
    whole.train(1, jobs.dataset(6).map(lambda x: x.repeat(3, -1), "column_0"))
    model, saver = (
        scripts.build("GRAPH", "dropout"),
        jobs.callback(tmp_path, save_checkpoint_steps=3),
    )
    rows = jobs.dataset(6).map(lambda x: x.repeat(3, -1), "column_0")
    with pytest.raises(jobs.Crash):
        api.train_or_resume(model, 1, rows, [saver, jobs.crash_at(5)])
    assert api.train_or_resume(model, 1, rows, saver) == 3
    assert jobs.weights(model) == jobs.weights(whole) and not warnings, warnings
    assert type(model.predict_network.shared.dropout) is ms.ops.Dropout
