"""What is saved comes back exactly."""

import collections
import math
import random
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax.core import FrozenDict
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from flax_extra._internal.json_values import decode, encode
from flax_extra.checkpoint import Checkpoint, CheckpointFileReader, CheckpointFileWriter
from tests.checkpoint.samples import assert_identical, bits, sample

DTYPES = [bool, "i1", "u1", "i4", "u4", "i8", "u8", "f2", "f4", "f8", "c8", "c16"]
ARRAYS = hnp.arrays(
    st.sampled_from(DTYPES).map(np.dtype), hnp.array_shapes(min_dims=0, min_side=0, max_side=3)
)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()
KEYS = (
    st.sampled_from(["a", "b", "a.b", "a/b", "A", "", ".", "..", "0", "$type", "%2E"]) | st.text()
)


def trees(leaves):
    def containers(children):
        return (
            st.lists(children, max_size=3)
            | st.lists(children, max_size=3).map(tuple)
            | st.dictionaries(KEYS, children, max_size=4)
            | st.dictionaries(st.integers(), children, max_size=3)
        )

    return st.recursive(leaves, containers, max_leaves=10)


def round_trip(checkpoint):
    with tempfile.TemporaryDirectory() as folder, CheckpointFileWriter(folder) as write:
        assert write(checkpoint) is checkpoint
        return CheckpointFileReader(folder).read()


@pytest.mark.slow
@settings(max_examples=60)
@given(trees(ARRAYS | SCALARS), trees(ARRAYS), trees(ARRAYS | SCALARS))
def test_arbitrary_pytrees(state, optimizer_state, data_state):
    stored = round_trip(Checkpoint(1, {}, {"s": state}, optimizer_state, data_state=data_state))
    assert_identical(stored.model_state, {"s": state})
    assert_identical(stored.optimizer_state, optimizer_state)
    assert_identical(stored.data_state, data_state)


def test_leaves_that_orbax_alone_rejects_or_changes():
    state = {
        "a.b": np.float32([1]),
        "a": {"b": np.float32([2])},
        "bfloat16": jnp.array([1.5, -0.0], jnp.bfloat16),
        "float8": np.array([0.5, 2], jnp.float8_e4m3fn),
        "int4": np.array(-3, jnp.int4),
        "wide": (np.array([1 + 2**-40]), np.array([2**60 + 1])),
        "keys": [jax.random.key(1), jax.random.split(jax.random.key(2, impl="rbg"), 3)],
        "raw key": jax.random.PRNGKey(3),
        "empty": [np.zeros((0, 3), np.float16), {}, (), [], None],
        "scalars": [1, 2.0, True, 1j, "text", np.float64(0.1), np.bool_(True)],
        "text": np.array(["é", "abc"]),
        "strided": np.arange(12).reshape(3, 4).T[::2],
    }
    assert_identical(round_trip(Checkpoint(1, model_state=state)).model_state, state)


def test_keys_that_are_spelled_alike_stay_apart():
    state = collections.OrderedDict([(0, np.float32([1])), ("0", np.float32([2]))])
    stored = round_trip(Checkpoint(1, optimizer_state=state)).optimizer_state
    assert (stored[0], stored["0"]) == (1, 2)


def test_a_big_endian_array_keeps_its_values():
    stored = round_trip(Checkpoint(1, {"w": np.array([1, 2], ">i4")}))
    assert stored.model_params["w"].tolist() == [1, 2]


def test_every_field_but_the_loops_own():
    fields = {
        "step": 7,
        "n_completed_steps": 3,
        "elapsed_time": 0.1,
        "is_last": True,
        "epoch": 2,
        "is_preempted": True,
        "run_id": "run",
        "params_checksum": 3,
        "statistics_checksum": 4,
        "loss": -math.inf,
        "metrics": {"z": {"b": math.nan, "a": math.inf}, "a": {"$type": 0.1}},
        "stage_state": {"patience": [1, None]},
        "data_state": {"loader": [b"\x00\xff"]},
    }
    stored = round_trip(Checkpoint(**fields, n_steps=9))
    assert {name: repr(getattr(stored, name)) for name in fields} == {
        name: repr(value) for name, value in fields.items()
    }
    assert stored.n_steps is None


@pytest.mark.parametrize(
    "trip",
    [lambda s: round_trip(Checkpoint(1, data_state=s)).data_state, lambda s: decode(encode(s))],
)
def test_random_generators_go_on_where_they_were(trip):
    python, legacy, modern = random.Random(1), np.random.RandomState(2), np.random.default_rng(3)
    states = trip([python.getstate(), legacy.get_state(), modern.bit_generator.state])
    expected = python.random(), legacy.random(), modern.random()
    python.setstate(states[0])
    legacy.set_state(states[1])
    modern.bit_generator.state = states[2]
    assert (python.random(), legacy.random(), modern.random()) == expected


def test_variables_need_no_target_and_have_no_boxes(tmp_path):
    model = nn.Dense(2, kernel_init=nn.with_partitioning(nn.initializers.normal(), (None, "x")))
    x = np.ones((1, 3), np.float32)
    variables = model.init(jax.random.key(0), x)
    CheckpointFileWriter(tmp_path)(Checkpoint(1, FrozenDict(variables["params"])))
    stored = CheckpointFileReader(tmp_path).variables()
    assert_identical(stored, nn.unbox(variables))
    np.testing.assert_array_equal(model.apply(stored, x), model.apply(variables, x))


def test_optimizer_state_keeps_its_names_and_order():
    state = optax.MultiSteps(optax.adam(0.1), 2).init({"w": jnp.ones(2)})
    stored = round_trip(Checkpoint(1, optimizer_state=state)).optimizer_state
    assert bits(stored) == bits(state)
    assert stored.inner_opt_state[0].mu["w"].shape == (2,)


def test_a_sharded_array_is_read_back_whole():
    mesh = jax.sharding.Mesh(jax.devices(), "x")
    array = jax.device_put(np.arange(8.0), jax.NamedSharding(mesh, jax.P("x")))
    assert_identical(round_trip(Checkpoint(1, {"w": array})).model_params, {"w": array})


@pytest.mark.parametrize("value", [object(), {1}, np.array([None])])
def test_what_would_need_pickle_is_refused(tmp_path, value):
    with pytest.raises(ValueError, match="cannot store stage_state/mine/0"):
        CheckpointFileWriter(tmp_path)(sample(1, stage_state={"mine": [value]}))
    assert CheckpointFileReader(tmp_path).steps() == []
