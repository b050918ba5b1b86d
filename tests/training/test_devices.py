"""However a batch is cut, among devices or micro-batches, the step is the whole batch's."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn

from tests.toys import (
    LINEAR,
    Net,
    arrays,
    assert_close,
    batches,
    by_hand,
    last,
    linear_loop,
    make_loop,
    mse,
    variables_of,
)

UNEVEN = batches(16, 7, 16, 2)


def outcome(checkpoint):
    metrics = dict(checkpoint.metrics["train"], seconds_per_step=0)
    return checkpoint.variables, checkpoint.optimizer_state, metrics


@pytest.mark.slow
@pytest.mark.devices(4)
def test_jit_and_fsdp_equal_one_device_with_batch_norm_and_dropout():
    model, optimizer = Net(dropout=0.3, batch_norm=True), optax.sgd(0.1, momentum=0.9)
    one = outcome(last(make_loop(model, UNEVEN, optimizer=optimizer)))
    for strategy in ("jit", "fsdp"):
        four = last(make_loop(model, UNEVEN, optimizer=optimizer, devices=None, strategy=strategy))
        assert len(four.model_params["Dense_0"]["kernel"].devices()) == 4
        assert_close(outcome(four), one)


@pytest.mark.slow
def test_pmap_equals_one_device_with_batch_norm_over_the_axis():
    plain, across = Net(batch_norm=True), Net(batch_norm=True, axis_name="cores")
    variables = variables_of(plain)
    expected, _ = by_hand(plain, variables, optax.sgd(0.1), UNEVEN)
    options = {"strategy": "pmap", "axis_name": "cores", "devices": 4}
    assert_close(last(make_loop(across, UNEVEN, init=variables, **options)).variables, expected)


class Spread(nn.Module):
    """Returns how far apart the devices' random numbers are."""

    @nn.compact
    def __call__(self, x):
        draw = jax.random.uniform(self.make_rng("dropout"))
        return jax.lax.all_gather(draw, "batch").std() + 0 * nn.Dense(1)(x)


def test_pmap_gives_each_device_its_own_keys():
    options = {"loss": lambda spread, _: spread.mean(), "strategy": "pmap", "devices": 4}
    divided, whole = make_loop(Spread(), batches(8, 3), **options)
    assert divided.loss > 0.01
    assert whole.loss == 0


def masked_mse(outputs, targets):
    mask = targets > 0
    return jnp.sum(mask * (outputs - targets) ** 2) / mask.sum(), mask.sum()


def summed(outputs, targets):
    return jnp.sum((outputs - targets) ** 2) / 10


def padded(n_rows):
    """A batch whose first quarter is nothing but padding, so that its mean is 0/0."""
    x, y = arrays(n_rows)
    return x, np.where(np.arange(n_rows)[:, None] < n_rows // 4, -1, y).astype(np.float32)


@pytest.mark.slow
@pytest.mark.parametrize("loss", [mse, masked_mse, summed])
@pytest.mark.parametrize(
    ("n_rows", "n_micro_batches", "strategy", "devices"),
    [
        (14, 4, "jit", 1),
        (3, 4, "jit", 1),
        (16, 1, "pmap", 4),
        (22, 4, "jit", 4),
        (33, 4, "pmap", 4),
    ],
)
def test_parts_equal_the_whole(loss, n_rows, n_micro_batches, strategy, devices):
    data, variables, seen = [padded(n_rows)] * 2, variables_of(LINEAR), []
    whole = (lambda *both: masked_mse(*both)[0]) if loss is masked_mse else loss
    optimizer = optax.sgd(optax.linear_schedule(0.1, 0.0, 3))
    expected, history = by_hand(LINEAR, variables, optimizer, data, whole)
    task = {
        "n_micro_batches": n_micro_batches,
        "reduction": "sum" if loss is summed else "mean",
        "metrics": {"masked": masked_mse, "plain": mse},
    }
    options = {"strategy": strategy, "devices": devices, "task": task, "on_step": seen.append}
    loop = make_loop(LINEAR, data, init=variables, optimizer=optimizer, loss=loss, **options)
    assert_close(last(loop).variables, expected)
    assert_close([progress.loss for progress in seen], [value for value, _ in history])
    both = LINEAR.apply(variables, data[0][0]), data[0][1]
    assert_close(seen[0].metrics, {"masked": masked_mse(*both)[0], "plain": mse(*both)})


def test_unequal_weights_under_pmap_with_batch_norm():
    def loss(outputs, targets):
        mask = targets > 0
        return jnp.sum(mask * (outputs - targets) ** 2) / jnp.maximum(mask.sum(), 1), mask.sum()

    plain, data = Net(batch_norm=True), [padded(16)] * 2
    variables = variables_of(plain)
    expected, _ = by_hand(plain, variables, optax.sgd(0.1), data, lambda *both: loss(*both)[0])
    across, options = Net(batch_norm=True, axis_name="batch"), {"strategy": "pmap", "devices": 4}
    assert_close(
        last(make_loop(across, data, init=variables, loss=loss, **options)).variables, expected
    )


def test_batch_norm_sees_the_micro_batches_in_turn():
    model, (x, y) = Net(batch_norm=True), arrays(8)
    variables, frozen = variables_of(model), optax.set_to_zero()
    expected, _ = by_hand(model, variables, frozen, [(x[:4], y[:4]), (x[4:], y[4:])])
    loop = make_loop(model, [(x, y)], init=variables, optimizer=frozen, task={"n_micro_batches": 2})
    assert_close(last(loop).variables, expected)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["jit", "pmap"])
def test_3000_steps_on_four_devices_finish(strategy):
    options = {"n_steps": 3000, "n_steps_per_checkpoint": 5000, "strategy": strategy}
    assert [c.step for c in linear_loop(batches(8), devices=4, **options)] == [1, 3000]


def test_fsdp_leaves_each_device_a_quarter():
    model = nn.Sequential([nn.Dense(64), nn.relu, nn.Dense(64), nn.relu, nn.Dense(2)])
    loop = make_loop(model, batches(8, 8), optimizer=optax.adam(1e-2), strategy="fsdp", devices=4)
    checkpoint = last(loop)
    leaves = jax.tree.leaves((checkpoint.model_params, checkpoint.optimizer_state))
    held = np.sum([[shard.data.nbytes for shard in leaf.addressable_shards] for leaf in leaves], 0)
    assert held.shape == (4,)
    assert held.max() <= 0.3 * sum(leaf.nbytes for leaf in leaves)
