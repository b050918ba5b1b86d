"""The scripts that wrote the runs in this folder, with release b304279. Never write them again.

That release trained each of them with a warning at most. A new run of each now differs or is
refused, and the stored one must go on.
"""

from functools import partial

import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from flax import nnx

from flax_extra.checkpoint import CheckpointFileReader, CheckpointFileWriter
from flax_extra.nnx import adapt
from flax_extra.training import TrainLoop, TrainTask

X = np.arange(8, dtype=np.float32).reshape(4, 2) / 8


class AuxiliaryHead(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        outputs = nn.Dense(1, name="head")(x)
        return outputs + nn.Dense(1, name="auxiliary")(x) if train else outputs


class Counting(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        if train:
            self.variable("counters", "calls", jnp.zeros, ()).value += 1
        return nn.Dense(1)(x)


def fixed_norm(rngs):
    return nnx.BatchNorm(2, use_running_average=True, rngs=rngs)


NORM = adapt(fixed_norm)
SCRIPTS = {
    "auxiliary_head": (AuxiliaryHead().init, AuxiliaryHead().apply),
    "counter": (Counting().init, partial(Counting().apply, train=True)),
    "nnx_norm": (NORM.init, NORM.apply),
}


def run(name, folder, n_steps):
    init, apply = SCRIPTS[name]
    task = TrainTask(apply, optax.sgd(0.1), lambda y: ((y - 1) ** 2).mean(), [(X, ())])
    reader = CheckpointFileReader(folder, target=init)
    loop = TrainLoop(reader, task, 0, n_steps=n_steps, devices=1, stdout=False)
    with CheckpointFileWriter(folder) as write:
        *_, last = loop
        return write(last)
