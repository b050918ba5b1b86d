"""A stored tree goes back into a loop's own classes, or the difference is named."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import struct
from flax.core import FrozenDict

from flax_extra.checkpoint import Checkpoint, CheckpointFileReader, CheckpointFileWriter
from flax_extra.checkpoint._structure import conform
from tests.checkpoint.samples import assert_identical


@struct.dataclass
class Factors:
    right: jax.Array
    left: jax.Array
    kind: str = struct.field(pytree_node=False, default="dense")


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Private:
    _z: jax.Array
    _a: jax.Array


@jax.tree_util.register_pytree_node_class
class Keyless:
    def __init__(self, *children):
        self.children = children

    def tree_flatten(self):
        return self.children, None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(*children)


def test_trees_return_to_the_templates_classes(tmp_path):
    a, b = jnp.arange(2.0), jnp.arange(2.0) + 5
    params = FrozenDict({"w": nn.Partitioned(a, names=("x",)), "b": b})
    frozen = optax.partition({"t": optax.adam(0.1), "f": optax.set_to_zero()}, {"w": "t", "b": "f"})
    optimizer_state = (
        frozen.init({"w": a, "b": b}),
        Factors(a, b),
        Private(a, b),
        Keyless(a, None, b),
    )
    trees = params, {"rngs": {1: jax.random.key(0)}}, optimizer_state
    CheckpointFileWriter(tmp_path)(Checkpoint(4, *trees, run_id="run"))

    template = Checkpoint(0, *jax.eval_shape(lambda: trees))
    fitted = conform(CheckpointFileReader(tmp_path).read(), template)
    assert_identical((fitted.model_params, fitted.model_state, fitted.optimizer_state), trees)
    assert (fitted.step, fitted.run_id) == (4, "run")


def test_a_python_number_takes_the_templates_dtype():
    template = Checkpoint(0, {"n": jax.ShapeDtypeStruct((), jnp.int32)})
    fitted = conform(Checkpoint(1, {"n": 3}), template)
    assert_identical(fitted.model_params, {"n": np.array(3, np.int32)})
    with pytest.raises(ValueError, match=r"model_params/n is 3\.5 in the checkpoint but int32"):
        conform(Checkpoint(1, {"n": 3.5}), template)


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (
            {"w": np.ones((3, 2), "f4")},
            r"a/w is float32 of shape \(2, 3\) .* of shape \(3, 2\) here",
        ),
        ({"w": np.ones((2, 3), jnp.bfloat16)}, "a/w is float32 .* but bfloat16"),
        ({}, "a/w is float32 .* but absent here"),
        ({"w": np.ones((2, 3), "f4"), "b": np.ones(3, "f4")}, "a/b is absent in the checkpoint"),
        ({str(i): np.ones(1, "f4") for i in range(9)}, "and 5 more"),
    ],
)
def test_a_difference_is_named(layer, message):
    stored = Checkpoint(1, {"a": {"w": np.ones((2, 3), "f4")}})
    with pytest.raises(ValueError, match=message):
        conform(stored, Checkpoint(0, {"a": layer}))


def test_float64_is_not_narrowed_silently():
    with pytest.raises(ValueError, match=r"float64 .* but float32"):
        conform(Checkpoint(1, np.ones(2)), Checkpoint(0, jnp.ones(2)))
