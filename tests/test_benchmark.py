import json
import os

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from flax_extra.benchmark import Measurement, measure
from flax_extra.benchmark._flops import count_flops, without_tuned_paths
from flax_extra.model import RNNLM, AlexNet
from flax_extra.nnx import adapt
from flax_extra.optimizer import singd

X = np.ones((8, 64), np.float32)


class Watched(nn.Module):
    """Two dense layers, which tell `on_backward` when a gradient passes between them."""

    on_backward: object

    @nn.compact
    def __call__(self, x):
        watch = jax.custom_vjp(lambda x: x)
        watch.defvjp(lambda x: (x, None), lambda _, grad: (self.report(grad),))
        return nn.Dense(32)(watch(nn.Dense(128)(x)))

    def report(self, grad):
        # A pure callback, which the compiler drops if nothing needs its result.
        return jax.pure_callback(self.on_backward, jax.ShapeDtypeStruct(grad.shape, "f4"), grad)


class TwoInputs(nn.Module):
    @nn.compact
    def __call__(self, x, extras, train):
        x = nn.BatchNorm(not train, name="norm")(nn.Dense(4)(x) + extras["shift"])
        x = nn.Dropout(0.5, deterministic=not train)(x)
        return {"logits": x, "label": x.argmax(-1)}


def test_every_run_has_a_backward_pass_even_if_the_update_ignores_it():
    calls = []

    def on_backward(grad):
        calls.append(grad)
        return grad

    result = measure(Watched(on_backward), X, n_runs=3, optimizer=optax.set_to_zero(), devices=1)
    assert len(calls) == 2 + 3  # The warm-ups, which are not reported, and the runs.
    assert len(result.forward_runs) == len(result.full_runs) == 3
    assert result.n_params == 65 * 128 + 129 * 32
    assert result.temp_bytes > 0
    first, second = 2 * 8 * 64 * 128, 2 * 8 * 128 * 32
    assert result.forward_flops == first + second + 8 * (128 + 32)
    # The inputs need no gradient. The rest is the loss, the update and the gradients' norm.
    assert 0 < result.flops - (2 * first + 3 * second) < 5 * result.n_params


@pytest.mark.slow
def test_several_inputs_and_outputs_with_state_on_all_devices():
    result = measure(TwoInputs(), (X, {"shift": np.ones((8, 4))}), n_runs=1)
    assert (result.n_params, result.batch_size) == (65 * 4 + 8, 8)
    assert result.n_devices == jax.device_count()


def test_the_whole_need_is_what_a_loop_holds():
    result = measure(nn.Dense(37), X, n_runs=1, optimizer=optax.adam(1e-3), devices=1)
    assert (result.state_bytes, result.batch_bytes) == (3 * 4 * 65 * 37 + 4, X.nbytes)
    assert result.peak_bytes_with_donation == result.state_bytes + result.temp_bytes + X.nbytes
    # The loop's state, the checkpoint in hand and the next one.
    assert result.temp_bytes < result.state_bytes
    assert result.peak_bytes == 3 * result.state_bytes + X.nbytes
    assert result.to_dict()["peak_bytes"] == result.peak_bytes
    assert "with donate_checkpoints=True" in str(result)


@pytest.mark.devices(4)
def test_on_a_mesh_each_device_needs_its_share():
    kernel_init = nn.with_partitioning(nn.initializers.normal(), (None, "model"))
    model = nn.Dense(32, use_bias=False, kernel_init=kernel_init)
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"))):
        result = measure(model, X, n_runs=1)
    assert (result.state_bytes, result.batch_bytes) == (4 * 64 * 16, X.nbytes // 2)


def test_an_nnx_model_with_singd_in_half_precision():
    seen = set()

    def update(grads, state, params, *, curvature, **_):
        seen.update(curvature)
        return grads, state

    spy = optax.GradientTransformationExtraArgs(optax.init_empty_state, update)
    model = adapt(lambda rngs: nnx.Linear(64, 32, rngs=rngs))
    optimizer = optax.chain(spy, singd(1e-3))
    result = measure(model, X, n_runs=1, optimizer=optimizer, precision="float16", devices=1)
    assert seen
    assert result.flops > 2 * 64**3  # A product of dense factors.


def test_flops_count_every_step_of_a_scan_and_the_dearer_branch():
    def repeat(x):
        return jax.lax.scan(lambda x, _: (x @ x, None), x, length=7)[0]

    x = np.ones((5, 5), np.float32)
    assert count_flops(repeat, x) == 7 * 2 * 5**3
    assert count_flops(lambda x: jax.lax.cond(x[0, 0] > 0, jnp.exp, repeat, x), x) == 7 * 2 * 5**3


def test_flops_of_a_strided_convolution_and_its_gradients():
    def conv(x, kernel):
        return jax.lax.conv(x, kernel, (2, 2), "VALID")

    args = np.ones((2, 3, 8, 8), np.float32), np.ones((5, 3, 2, 2), np.float32)
    wanted = 2 * (2 * 5 * 4 * 4) * (3 * 2 * 2)
    assert count_flops(conv, *args) == wanted
    grad = np.ones((2, 5, 4, 4), np.float32)
    assert count_flops(lambda *args: jax.vjp(conv, *args)[1](grad), *args) == 3 * wanted


def test_flops_do_not_depend_on_a_tuned_path():
    model, tokens = RNNLM(4, 8), np.ones((4, 8), np.int32)
    variables = jax.eval_shape(model.init, jax.random.key(0), tokens)

    def flops(apply):
        return count_flops(jax.grad(lambda v: apply(v, tokens).sum()), variables)

    assert flops(without_tuned_paths(model.apply)) == flops(model.clone(tuned=False).apply)


def test_the_summary_of_the_runs():
    result = Measurement((1e-4,), (0.5, 2.5, 0.6), 3.0, 4_500_000, 10**6, 3 * 10**9, 7, 6, "cpu", 1)
    found = json.loads(json.dumps(result.to_dict()))
    assert (found["full_seconds"], found["examples_per_second"]) == (0.6, 10)
    assert found["full_spread"] == pytest.approx(np.std([0.5, 2.5, 0.6]))
    assert "600.0 ms (median of 3; mean 1.20 s, from 500.0 ms to 2.50 s)" in str(result)
    assert "3 G, at 5 G a second" in str(result)
    assert "4.50 MB" in str(result)


@pytest.mark.parametrize(
    ("model", "inputs", "options", "message"),
    [
        (AlexNet(), X, {}, r"float32\[8, 64\] do not fit the model: AlexNet takes images"),
        (nn.Conv(1, (9, 9), padding="VALID"), np.ones((1, 4, 4, 1)), {}, "make the inputs larger"),
        (adapt(lambda rngs: nnx.Linear(3, 2, rngs=rngs)), X, {}, "do not fit the model"),
        (nn.Dense(10**13), X, {}, "the model does not fit in memory"),
        (nn.Dropout(0.5), X, {}, "no backward pass"),
        (nn.Dense, X, {}, "construct the module"),
        (nn.Dense(1), X[:0], {}, "0 rows"),
        (nn.Dense(1), (X, X[:3]), {}, "8 and 3 rows"),
        (nn.Dense(1), X, {"n_runs": 0}, "n_runs must be"),
        (nn.Dense(1), X, {"optimizer": "adam"}, "optax transformation"),
        (nn.Dense(1), X, {"devices": 99}, "devices=99"),
    ],
)
def test_mistakes(model, inputs, options, message):
    with pytest.raises(ValueError, match=message):
        measure(model, inputs, **options)


def test_temporaries_that_do_not_fit_are_refused_before_they_are_allocated(monkeypatch):
    if jax.default_backend() != "cpu":
        pytest.skip("only the host's memory can be made to look small")
    sysconf, small = os.sysconf, {"SC_PAGE_SIZE": 1, "SC_PHYS_PAGES": X.nbytes}
    monkeypatch.setattr(os, "sysconf", lambda name: small.get(name) or sysconf(name))
    with pytest.raises(ValueError, match="the full path does not fit in memory"):
        measure(nn.Dense(1), X, devices=1)
