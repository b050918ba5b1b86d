"""All layers share their conditionals, and devices exchange statistics only inside them."""

import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from flax_extra.optimizer import auto_singd, dynamic_loss_scale, singd, value_and_grad
from tests.equations import equations
from tests.optimizer.cases import assert_close, make_step, random_params, train

pytestmark = pytest.mark.usefixtures("quick_compilation")
X = np.random.default_rng(0).normal(size=(8, 4)).astype(np.float32)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        return nn.Dense(4)(jnp.tanh(nn.Dense(7)(x))), None


class Network(nn.Module):
    kind: str

    @nn.compact
    def __call__(self, x):
        if self.kind == "scan":
            scanned = nn.scan(Block, {"params": 0}, split_rngs={"params": True}, length=2)
            return scanned()(x, None)[0]
        for index in range(2):
            x, _ = (nn.remat(Block) if self.kind == "remat" else Block)(name=str(index))(x)
        return x


def problem(kind):
    model = Network(kind)
    return lambda p, x: jnp.sin(model.apply({"params": p}, x)).mean(), random_params(model, X)


def count(name, jaxpr):
    return sum(eqn.primitive.name == name for eqn in equations(jaxpr))


@pytest.mark.parametrize("make", [singd, auto_singd])
@pytest.mark.parametrize("kind", ["plain", "remat", "scan"])
def test_one_conditional_measures_all_layers_and_one_refreshes_them(kind, make):
    (loss_fn, params), optimizer = problem(kind), make(0.1)
    state = jax.eval_shape(optimizer.init, params)
    assert count("cond", jax.make_jaxpr(make_step(optimizer, loss_fn))(params, state, X)) == 2


@pytest.mark.parametrize(("intervals", "expected"), [((3, 3), 1), ((3, 5), 2), ((1, 5), 1)])
def test_groups_that_refresh_together_are_measured_together(intervals, expected):
    loss_fn, params = problem("plain")
    groups = {str(i): singd(0.1, update_every=steps) for i, steps in enumerate(intervals)}
    state = jax.eval_shape(optax.partition(groups, {"0": "0", "1": "1"}).init, params)
    jaxpr = jax.make_jaxpr(lambda state: value_and_grad(loss_fn, state)(params, X))(state)
    assert count("cond", jaxpr) == expected


@pytest.mark.slow
def test_remat_changes_no_step_between_refreshes():
    groups = {str(i): singd(0.5, update_every=2 + i, lr_cov=0.3) for i in range(2)}
    optimizer = optax.partition(groups, {"0": "0", "1": "1"})
    plain, recomputed = (train(optimizer, *problem(kind), [X] * 4) for kind in ("plain", "remat"))
    assert_close(recomputed, plain, 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["plain", "scan"])
@pytest.mark.parametrize("mapping", ["jit", "shard_map"])
@pytest.mark.devices(2)
def test_devices_exchange_statistics_only_on_a_refresh(mapping, kind):
    (loss_fn, params), optimizer = problem(kind), singd(0.5, update_every=2, lr_cov=0.3)
    mesh, whole = Mesh(np.array(jax.devices()[:2]), "batch"), PartitionSpec()
    step = make_step(optimizer, loss_fn, axis_name=None if mapping == "jit" else "batch")
    if mapping == "shard_map":
        specs = {"in_specs": (whole, whole, PartitionSpec("batch")), "out_specs": whole}
        step = jax.shard_map(step, mesh=mesh, **specs)
    x = jax.device_put(X, NamedSharding(mesh, PartitionSpec("batch")))
    carry = jax.device_put((params, optimizer.init(params)), NamedSharding(mesh, whole))
    compiled = jax.jit(step).lower(*carry, x).compile()

    # Only the statistics of the hidden layer have a side of 7 or 8 twice.
    computations = compiled.as_text().split("\n\n")
    exchanging = [text for text in computations if re.search(r"[\[,]8,8\].* all-reduce", text)]
    assert len(exchanging) == 1
    assert not exchanging[0].lstrip().startswith("ENTRY")
    for _ in range(3):
        carry = jax.block_until_ready(compiled(*carry, x))
    assert_close(carry[0], train(optimizer, loss_fn, params, [X] * 3), 1e-5)


def test_unrolled_blocks_keep_what_remat_saves():
    @jax.checkpoint
    def block(x, layer):
        return jnp.tanh(x @ layer["up"]["kernel"]) @ layer["down"]["kernel"]

    def loss_fn(params, x):
        for layer in params:
            x = block(x, layer)
        return x.mean()

    params = [{"up": {"kernel": np.ones((4, 64))}, "down": {"kernel": np.ones((64, 4))}}] * 3
    state = jax.eval_shape(singd(0.1).init, params)
    jaxpr = jax.make_jaxpr(lambda state: value_and_grad(loss_fn, state)(params, X))(state)
    [conditional] = [eqn for eqn in jaxpr.eqns if eqn.primitive.name == "cond"]
    assert (8, 64) not in [operand.aval.shape for operand in conditional.invars]


@pytest.mark.slow
def test_a_convolution_under_remat_gets_the_same_steps_with_and_without_jit():
    model, optimizer = nn.Conv(2, (3,)), dynamic_loss_scale(auto_singd(0.1, update_every=2))
    params, x = random_params(model, X[..., None]), X[..., None]

    def loss_fn(params, x):
        return jnp.sin(model.apply({"params": params}, x)).mean()

    expected = train(optimizer, loss_fn, params, [x] * 2)
    assert_close(train(optimizer, jax.checkpoint(loss_fn), params, [x] * 2), expected, 1e-6)
    step, carry = make_step(optimizer, jax.checkpoint(loss_fn)), (params, optimizer.init(params))
    assert_close(step(*step(*carry, x), x)[0], expected, 1e-6)
