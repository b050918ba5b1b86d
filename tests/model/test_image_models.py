import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from flax_extra.model import AlexNet, DigitsCNN, LeakyCNN, SmallCNN
from tests.model import compare

KEY = jax.random.key(0)


def shaped(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


class StockAlexNet(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.max_pool(nn.relu(nn.Conv(64, (11, 11), 4, "VALID")(x)), (3, 3), (2, 2))
        x = nn.max_pool(nn.relu(nn.Conv(192, (5, 5), padding=2)(x)), (3, 3), (2, 2))
        for features in (384, 256, 256):
            x = nn.relu(nn.Conv(features, (3, 3), padding=1)(x))
        x = nn.max_pool(x, (3, 3), (2, 2)).reshape(len(x), -1)
        for _ in range(2):
            x = nn.relu(nn.Dense(4096)(x))
        return nn.Dense(10)(x)


@pytest.mark.parametrize(
    ("model", "shape", "wanted"),
    [
        (AlexNet(), (224, 224, 3), 49_566_504),
        (SmallCNN(), (28, 28, 1), 78 + 86_600 + 400 + 10_050 + 510),
        (LeakyCNN(), (784,), 2 + 832 + 51_264 + 262_400 + 2_570),
    ],
)
def test_size(model, shape, wanted):
    assert compare.n_weights(model, shaped(1, *shape)) == wanted


@pytest.mark.slow
def test_alexnet_equals_stock_layers():
    x = compare.normal(4, 67, 67, 3)
    variables = compare.random_variables(StockAlexNet(), x)
    found = compare.outputs_and_gradients(lambda v: AlexNet(10).apply(v, x), variables)
    wanted = compare.outputs_and_gradients(lambda v: StockAlexNet().apply(v, x), variables)
    compare.assert_close(found, wanted, 5e-5)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the path is tuned for CPUs")
def test_alexnet_needs_less_memory_than_stock_layers():
    x = shaped(32, 224, 224, 3)
    tuned, stock = (compare.step_memory(model, x) for model in (AlexNet(10), StockAlexNet()))
    assert tuned < 0.6 * stock


def test_leaky_cnn_takes_rows_of_bytes_or_images():
    rows = np.random.default_rng(0).integers(0, 256, (3, 784), np.uint8)
    variables = jax.tree.map(np.abs, compare.random_variables(LeakyCNN(), rows))
    found = jax.jit(LeakyCNN().apply)(variables, rows)
    images = rows.reshape(3, 28, 28, 1).astype(np.float32)
    compare.assert_close(found, jax.jit(LeakyCNN(tuned=False).apply)(variables, images))


@pytest.mark.parametrize(
    ("model", "side"),
    [(SmallCNN(), 28), (LeakyCNN(), 28), (DigitsCNN(), 8), (DigitsCNN(), 17), (DigitsCNN(), 28)],
)
def test_only_training_changes_the_statistics(model, side):
    x = shaped(2, side, side, 1)
    variables = jax.eval_shape(model.init, KEY, x)
    assert jax.eval_shape(model.apply, variables, x).shape == (2, 10)
    with pytest.raises(Exception, match='"batch_stats" is immutable'):
        jax.eval_shape(lambda *args: model.apply(*args, train=True, rngs=KEY), variables, x)


@pytest.mark.parametrize(
    ("model", "shape", "message"),
    [
        (AlexNet(), (2, 3, 224, 224), r"at least 67 x 67, but got shape \(2, 3, 224, 224\)"),
        (AlexNet(), (2, 66, 66, 3), "at least 67 x 67"),
        (SmallCNN(), (2, 784), r"\[batch, height, width, channels\]"),
        (DigitsCNN(), (8, 8, 1), r"\[batch, height, width, channels\]"),
        (LeakyCNN(), (2, 8, 8, 1), r"\[batch, 784\]"),
    ],
)
def test_a_shape_that_does_not_fit(model, shape, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(model.init, KEY, shaped(*shape))
