"""Against steps recorded from the authors' PyTorch package."""

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

from flax_extra.optimizer import singd, static_loss_scale
from flax_extra.training import TrainLoop, TrainTask
from tests.optimizer.cases import CASES, Case, assert_close, make_step, train

pytestmark = pytest.mark.usefixtures("float64", "quick_compilation")


@pytest.mark.parametrize("name", CASES)
def test_own_loop(name):
    case = Case(name)
    optimizer, params = singd(**case.options), case.params("initial")
    step, state = jax.jit(make_step(optimizer, case.loss_fn)), jax.jit(optimizer.init)(params)
    history = []
    for batch in case.batches:
        params, state = step(params, state, batch)
        history.append(params)
    assert_close(history[0], case.params("first"))
    assert_close(history[-1], case.params("final"))


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_train_loop(name):
    case = Case(name)
    optimizer = singd(**case.options | {"loss_average": "auto"})
    task = TrainTask(case.model.apply, optimizer, case.loss, case.batches)
    variables = {"params": case.params("initial")}
    first, *_, last = TrainLoop(variables, task, jax.random.key(0), stdout=False)
    assert_close(first.model_params, case.params("first"))
    assert_close(last.model_params, case.params("final"))


@pytest.mark.devices(2)
def test_own_loop_on_a_mesh_with_explicit_axes():
    case = Case("cnn_dense")
    optimizer = singd(**case.options)
    with jax.set_mesh(jax.make_mesh((2,), ("batch",))):
        batches = jax.device_put(case.batches, PartitionSpec("batch"))
        params = jax.device_put(case.params("initial"), PartitionSpec())
        params = train(optimizer, case.loss_fn, params, batches)
    assert_close(params, case.params("final"))


@pytest.mark.parametrize(
    ("name", "mapping"), [("mlp_summed_loss", "pmap"), ("cnn_reduce", "shard_map")]
)
@pytest.mark.devices(2)
def test_own_loop_on_several_devices_with_a_loss_scale(name, mapping):
    case = Case(name)
    optimizer = static_loss_scale(singd(**case.options), 1000.0)
    step = make_step(optimizer, case.loss_fn, axis_name="batch")
    batches, devices = case.batches, jax.devices()[:2]
    if mapping == "pmap":
        step = jax.pmap(step, "batch", in_axes=(None, None, 0), out_axes=None, devices=devices)
        batches = jax.tree.map(lambda x: x.reshape(2, -1, *x.shape[1:]), batches)
    else:
        whole, mesh = PartitionSpec(), Mesh(np.array(devices), "batch")
        specs = {"in_specs": (whole, whole, PartitionSpec("batch")), "out_specs": whole}
        step = jax.jit(jax.shard_map(step, mesh=mesh, **specs))
    params = case.params("initial")
    state = jax.jit(optimizer.init)(params)
    for batch in batches:
        params, state = jax.device_get(step(params, state, batch))
    assert_close(params, case.params("final"))
