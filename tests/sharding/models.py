"""One small network, with each kind of annotation, and the meshes to train it on."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax import nnx
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from flax_extra._internal.trees import by_name, with_leaves
from flax_extra.nnx import adapt

VOCAB_SIZE, WIDTH, HIDDEN = 7, 8, 16
RULES = (("mlp", "model"), ("embed", None), ("rows", "data"))
SPECS = {"params/up/kernel": P(None, "model"), "params/down/kernel": P("model", None)}


def mesh_of(*shape, names=("data", "model"), explicit=False):
    kind = AxisType.Explicit if explicit else AxisType.Auto
    return Mesh(np.reshape(jax.devices()[:4], shape), names, axis_types=(kind,) * len(shape))


def pattern(_key, shape, dtype=jnp.float32):
    """An initialiser that ignores its key, so that Linen and NNX start from the same weights."""
    return jnp.asarray(np.random.default_rng(shape).normal(0, 0.4, shape), dtype)


class Linen(nn.Module):
    kind: str = "plain"
    axis: str = "model"

    @nn.compact
    def __call__(self, tokens):
        up = down = pattern
        if self.kind == "linen":
            up = nn.with_partitioning(pattern, (None, self.axis))
            down = nn.with_partitioning(pattern, (self.axis, None))
        elif self.kind == "logical":
            up = nn.with_logical_partitioning(pattern, ("embed", "mlp"))
            down = nn.with_logical_partitioning(pattern, ("mlp", "embed"))
        x = nn.Embed(VOCAB_SIZE, WIDTH, embedding_init=pattern, name="embed")(tokens)
        x = nn.tanh(nn.Dense(HIDDEN, kernel_init=up, name="up")(x))
        if self.kind == "logical":
            x = nn.with_logical_constraint(x, ("rows", "mlp"))
        return nn.Dense(VOCAB_SIZE, kernel_init=down, name="down")(x)


class NNX(nnx.Module):
    def __init__(self, rngs):
        up = nnx.with_partitioning(pattern, (None, "model"))
        down = nnx.with_partitioning(pattern, ("model", None))
        self.embed = nnx.Embed(VOCAB_SIZE, WIDTH, embedding_init=pattern, rngs=rngs)
        self.up = nnx.Linear(WIDTH, HIDDEN, kernel_init=up, rngs=rngs)
        self.down = nnx.Linear(HIDDEN, VOCAB_SIZE, kernel_init=down, rngs=rngs)

    def __call__(self, tokens):
        return self.down(nnx.tanh(self.up(self.embed(tokens))))


def batches(*sizes):
    rng = np.random.default_rng(0)
    return [tuple(rng.integers(0, VOCAB_SIZE, (2, size), np.int32)) for size in sizes]


def init_and_apply(kind, mesh=None):
    """Returns what a loop takes as `init`, and `apply`."""
    model = adapt(NNX) if kind == "nnx" else Linen(kind)
    if kind != "sharded":
        return model.init, model.apply
    with jax.set_mesh(None):
        variables = jax.jit(model.init)(jax.random.key(0), np.zeros(1, np.int32))
    named = by_name(variables)
    placed = {n: jax.device_put(named[n], NamedSharding(mesh, spec)) for n, spec in SPECS.items()}
    return with_leaves(variables, placed), model.apply


def shard_shapes(tree):
    return {name: leaf.sharding.shard_shape(leaf.shape) for name, leaf in by_name(tree).items()}
