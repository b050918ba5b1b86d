"""The recorded cases, and a user's own loop to run them in."""

import json
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.traverse_util import unflatten_dict

from flax_extra.optimizer import value_and_grad

FOLDER = Path(__file__).parent / "singd_reference"
CASES = json.loads((FOLDER / "cases.json").read_text())


class Case:
    def __init__(self, name):
        self.spec, self.arrays = CASES[name], dict(np.load(FOLDER / f"{name}.npz"))
        self.options = {"normalize_lr_cov": False} | self.spec["options"]  # The package's default.
        self.reduction = self.spec["reduction"]
        self.batches = list(zip(self.arrays["x"], self.arrays["y"], strict=True))
        self.model = _Stack(json.dumps(self.spec["layers"]))

    def params(self, when):
        flat = {tuple(key.split("/")): value for key, value in self.arrays.items()}
        return unflatten_dict(flat)[when]

    def loss(self, logits, labels):
        terms = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        return getattr(terms, self.reduction)()

    def loss_fn(self, params, batch):
        return self.loss(self.model.apply({"params": params}, batch[0]), batch[1])


class _Stack(nn.Module):
    layers: str

    @nn.compact
    def __call__(self, x):
        plain = {
            "tanh": jnp.tanh,
            "flatten": lambda x: x.reshape(len(x), -1),
            "mean": lambda x: x.mean(1),
        }
        for options in json.loads(self.layers):
            kind = options.pop("type")
            x = plain[kind](x) if kind in plain else getattr(nn, kind)(**options)(x)
        return x


def make_step(optimizer, loss_fn, **options):
    def step(params, state, batch):
        _, grads, curvature = value_and_grad(loss_fn, state, **options)(params, batch)
        updates, state = optimizer.update(grads, state, params, curvature=curvature)
        return optax.apply_updates(params, updates), state

    return step


def train(optimizer, loss_fn, params, batches):
    step, state = jax.jit(make_step(optimizer, loss_fn)), jax.jit(optimizer.init)(params)
    for batch in batches:
        params, state = step(params, state, batch)
    return params


def random_params(model, *inputs):
    """Parameters of the model's shapes, without compiling its initialisers."""
    rng = np.random.default_rng(0)
    shapes = jax.eval_shape(model.init, jax.random.key(0), *inputs)["params"]
    dtype = jnp.result_type(float)
    return jax.tree.map(lambda leaf: (0.3 * rng.normal(size=leaf.shape)).astype(dtype), shapes)


def assert_close(actual, expected, tolerance=1e-9):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    pairs = zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True)
    for (path, found), wanted in pairs:
        name = jax.tree_util.keystr(path)
        np.testing.assert_allclose(found, wanted, 0, tolerance, equal_nan=False, err_msg=name)


def assert_identical(actual, expected):
    def bits(tree):
        return jax.tree.map(lambda x: (x.dtype, np.asarray(x).tobytes()), tree)

    assert bits(actual) == bits(expected)
