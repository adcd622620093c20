"""A MindSpore classifier. Kill it at any moment, and run it again."""

import mindspore as ms
import numpy as np
from mindspore import nn

from keepstep.mindspore import AdaptiveCheckpointConfig, AdaptiveModelCheckpoint, train_or_resume


def rings(count, seed):
    """Points in a square, to be told apart by their distance from its centre."""
    points = np.random.default_rng(seed).uniform(-1, 1, (count, 2)).astype(np.float32)
    labels = np.digitize(np.hypot(*points.T), [0.5, 0.9])
    return ms.dataset.NumpySlicesDataset((points, np.eye(3, dtype=np.float32)[labels])).batch(32)


ms.set_context(mode=ms.GRAPH_MODE)
ms.set_seed(0)
network = nn.SequentialCell(nn.Dense(2, 64), nn.ReLU(), nn.Dense(64, 3))
loss = nn.SoftmaxCrossEntropyWithLogits(reduction="mean")
model = ms.Model(network, loss, nn.Adam(network.trainable_params(), 0.01), metrics={"accuracy"})

config = AdaptiveCheckpointConfig(target_overhead_percentage=3, learn_failure_rate=True)
checkpoint = AdaptiveModelCheckpoint(prefix="rings", directory="runs/rings", config=config)
train_or_resume(model, 10, rings(2048, seed=1), callbacks=[checkpoint])

print(f"accuracy: {model.eval(rings(512, seed=2))['accuracy']:.3f}")
