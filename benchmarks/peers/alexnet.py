"""AlexNet's full path with SGD. The Flax models run in the same hand-written loop."""

import optax
from flax import linen as nn

from benchmarks.peers import loops
from benchmarks.peers.race import Peer, Race
from flax_extra.model import AlexNet

BATCHES = loops.random_batches(2, (32, 224, 224, 3), n_classes=1000)


class StockAlexNet(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.max_pool(nn.relu(nn.Conv(64, (11, 11), 4, "VALID")(x)), (3, 3), (2, 2))
        x = nn.max_pool(nn.relu(nn.Conv(192, (5, 5))(x)), (3, 3), (2, 2))
        for features in (384, 256, 256):
            x = nn.relu(nn.Conv(features, (3, 3))(x))
        x = nn.max_pool(x, (3, 3), (2, 2)).reshape(len(x), -1)
        for _ in range(2):
            x = nn.relu(nn.Dense(4096)(x))
        return nn.Dense(1000)(x)


def in_flax(model):
    return lambda: loops.tuned_loop(model, optax.sgd(1e-3), BATCHES)


def in_torch(channels_last=False, images=BATCHES):
    import torch
    from torch import nn

    def conv(*args, **options):
        return nn.Sequential(nn.Conv2d(*args, **options), nn.ReLU(inplace=True))

    model = nn.Sequential(
        *(conv(3, 64, 11, stride=4), nn.MaxPool2d(3, 2)),
        *(conv(64, 192, 5, padding=2), nn.MaxPool2d(3, 2)),
        *(conv(*channels, 3, padding=1) for channels in ((192, 384), (384, 256), (256, 256))),
        *(nn.MaxPool2d(3, 2), nn.Flatten()),
        *(nn.Linear(6400, 4096), nn.ReLU(inplace=True)),
        *(nn.Linear(4096, 4096), nn.ReLU(inplace=True)),
        nn.Linear(4096, 1000),
    ).to(loops.torch_device())
    batches = loops.channels_first(images)
    if channels_last:
        model = model.to(memory_format=torch.channels_last)
        batches = [(x.transpose(0, 3, 1, 2), y) for x, y in images]
    return loops.torch_loop(model, [torch.optim.SGD(model.parameters(), 1e-3)], batches)


PEERS = [
    Peer("stock Flax", in_flax(StockAlexNet())),
    Peer("PyTorch", in_torch),
    Peer("PyTorch, channels last", lambda: in_torch(channels_last=True)),
]
RACES = [Race("AlexNet, batch 32", in_flax(AlexNet()), PEERS)]
