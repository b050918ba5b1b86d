"""AlexNet's tuned layers, against Flax's own."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from flax_extra.model._conv import tuned_conv
from flax_extra.model._dense import tuned_dot
from flax_extra.model._pool import max_pool
from flax_extra.optimizer import singd, value_and_grad
from flax_extra.precision import Policy
from tests.model import compare

# Winograd's method rounds more than a direct sum does.
WINOGRAD_TOLERANCE = 5e-5


class Layers(nn.Module):
    """Each kind of layer that AlexNet tunes, with few channels."""

    tuned: bool

    @nn.compact
    def __call__(self, x):
        conv = tuned_conv if self.tuned else None
        x = nn.Conv(4, (11, 11), 4, "VALID", conv_general_dilated=conv)(x)
        x = nn.relu(max_pool(x, 3, tuned=self.tuned))
        x = nn.Conv(3, (3, 3), conv_general_dilated=conv)(x).reshape(len(x), -1)
        return nn.Dense(2, dot_general=tuned_dot if self.tuned else None)(x)


IMAGES = compare.normal(8, 35, 35, 2)


@pytest.fixture(scope="module")
def variables():
    return compare.random_variables(Layers(False), IMAGES)


def loss_of(apply):
    return lambda variables, x: jnp.square(apply(variables, x)).sum()


@pytest.fixture(scope="module")
def stock_gradient(variables):
    return jax.jit(jax.grad(loss_of(Layers(False).apply)))(variables, IMAGES)


@pytest.mark.parametrize(
    ("shape", "size", "stride", "tolerance"),
    [
        pytest.param((4, 7, 12, 3), 3, 1, 1e-5, id="3x3"),
        pytest.param((64, 9, 6, 3), 5, 1, WINOGRAD_TOLERANCE, id="5x5 in strips"),
        pytest.param((4, 23, 30, 3), 11, 4, 1e-5, id="strided, with pixels to spare"),
        pytest.param((4, 16, 15, 1), 11, 4, 1e-5, id="strided, with none"),
    ],
)
def test_convolution(shape, size, stride, tolerance):
    stock = nn.Conv(5, (size, size), stride, "SAME" if stride == 1 else "VALID")
    x = compare.normal(*shape)
    args = compare.random_variables(stock, x), x
    found = compare.outputs_and_gradients(stock.clone(conv_general_dilated=tuned_conv).apply, *args)
    compare.assert_close(found, compare.outputs_and_gradients(stock.apply, *args), tolerance)


@pytest.mark.parametrize(("window", "size"), [(2, (7, 8)), (3, (7, 8)), (3, (3, 3))])
def test_pooling_breaks_ties_as_flax_does(window, size):
    x = compare.normal(2, *size, 3).round()
    found = compare.outputs_and_gradients(lambda x: max_pool(x, window), x)
    wanted = compare.outputs_and_gradients(lambda x: nn.max_pool(x, (window, window), (2, 2)), x)
    compare.assert_close(found, wanted, 1e-6)


def test_pooling_passes_nan_on():
    x = np.array([1, np.nan, 3, 4], np.float32).reshape(1, 2, 2, 1)
    assert np.isnan(compare.outputs_and_gradients(lambda x: max_pool(x, 2), x)[0]).all()


@pytest.mark.parametrize("strategy", ["jit", "shard_map"])
@pytest.mark.devices(2)
def test_gradients_on_two_devices(variables, stock_gradient, strategy):
    found = compare.gradient_on_devices(loss_of(Layers(True).apply), strategy, variables, IMAGES)
    compare.assert_close(found, stock_gradient)


def test_singd_gathers_the_same_curvature(variables):
    def curvature(model):
        def gather(params):
            state = singd(0.1, update_every=1).init(params)
            loss = loss_of(model.apply)
            return value_and_grad(lambda p: loss({"params": p}, IMAGES), state)(params)[1:]

        return jax.jit(gather)(variables["params"])

    compare.assert_close(curvature(Layers(True)), curvature(Layers(False)))


def test_half_precision_equals_the_stock_layers(variables):
    def gradient(model):
        apply = Policy("bfloat16").autocast(model.apply)
        return jax.jit(jax.grad(loss_of(apply)))(variables, IMAGES)

    compare.assert_close(gradient(Layers(True)), gradient(Layers(False)), 0.02)


def test_other_platforms_get_the_stock_layers(variables, monkeypatch):
    def program(model):
        return str(jax.make_jaxpr(lambda: model.apply(variables, IMAGES))())

    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert program(Layers(True)) == program(Layers(False))
