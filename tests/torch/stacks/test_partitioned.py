"""FSDP1 and ZeroRedundancyOptimizer in a Run's state."""

import pytest
import torch
from torch.distributed.optim import ZeroRedundancyOptimizer

from keepstep.torch import Run, load, save
from tests.support.jobs import results, told
from tests.support.partitioned import Fsdp, build, stored, train
from tests.support.stacks import ON_SERVER, assert_exact, assert_in_parts, launch, steps
from tests.support.sweeps import long

pytestmark = ON_SERVER
EVERY = range(1, 8)


@pytest.mark.parametrize(
    ("kind", "size", "options", "kills"),
    [
        ("flat", 2, dict(no_sync=True), [3]),
        ("original", 2, {}, [3]),
        ("redundancy", 2, dict(no_sync=True), [3]),
        ("fsdp", 2, dict(no_sync=True), [3]),
        long("flat", 3, {}, EVERY),
        long("flat", 2, dict(mixed=True, no_sync=True, strategy="SHARD_GRAD_OP"), EVERY),
        long("original", 3, dict(no_sync=True), EVERY),
        long("original", 2, dict(mixed=True, strategy="SHARD_GRAD_OP"), EVERY),
        long("original", 1, {}, [3]),
        long("redundancy", 3, {}, EVERY),
    ],
)
def test_partitioned_state_resumes_exactly_and_loads_whole(tmp_path, kind, size, options, kills):
    kills = steps(size, *kills)
    expected = assert_exact(train, size, tmp_path, kills, kind=kind, **options)
    whole = stored(load(tmp_path))
    assert whole["moments"] == expected[0][0]["moments"]
    if not options.get("mixed"):  # FSDP gathers the buffers in another type.
        assert whole == expected[0][0]
    if size > 1:
        assert_in_parts(tmp_path, size, "optimizer")


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (("original", 2), ("flat", 3)),
        (("flat", 2), ("tp", 2)),
        long(("redundancy", 2), ("redundancy", 3)),
        long(("redundancy", 2), ("redundancy", 1)),
        long(("flat", 2), ("flat", 1)),
        long(("flat", 2), ("original", 3)),
        long(("original", 2), ("plain", 1)),
        long(("original", 3), ("fsdp", 2)),
        long(("tp", 2), ("original", 3)),
        long(("plain", 1), ("flat", 2)),
    ],
)
def test_weights_and_moments_are_exact_under_other_sharding(tmp_path, before, after):
    saved = results(launch(train, before[1], tmp_path, dict(kind=before[0], epochs=1)))[0][0]
    resumed = launch(train, after[1], tmp_path, dict(kind=after[0], look=True))
    final = results(resumed)[0][0]
    assert told(resumed, "entered") == [saved] * after[1]
    assert final != saved and stored(load(tmp_path))["weights"] == final["weights"]


def misuse(rank):
    model, optimizer = build("flat", rank)
    image = torch.nn.Conv2d(2, 2, 3).to(memory_format=torch.channels_last)
    overlapping = ZeroRedundancyOptimizer(
        torch.nn.Linear(2, 2).parameters(), torch.optim.Adam, overlap_with_ddp=True
    )
    for attempt in (
        lambda: Run(rank.directory, dict(optimizer=optimizer)),
        lambda: Run(rank.directory, dict(model=model.module)),
        lambda: Run(rank.directory, dict(model=Fsdp(image, device_id=torch.device("cpu")))),
        lambda: Run(rank.directory, dict(optimizer=overlapping)),
        lambda: save(rank.directory, dict(model=model)),
    ):
        with pytest.raises(Exception) as caught:
            attempt()
        yield str(caught.value)


def refusals(rank):
    return list(misuse(rank))


def test_what_cannot_be_saved_in_parts_is_refused_with_its_cause(tmp_path):
    causes = ["not given with it", "Give the wrapper", "channels_last", "overlap_with_ddp", "a Run"]
    for message, cause in zip(results(launch(refusals, 2, tmp_path))[1], causes, strict=True):
        assert cause in message
