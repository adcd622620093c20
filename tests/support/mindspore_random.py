"""MindSpore trainings that draw random numbers, or whose callbacks remember something."""

import os
import random
import signal
from contextlib import suppress
from pathlib import Path

import mindspore as ms
import numpy as np
from mindspore import dataset as ds
from mindspore import nn, ops
from mindspore.dataset import vision

from keepstep.mindspore import train_or_resume
from tests.support import mindspore_jobs as jobs

ROWS, STEPS = 7, 4
"""Of an epoch. Its last batch is smaller."""


class Images:
    reads = 0

    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        Images.reads += 1
        image = np.random.RandomState(index).randint(0, 255, (4, 4, 3)).astype(np.uint8)
        return image, np.array([index / ROWS], np.float32)


class Noisy(Images):
    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        return image, label + np.float32(np.random.rand() + random.random())


class OwnNoise(Images):
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        return image, label + np.float32(self.rng.random())


class Rolling:
    epoch = 0

    def __len__(self):
        return ROWS

    def __iter__(self):
        self.epoch += 1
        return iter(np.roll(range(ROWS), self.epoch).tolist())


def data(kind):
    source = {"globals": Noisy, "workers": Noisy, "generator": OwnNoise}.get(kind, Images)()
    options = {
        "workers": dict(num_parallel_workers=2),
        "sampler": dict(sampler=Rolling()),
        "shards": dict(num_shards=1, shard_id=0),
    }
    rows = ds.GeneratorDataset(source, ["x", "y"], **options.get(kind, {}))
    crop = [vision.CenterCrop(2)]
    if kind in ("transforms", "sampler", "shards"):
        crop = [vision.RandomCrop(2), vision.RandomHorizontalFlip()]
    rows = rows.shuffle(4) if kind == "buffer" else rows
    return rows.map([*crop, vision.Rescale(1 / 255, 0)], "x", num_parallel_workers=2).batch(2)


class Net(nn.Cell):
    def __init__(self, kind):
        super().__init__()
        self.first, self.last = nn.Dense(12, 8), nn.Dense(8, 1)
        self.shared, self.other = (nn.Dropout(p=0.3 * (kind != "none")) for _ in range(2))
        self.channels = nn.Dropout2d(0.3) if kind == "channels" else nn.Identity()
        self.rows = nn.Dropout1d(0.3) if kind == "rows" else nn.Identity()
        self.has_planes = kind == "rows"
        self.flatten = ops.Flatten()
        self.has_function, self.has_noise = kind == "function", kind == "noise"
        self.noise = ops.StandardNormal(seed=int(self.has_noise))

    def construct(self, x):
        x = self.channels(x)
        x = self.shared(self.first(self.shared(self.flatten(x))))
        x = self.rows(x.expand_dims(-1)).squeeze(-1)
        if self.has_planes:
            x = ops.dropout2d(x.expand_dims(-1).expand_dims(-1), 0.2)
            x = ops.dropout3d(x.expand_dims(-1), 0.2).squeeze(-1).squeeze(-1).squeeze(-1)
        if self.has_function:
            x = ops.dropout(x, 0.5)
        if self.has_noise:
            x = ops.add(x, self.noise(x.shape))
        return self.last(self.other(self.shared(x)))


class Steering(ms.Callback):
    """Remembers in each way that callbacks do, and lets all of it reach the weights."""

    def __init__(self, net):
        self.net, self.average = net, nn.Dense(8, 1)
        self.shadow = {"bias": net.last.bias.clone()}

    def on_train_begin(self, run_context):
        self.epochs, self.losses, self.total = 0, [], ms.Tensor(0.0)

    def on_train_epoch_begin(self, run_context):
        self.epochs += 1
        rate = run_context.original_args().optimizer.learning_rate
        scale(rate, 0.9)

    def on_train_step_end(self, run_context):
        loss, bias = run_context.original_args().net_outputs, self.net.last.bias
        self.losses.append(float(loss))
        self.total = self.total + loss
        for each in (self.shadow["bias"], self.average.bias):
            scale(each, 0.5, bias.asnumpy() / 2)
        tensors = self.total, self.shadow["bias"], self.average.bias
        known = self.epochs + sum(self.losses) + np.random.rand() + sum(map(float, tensors))
        scale(bias, 1, known / 999)


def scale(parameter, factor, plus=0):
    """With NumPy 2, MindSpore cannot multiply by a Python number outside a graph."""
    ops.assign(parameter, ms.Tensor(np.asarray(parameter.asnumpy() * factor + plus, np.float32)))


def build(mode, net, seed=1):
    ms.set_context(mode=getattr(ms, f"{mode}_MODE"))
    ms.runtime.launch_blocking()
    ms.set_seed(seed)
    network = Net(net)
    optimizer = nn.Momentum(network.trainable_params(), 0.002, 0.9)
    return ms.Model(network, nn.MSELoss(), optimizer, metrics={"mae"})


class Seen(ms.Callback):
    def __init__(self, note):
        self.note = note

    def on_train_step_end(self, run_context):
        params = run_context.original_args()
        batch = b"".join(x.asnumpy().tobytes() for x in params.train_dataset_element)
        self.note((batch, float(params.net_outputs)))


def train(
    directory, epochs, kill=0, mode="PYNATIVE", net="none", rows="plain", steer=False, **options
):
    """Without ``directory`` it does not use keepstep. ``plain`` only saves."""
    if directory is None:  # With more threads, MindSpore's dropout differs from run to run.
        ms.device_context.cpu.op_tuning.threads_num(1)
    model, steps = build(mode, net), []
    callbacks = [Seen(steps.append), jobs.signal_at(kill, signal.SIGKILL)]
    if steer:
        stop = ms.train.EarlyStopping("loss", 99, 2, restore_best_weights=True)
        plateau = ms.train.ReduceLROnPlateau("loss", 0.5, 1, min_delta=99)
        callbacks += [Steering(model.predict_network), plateau, stop, ms.train.TimeMonitor()]
    ds.config.set_fast_recovery(options.get("fast", True))
    sink = dict(dataset_sink_mode=True) if options.get("sink") else {}
    every = options.get("every", 1)
    saver = [jobs.callback(directory, save_checkpoint_steps=every)] if directory else []
    if saver and not options.get("plain"):
        train_or_resume(model, epochs, data(rows), [*callbacks, *saver], **sink)
    else:
        model.train(epochs, data(rows), callbacks=[*callbacks, *saver])
    return dict(weights=jobs.weights(model), steps=steps, reads=Images.reads)


def inline_operator(x, rate):
    return ops.Dropout2D(keep_prob=1 - rate)(x.expand_dims(-1))[0]


class Masked(nn.Cell):
    """Its loss tells which of 20 elements a dropout function has kept."""

    def __init__(self, function):
        super().__init__()
        self.function = inline_operator if function == "operator" else getattr(ops, function)
        self.weight = ms.Parameter(ms.Tensor(0.0))
        self.powers = ms.Tensor(2.0 ** np.arange(20, dtype=np.float32).reshape(1, 20, 1))

    def construct(self, x, y):
        return ops.add(self.function(self.powers, 0.5).sum(), self.weight)


def masks_seen(directory, mode, function, crash):
    """Return the masks of the steps before step ``crash``, of six."""
    ms.set_context(mode=getattr(ms, f"{mode}_MODE"))
    ms.set_seed(1)
    network, steps = Masked(function), []
    model = ms.Model(network, optimizer=nn.SGD(network.trainable_params(), 0.0))
    saver = jobs.callback(directory, save_checkpoint_steps=1, async_save=False)
    with suppress(jobs.Crash):
        train_or_resume(
            model, 1, jobs.dataset(6), [jobs.crash_at(crash), Seen(steps.append), saver]
        )
    return [loss for _, loss in steps]


def drill(path, **options):
    """The real drill, of processes that need not import MindSpore anew."""
    from keepstep.drill.runner import run_drill
    from tests.drill.child import run_script

    class Forked:
        code = None

        def __init__(self, variables, output):
            if not (pid := os.fork()):
                try:
                    os.setsid()
                    run_script(str(path), variables, Path(output))
                finally:
                    os._exit(1)
            self.pid = pid

        def poll(self):
            if self.code is None and (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
                self.code = os.waitstatus_to_exitcode(ended[1])
            return self.code

    return run_drill(Forked, run=1, timeout=120, announce=print, **options)
