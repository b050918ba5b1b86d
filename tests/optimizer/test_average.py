import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib

from flax_extra.checkpoint import Checkpoint, CheckpointFileReader, CheckpointFileWriter
from flax_extra.optimizer import average_weights, dynamic_loss_scale
from tests.toys import assert_close, assert_same

PARAMS = {"a": np.array([1, -2], np.float32), "b": {"c": np.array([3], np.float32)}}


def numpy_average(history, decay):
    weights = decay ** np.arange(len(history), dtype=float)[::-1]
    return jax.tree.map(lambda *xs: np.average(np.array(xs, float), 0, weights), *history)


def descend(optimizer, n_steps=5, params=PARAMS):
    """Returns the weights after each step on a moving target, and the last state."""

    def step(carry, number):
        params, state = carry
        grads = jax.tree.map(lambda x: (x - jnp.sin(number)).astype(x.dtype), params)
        updates, state = optimizer.update(grads, state, params)
        params = optax.apply_updates(params, updates)
        return (params, state), params

    run = jax.jit(lambda p: jax.lax.scan(step, (p, optimizer.init(p)), jnp.arange(n_steps)))
    (_, state), stacked = jax.device_get(run(params))
    return [jax.tree.map(lambda x, i=i: x[i], stacked) for i in range(n_steps)], state


@pytest.mark.parametrize(
    ("decay", "n_steps"), [(0, 3), (0.5, 1), (0.9, 7), (0.99999, 3), (0.999, 3000), (1, 7)]
)
def test_the_average_equals_numpys_and_the_updates_are_inners(decay, n_steps):
    history, state = descend(average_weights(optax.sgd(0.3), decay), n_steps)
    assert_close(state.average, numpy_average(history, decay), 1e-6)
    assert_same(history[-1], descend(optax.sgd(0.3), n_steps)[0][-1])


def test_half_precision_weights_are_averaged_in_float32():
    half = jax.tree.map(lambda x: x.astype(jnp.bfloat16), PARAMS)
    history, state = descend(average_weights(optax.sgd(0.3)), 50, half)
    assert state.average["a"].dtype == jnp.float32
    assert_close(state.average, numpy_average(history, 0.999), 1e-6)


def test_extra_arguments_reach_inner():
    optimizer = average_weights(optax.polyak_sgd(max_learning_rate=10))
    weight = jnp.array(2.0)
    update, _ = optimizer.update(2 * weight, optimizer.init(weight), weight, value=weight**2)
    assert update == -1


def test_mistakes_are_named():
    sgd = optax.sgd(0.1)
    for mistake, message in [
        (lambda: average_weights(sgd, 1.5), "decay must be a number from 0 to 1, but got 1.5"),
        (lambda: average_weights(optax.sgd), "inner must be an optax transformation"),
        (lambda: average_weights(average_weights(sgd)).init(PARAMS), "must wrap the whole"),
        (lambda: average_weights(dynamic_loss_scale(sgd)).init(PARAMS), "must be the outermost"),
        (lambda: average_weights(sgd).update(PARAMS, None), "needs the weights"),
    ]:
        with pytest.raises(ValueError, match=message):
            mistake()


def evaluation_params(state, params):
    return Checkpoint(1, params, {}, state).eval_variables["params"]


def as_stored(state, folder):
    CheckpointFileWriter(folder)(Checkpoint(1, optimizer_state=state))
    return CheckpointFileReader(folder).read().optimizer_state


def schedule_free(learning_rate=0.3):
    return contrib.schedule_free_sgd(learning_rate, b1=0.7)


LABELS = {"a": "free", "b": "other"}
WRAPPED = {
    "chain": optax.chain(optax.clip(100), schedule_free()),
    "inject_hyperparams": optax.inject_hyperparams(schedule_free)(0.3),
    "loss scale": dynamic_loss_scale(schedule_free(), init_scale=1),
    "flatten": optax.flatten(schedule_free()),
    "partition": optax.partition({"free": schedule_free(), "other": schedule_free()}, LABELS),
}


@pytest.fixture(scope="module")
def evaluation_point():
    history, state = descend(schedule_free())
    point = contrib.schedule_free_eval_params(state, history[-1])
    assert not np.allclose(point["a"], history[-1]["a"], atol=1e-2)
    return point


@pytest.mark.parametrize("name", WRAPPED)
def test_a_schedule_free_optimizer_is_found_inside_others(name, evaluation_point, tmp_path):
    history, state = descend(WRAPPED[name])
    for form in (state, as_stored(state, tmp_path)):
        assert_close(evaluation_params(form, history[-1]), evaluation_point)


def test_a_group_that_is_not_schedule_free_keeps_its_weights(evaluation_point):
    groups = {"free": schedule_free(), "other": optax.sgd(0.1)}
    history, state = descend(optax.partition(groups, LABELS))
    wanted = {"a": evaluation_point["a"], "b": history[-1]["b"]}
    assert_close(evaluation_params(state, history[-1]), wanted)


def test_the_average_wins_over_a_schedule_free_optimizer_inside_it(tmp_path):
    history, state = descend(average_weights(schedule_free(), 0.5))
    assert_close(
        evaluation_params(as_stored(state, tmp_path), history[-1]), numpy_average(history, 0.5)
    )


def test_a_state_that_cannot_be_matched_with_the_parameters_is_refused():
    groups = {"free": optax.flatten(schedule_free()), "other": optax.sgd(0.1)}
    with pytest.raises(ValueError, match="the model has no such parameter"):
        evaluation_params(optax.partition(groups, LABELS).init(PARAMS), PARAMS)
