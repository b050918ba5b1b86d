"""SINGD on the advanced notebook's model and groups, with a refresh at every step."""

import functools

import optax

from benchmarks.peers import loops
from benchmarks.peers.race import Peer, Race
from flax_extra.model import SmallCNN
from flax_extra.optimizer import label_by_layer, singd

BATCHES = loops.random_batches(100, (48, 28, 28, 1))
RATE = 5e-4
OPTIONS = {"damping": 1e-4, "momentum": 0.9, "weight_decay": 1e-2, "lr_cov": 1e-2, "alpha1": 0.5}


def ours(conv, dense):
    groups = {
        kind: singd(RATE, update_every=1, structures=(structure, structure), **OPTIONS)
        for kind, structure in {"conv": conv, "dense": dense}.items()
    }
    groups["other"] = optax.adamw(RATE, weight_decay=1e-2)
    apply = functools.partial(SmallCNN().apply, train=True)
    optimizer = optax.partition(groups, label_by_layer)
    return loops.train_loop(SmallCNN(), optimizer, BATCHES, apply=apply)


def theirs(conv, dense, n_steps=50):
    import torch
    from singd.optim.optimizer import SINGD
    from torch import nn

    model = nn.Sequential(
        *(nn.Conv2d(1, 3, 5, stride=2), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(432, 200), nn.BatchNorm1d(200)),
        *(nn.Linear(200, 50), nn.ReLU(), nn.Linear(50, 10)),
    ).to(loops.torch_device())

    def params_of(kind):
        return [param for layer in model if type(layer) is kind for param in layer.parameters()]

    groups = [
        {"params": params_of(nn.Conv2d), "structures": (conv, conv)},
        {"params": params_of(nn.Linear), "structures": (dense, dense)},
    ]
    optimizers = [
        SINGD(model, groups, lr=RATE, T=1, warn_unsupported=False, **OPTIONS),
        torch.optim.AdamW(params_of(nn.BatchNorm1d), RATE, weight_decay=1e-2),
    ]
    return loops.torch_loop(model, optimizers, loops.channels_first(BATCHES[:n_steps]))


PEER = Peer("singd", lambda: theirs("dense", "diagonal"))
RACES = [Race("SINGD, the notebook's groups", lambda: ours("dense", "diagonal"), [PEER])]
