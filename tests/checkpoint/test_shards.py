"""Arrays go from their shards to disk, and from there into any other sharding."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn

from flax_extra._internal.eval_weights import weights_checksum
from flax_extra.checkpoint import (
    Checkpoint,
    CheckpointFileReader,
    CheckpointFileWriter,
    _orbax,
    _shards,
    conform,
    find_stored,
)
from tests.checkpoint.samples import assert_identical

needs_four_devices = pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")


def sharding(shape, *axes):
    mesh = jax.sharding.Mesh(np.reshape(jax.devices()[:4], shape), ("x", "y"))
    return jax.NamedSharding(mesh, jax.P(*axes))


@needs_four_devices
@pytest.mark.parametrize(
    ("source", "target"),
    [
        (((2, 2), "x", "y"), ((4, 1), None, "x")),
        (((4, 1),), ((1, 4), "y")),
        (((2, 2), "y"), ((2, 2),)),
    ],
)
def test_from_any_mesh_into_any_other(tmp_path, monkeypatch, source, target):
    monkeypatch.setattr(_orbax, "_BYTES_AT_ONCE", 1000)
    source, target = sharding(*source), sharding(*target)
    values = np.arange(12 * 20 * 3).reshape(12, 20, 3)
    dtypes = (
        jnp.float32,
        jnp.bfloat16,
        jnp.float8_e4m3fn,
        jnp.float8_e4m3fnuz,
        jnp.int4,
        jnp.uint4,
        bool,
    )
    params = {np.dtype(dtype).name: (values % 7).astype(dtype) for dtype in dtypes}
    params["keys"] = jax.random.wrap_key_data(values[..., :2].astype(np.uint32))
    saved = Checkpoint(1, jax.device_put(params, source), data_state={"at": 3})
    with jax.set_mesh(source.mesh):
        CheckpointFileWriter(tmp_path)(saved)

    found = find_stored(CheckpointFileReader(tmp_path))
    assert found.outline.data_state == {"at": 3}
    assert {type(leaf) for leaf in found.outline.model_params.values()} == {jax.ShapeDtypeStruct}
    boxes = {
        name: nn.Partitioned(jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=target), ("x",))
        for name, x in params.items()
    }
    with jax.set_mesh(target.mesh):
        restored = {
            name: x.value for name, x in found.restore(Checkpoint(0, boxes)).model_params.items()
        }
    assert_identical(restored, params)
    assert all(x.sharding.is_equivalent_to(target, x.ndim) for x in restored.values())
    assert_identical(CheckpointFileReader(tmp_path).read().model_params, params)


@pytest.mark.parametrize("background", [False, True])
def test_the_arrays_can_be_donated_as_soon_as_the_writer_returns(tmp_path, background):
    step = jax.jit(lambda x: x + 1, donate_argnums=0)
    weights = step(jnp.zeros(2**16))
    with CheckpointFileWriter(tmp_path, background=background) as write:
        for number in (1, 2, 3):
            address = weights.unsafe_buffer_pointer()
            write(Checkpoint(number, {"w": weights}))
            weights = step(weights)
            assert weights.unsafe_buffer_pointer() == address
    for number in (1, 2, 3):
        assert np.all(CheckpointFileReader(tmp_path).read(number).model_params["w"] == number)


@pytest.mark.parametrize("background", [False, True])
def test_a_saved_array_is_freed_without_the_garbage_collector(tmp_path, background):
    weights = jnp.ones(37)
    alive = weakref.ref(weights)
    gc.disable()
    try:
        with CheckpointFileWriter(tmp_path, background=background) as write:
            write(Checkpoint(1, {"w": weights}))
        del weights
        assert alive() is None
        assert (37,) not in [array.shape for array in jax.live_arrays()]
    finally:
        gc.enable()


def test_an_accelerator_checks_its_own_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(_shards, "_is_in_host_memory", lambda shard: False)
    params = {"a": jnp.ones(2), "b": jnp.array([1, np.inf], jnp.bfloat16), "n": jnp.arange(2)}
    with monkeypatch.context() as patch:
        patch.setattr(_shards, "_pieces", pytest.fail)
        with pytest.raises(ValueError, match="model_params/b is not finite"):
            CheckpointFileWriter(tmp_path)(Checkpoint(1, params))
    CheckpointFileWriter(tmp_path)(Checkpoint(1, {"a": params["a"]}))
    assert CheckpointFileReader(tmp_path).steps() == [1]


def test_a_stored_checkpoint_knows_which_weights_to_evaluate(tmp_path):
    params = {"w": jnp.float32([1, 2])}
    state = optax.contrib.schedule_free_sgd(0.1).init({"w": jnp.float32([3, 5])})
    expected = optax.contrib.schedule_free_eval_params(state, params)["w"]
    trained = Checkpoint(1, params, {}, state, params_checksum=weights_checksum(params))
    trained = trained.replace(loop_state={"rates": (0.1, b"x")})
    write, reader = CheckpointFileWriter(tmp_path), CheckpointFileReader(tmp_path)
    write(trained)
    read = reader.read()
    for stored in (read, conform(read, trained), find_stored(reader).restore(trained)):
        np.testing.assert_allclose(stored.eval_variables["params"]["w"], expected, rtol=1e-6)
        assert stored.loop_state == trained.loop_state
    write(trained.replace(step=2, model_params={"w": jnp.float32([7, 8])}))
    assert reader.read().eval_variables["params"]["w"].tolist() == [7, 8]
