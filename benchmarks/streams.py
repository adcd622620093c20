"""How long a resume takes to find its place in a shuffled stream of the ``datasets`` library."""

import shutil
import time
from contextlib import suppress
from itertools import islice

import datasets
from torch.utils.data import DataLoader

from benchmarks import harness
from keepstep import Every
from keepstep.torch import Run

BATCH = 100
RESUME, AGAIN = "resume, up to the first batch", "reading up to the place again"
ONE_SHARD = "reading one shard"


class Interrupted(Exception):
    pass


def rows(shards, size):
    return ({"x": size * shard + index} for shard in shards for index in range(size))


def make_loader(shards, size, buffer):
    arguments = {"shards": list(range(shards)), "size": size}
    stream = datasets.IterableDataset.from_generator(rows, gen_kwargs=arguments)
    return DataLoader(stream.shuffle(0, buffer_size=buffer), BATCH)


def batch_at(directory, loader, step):
    """Run until ``step``, and return its batch with the time at which that has come."""
    with suppress(Interrupted), Run(directory, {}, every=Every(steps=step)) as run:
        for batch in run.batches(loader):
            if run.step == step:
                found = batch["x"].tolist(), time.perf_counter()
                run.wait()
                raise Interrupted
    return found


def measure(options, targets):
    places, size, buffer = (10_000, 1_000_000), 10_000, 1000
    if options.small:
        places, size, buffer = (1000, 20_000), 500, 100
    shards, found = 2 * places[-1] // size, []
    for place in places:
        times, directory, step = harness.Samples(), options.folder / "run", place // BATCH
        batch_at(directory, make_loader(shards, size, buffer), step)
        for _ in range(options.rounds):
            loaders = [make_loader(count, size, buffer) for count in (shards, shards, 1)]
            harness.settle()
            began = time.perf_counter()
            batch, at = batch_at(directory, loaders[0], step)
            times.add(RESUME, at - began)
            with times.timed(AGAIN):
                expected = next(islice(loaders[1], step, None))
            with times.timed(ONE_SHARD):
                list(loaders[2])
            assert batch == expected["x"].tolist(), "the resume has given another batch"
        shutil.rmtree(directory)
        times.show(f"{place:,} samples in, with shards of {size:,} and a buffer of {buffer:,}")
        found.append(times)
    near, far = found
    growth = (far[RESUME] - near[RESUME]) / far[ONE_SHARD]
    targets.at_most("the far place takes longer by", growth, 1, unit=" shards")
    targets.times_below("the far resume is faster than reading again", far[RESUME], far[AGAIN], 10)


if __name__ == "__main__":
    harness.main(measure, __doc__, rounds=3)
