"""Batches as people bring them."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from flax import linen as nn

from tests.toys import arrays, assert_close, assert_same, batches, last, linear_loop, make_loop, mse

X, Y = arrays(4)
Y = np.round(3 * Y)


@pytest.fixture(scope="module")
def expected():
    return last(linear_loop([(X, Y)])).variables


@pytest.mark.parametrize(
    "batch",
    [
        (jnp.asarray(X), jnp.asarray(Y)),
        (X.astype(np.float64), Y.astype(np.int64)),
        (X.astype(">f4"), np.asfortranarray(Y)),
        (pd.DataFrame(X), pd.DataFrame(Y).astype({0: "Int64"})),
        [[X], (Y,)],
        (X.tolist(), Y.tolist()),
    ],
)
@pytest.mark.parametrize("devices", [1, 2])
def test_kinds_of_array(batch, devices, expected):
    assert_close(last(linear_loop([batch], devices=devices)).variables, expected, 1e-6)


def test_torch_tensors(expected):
    torch = pytest.importorskip("torch")
    batch = [torch.tensor(X, requires_grad=True), torch.tensor(Y).bfloat16()]
    assert_same(last(linear_loop([batch])).variables, expected)


class Several(nn.Module):
    @nn.compact
    def __call__(self, columns, scale):
        outputs = nn.Dense(2)(jnp.hstack([columns["a"], columns["b"]]) * scale)
        return outputs[:, 0], {"second": outputs[:, 1]}


@pytest.mark.parametrize("options", [{}, {"devices": 2, "strategy": "pmap"}])
def test_several_inputs_and_outputs_with_dicts_and_scalars(options):
    def loss(first, rest, first_target, second_target):
        return (mse(first, first_target) + mse(rest["second"], second_target)) / 2

    init = {"params": {"kernel": np.ones((3, 2)), "bias": np.zeros(2)}}
    data = [(({"a": X[:, :1] / 2, "b": X[:, 1:] / 2}, 2.0), [Y[:, 0], Y[:, 1]])]
    options |= {"init": {"params": {"Dense_0": init["params"]}}, "task": {"n_micro_batches": 2}}
    found = last(make_loop(Several(), data, loss=loss, **options)).model_params["Dense_0"]
    assert_close(found, last(linear_loop([(X, Y)], init)).model_params)


def test_no_targets():
    loop = make_loop(nn.Dense(2), [(X, ()), (X, None), [X]], loss=lambda y: (y**2).mean())
    first, final = loop
    assert final.step == 3
    assert final.loss < first.loss


def test_a_loader_may_reuse_its_buffer():
    data = batches(*[4] * 12)

    def reusing():
        x, y = np.empty_like(X), np.empty_like(Y)
        for x[:], y[:] in data:
            yield x, y

    options = {"n_steps_per_checkpoint": 99, "n_steps_per_dispatch": 4}
    found, expected = (last(linear_loop(source, **options)) for source in (reusing(), data))
    assert_same(found.variables, expected.variables)
