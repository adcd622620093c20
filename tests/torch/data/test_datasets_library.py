"""Streams of Hugging Face's ``datasets``, whose own ``state_dict`` loses samples."""

import json
import random
from itertools import islice

import datasets
import pytest
from datasets.distributed import split_dataset_by_node
from torch.utils.data import DataLoader

from keepstep.torch.data.shuffle_buffer import shuffles_alike
from keepstep.torch.data.streams import Stream
from tests.support import exactness, trainers
from tests.support.loaders import forever
from tests.support.sweeps import long
from tests.support.trainers import ON_SERVER, SERVER
from tests.support.transformers_scripts import make_trainer


def numbers(shards):
    return ({"x": 10 * shard + index} for shard in shards for index in range(4))


def script(open_run, point, buffer, **options):
    stream = datasets.IterableDataset.from_generator(numbers, gen_kwargs={"shards": [0, 1]})
    stream = stream.shuffle(0, buffer_size=buffer) if buffer else stream
    loader = DataLoader(stream, batch_size=2, **options) if options else stream
    with open_run({}) as run:
        for epoch in run.epochs(3):
            stream.set_epoch(epoch)
            for batch in run.batches(loader):
                run.vars.setdefault("seen", []).append(batch["x"])
                point(run, "step", epoch, run.batch)
    return run.vars["seen"]


@ON_SERVER
@pytest.mark.parametrize(
    "options",
    [
        dict(buffer=0, num_workers=0),
        dict(buffer=3, num_workers=0),
        dict(buffer=3, num_workers=2),
        dict(buffer=3, num_workers=2, persistent_workers=True),
        dict(buffer=3),
    ],
    ids=str,
)
def test_no_sample_is_lost_or_moved(tmp_path, monkeypatch, options):
    monkeypatch.setattr(exactness.processes, "call", SERVER.call)  # It has imported datasets.
    exactness.assert_exact(script, tmp_path, strides=(3,), **options)


def rows(shards, size, log=None):
    for shard in shards:
        for index in range(size):
            if log is not None:
                with open(log, "a") as file:
                    file.write(".")
            yield {"x": size * shard + index}


def generated(shards=4, size=13, log=None):
    arguments = {"shards": list(range(shards)), "size": size, "log": log}
    return datasets.IterableDataset.from_generator(rows, gen_kwargs=arguments)


def tables(shards=4, size=13):
    return datasets.Dataset.from_dict({"x": range(shards * size)}).to_iterable_dataset(shards)


def shuffled(stream, size=8, **options):
    return stream.shuffle(0, buffer_size=size, **options)


def packed(stream):
    return stream.map(
        lambda batch: {"x": [*batch["x"], -sum(batch["x"])]}, batched=True, batch_size=5
    )


def mixed(stream, **options):
    other = shuffled(stream.map(lambda row: {"x": -row["x"]}).take(20), 4)
    return datasets.interleave_datasets([shuffled(stream), other], **options)


PIPELINES = {
    "shuffled": shuffled,
    "one_shard_at_a_time": lambda s: shuffled(s, 5, max_buffer_input_shards=1),
    "buffer_of_one": lambda s: shuffled(s, 1),
    "buffer_of_all": lambda s: shuffled(s, 99),
    "shuffled_twice": lambda s: shuffled(shuffled(s), 5),
    "packed_then_shuffled": lambda s: shuffled(packed(s)),
    "shuffled_then_packed": lambda s: packed(shuffled(s, 30)),
    "filtered": lambda s: shuffled(s.filter(lambda row: row["x"] % 3)).map(lambda row: row),
    "numbered": lambda s: shuffled(s).map(lambda row, at: {"at": at}, with_indices=True),
    "formatted": lambda s: shuffled(s, 30).with_format("numpy"),
    "formatted_and_packed": lambda s: packed(shuffled(s.with_format("numpy"), 30)),
    "shards_by_node": lambda s: split_dataset_by_node(shuffled(s), 1, 2),
    "samples_by_node": lambda s: split_dataset_by_node(shuffled(s, 30), 1, 3).with_format("numpy"),
    "in_turns": mixed,
    "at_random": lambda s: mixed(
        s, probabilities=[0.6, 0.4], seed=1, stopping_strategy="all_exhausted"
    ),
    "repeated": lambda s: shuffled(s).skip(3).take(20).repeat(2),
    "joined": lambda s: shuffled(datasets.concatenate_datasets([s, packed(s)])),
}


def test_the_library_shuffles_as_keepstep_does():
    assert shuffles_alike(), "update keepstep.torch.data.shuffle_buffer and .private"


@pytest.mark.parametrize("stride", [17, long(1)])
@pytest.mark.parametrize("source", [generated, tables])
@pytest.mark.parametrize("name", PIPELINES)
def test_each_state_leads_back_to_its_place(name, source, stride):
    stream = PIPELINES[name](source())
    stream.set_epoch(1)
    expected, seen, state = list(stream), [], ""
    while True:
        resumed = Stream(stream)
        resumed.load_state_dict(state)
        seen += (part := list(islice(resumed, stride)))
        state = resumed.state_dict()
        assert seen == expected[: len(seen)] and json.loads(state)
        if len(part) < stride:
            break
    assert seen == expected


def jittered(row):
    return {"x": row["x"] + random.random()}


def without_repeats(stream):
    seen = set()
    return stream.filter(lambda row: not (row["x"] % 9 in seen or seen.add(row["x"] % 9)))


@pytest.mark.parametrize(
    ("make", "has_place"),
    [
        (lambda s: shuffled(s).map(jittered), True),
        (lambda s: shuffled(s.map(jittered)), False),
        (without_repeats, False),
    ],
)
def test_a_stream_tells_no_place_if_its_work_cannot_be_repeated(make, has_place):
    stream = Stream(make(generated()))
    assert len(list(islice(stream, 3))) == 3 and bool(stream.state_dict()) == has_place


def far_in(open_run, point, log, how, workers, early=False):
    stream = generated(40, 10, log).map(jittered) if early else generated(40, 10, log)
    stream = shuffled(stream, max_buffer_input_shards=1).map(jittered)
    loader = DataLoader(stream, batch_size=20, num_workers=workers)
    with open_run({"loader": loader} if how == "state" else {}) as run:
        batches = forever(loader)
        for item in run.steps(20) if how == "state" else run.batches(loader):
            point(run, "step", run.step)
            batch = next(batches) if how == "state" else item
            run.vars.setdefault("seen", []).append((batch["x"], random.random()))
    return run.vars["seen"]


@ON_SERVER
@pytest.mark.parametrize(
    ("how", "workers", "early"),
    [
        *(("batches", 2, False), ("state", 0, False)),
        *(long("batches", 0, False), long("state", 2, False)),
        *(long("batches", 0, True), long("batches", 2, True)),
    ],
)
def test_only_random_work_before_the_buffer_is_read_again(
    tmp_path, monkeypatch, how, workers, early
):
    monkeypatch.setattr(exactness.processes, "call", SERVER.call)
    log = tmp_path / "log"
    options = {"log": str(log), "how": how, "workers": workers, "early": early}
    expected = exactness.launch(far_in, options).result
    exactness.launch(far_in, options, tmp_path / "run", ("step", 17))
    log.write_text("")
    last = exactness.launch(far_in, options, tmp_path / "run")
    assert last.result == expected and last.told("warning") == []
    assert len(log.read_text()) == 400 if early else 60 <= len(log.read_text()) < 160


def tokens(row):
    return dict.fromkeys(["input_ids", "labels"], (row["x"] % 32, row["x"] // 32, 1))


def trainer_on(job, log, **arguments):
    stream = shuffled(generated(40, 10, log), max_buffer_input_shards=1)
    sizes = {"per_device_train_batch_size": 20, "max_steps": 23, "eval_strategy": "no"}
    trainer = make_trainer(job, data="stream", **sizes, **arguments)
    trainer.train_dataset = stream.map(tokens, remove_columns="x")
    trainer.train()
    return trainer.model


@ON_SERVER
@pytest.mark.parametrize("workers", [0, long(2)])
def test_the_trainer_does_not_read_its_stream_again(tmp_path, workers):
    log = tmp_path / "log"
    options = {"log": str(log), "dataloader_num_workers": workers}
    expected = trainers.launch(trainer_on, options).result
    trainers.launch(trainer_on, options, tmp_path / "run", ("step", 18))
    log.write_text("")
    last = trainers.launch(trainer_on, options, tmp_path / "run")
    assert last.result == expected and last.told("warning") == []
    assert len(log.read_text()) < 340
