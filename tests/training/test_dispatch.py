"""What a loop compiles, and how it dispatches on an accelerator."""

import jax
import optax
import pytest
from flax import linen as nn

from flax_extra.random import into_collection
from flax_extra.sharding import Placement
from flax_extra.training import DivergenceError
from tests.toys import KEY, Net, assert_close, batches, by_hand, last, make_loop, variables_of

COMPILED = "Finished XLA compilation of"


class Deep(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Dense(2)(x)
        for _ in range(24):
            x = x + 0.1 * nn.tanh(nn.Dense(2)(x))
        return x


@pytest.mark.parametrize("devices", [1, pytest.param(4, marks=pytest.mark.slow)])
def test_repeated_layers_start_from_the_weights_of_init(devices, caplog):
    model, data = Deep(), batches(4, 4)
    optimizer = optax.inject_hyperparams(optax.sgd)(0.1, momentum=0.5)
    with jax.log_compiles():
        loop = make_loop(model, data, optimizer=optimizer, devices=devices)
    assert f"{COMPILED} jit(initialise)" not in caplog.text

    key = jax.random.fold_in(jax.random.wrap_key_data(KEY), 0)
    variables = model.init(into_collection(key, ["params", "dropout"]), data[0][0])
    assert_close(last(loop).variables, by_hand(model, variables, optimizer, data)[0])


@pytest.mark.parametrize("gives_variables", [False, True])
def test_a_sweep_over_an_injected_rate_compiles_once(gives_variables, caplog):
    model, data = Net(), batches(4, 4)
    init = variables_of(model) if gives_variables else None

    def train(rate):
        optimizer = optax.inject_hyperparams(optax.adam)(rate)
        return last(make_loop(model, data, init=init, optimizer=optimizer))

    train(0.125)
    with jax.log_compiles():
        second = train(0.25)
    assert COMPILED not in caplog.text
    assert second.metric("learning_rate", "train") == 0.25
    plain = last(make_loop(model, data, init=init, optimizer=optax.adam(0.25)))
    assert_close(second.variables, plain.variables)


def test_on_an_accelerator_a_full_dispatch_has_a_constant_length(monkeypatch):
    traces = []
    compiled = Placement.compiled

    def watched(self, jitted, *args, traced=None):
        if traced is not None:
            traces.append([eqn.primitive.name for eqn in traced.jaxpr.eqns])
        return compiled(self, jitted, *args, traced=traced)

    model, data = Net(), batches(*[4] * 8)
    expected = last(make_loop(model, data))
    monkeypatch.setattr(Placement, "is_cpu", False)
    monkeypatch.setattr(Placement, "compiled", watched)
    found = last(make_loop(model, data, n_steps_per_dispatch=3))

    short, full = traces
    assert "while" in short
    assert "while" not in full
    assert "scan" in full
    assert_close(found.variables, expected.variables)
    assert found.loss == pytest.approx(expected.loss)


@pytest.mark.parametrize("devices", [1, 4])
def test_on_an_accelerator_a_batch_is_sent_before_the_previous_step(devices, monkeypatch):
    model, data = Net(), batches(*[4] * 5)
    expected = last(make_loop(model, data, devices=devices))
    steps_before = []
    sent_ahead = Placement.sent_ahead

    def watched(self, batch):
        steps_before.append(loop.step)
        sent = sent_ahead(self, batch)
        assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(sent))
        return sent

    monkeypatch.setattr(Placement, "is_cpu", False)
    monkeypatch.setattr(Placement, "sent_ahead", watched)
    loop = make_loop(model, data, devices=devices)
    found = last(loop)
    assert steps_before == [0, 1, 1, 2, 3]  # The checkpoint at step 1 waits for its step.
    assert found.step == 5
    assert_close(found.variables, expected.variables)


def test_on_an_accelerator_no_batch_is_lost_to_an_error(monkeypatch):
    model, data = Net(), batches(*[4] * 12)
    expected = last(make_loop(model, data))
    monkeypatch.setattr(Placement, "is_cpu", False)

    def fail_once(progress):
        if progress.step == 3:
            raise KeyError

    loop = make_loop(model, data, on_step=fail_once)
    with pytest.raises(KeyError):
        last(loop)
    assert_close(last(loop).variables, expected.variables)

    data[2] = (data[2][0] * float("nan"), data[2][1])
    with pytest.raises(DivergenceError, match="step 3"):
        last(make_loop(model, data, on_step=lambda _: None))
