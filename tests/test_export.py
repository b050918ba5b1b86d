"""An exported file gives the model's outputs at any batch size, without the model's code."""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx

from flax_extra import model as models
from flax_extra.data import unsplit
from flax_extra.evaluation import export
from flax_extra.nnx import adapt
from flax_extra.optimizer import average_weights
from tests.pages import ROOT
from tests.parallel.pair import run_two
from tests.toys import KEY, Net, arrays, assert_close, batches, last, make_loop, run_python

pytest.importorskip("flatbuffers")

X = arrays(11)[0]
SCALE = {"params": {"w": np.array([1, 2, 3], np.float32)}}


def scaled(variables, x):
    return x * variables["params"]["w"]


@pytest.fixture
def exported(tmp_path):
    def export_and_load(*args, **options):
        export(*args, tmp_path / "model.jax", **options)
        return jax.export.deserialize(bytearray((tmp_path / "model.jax").read_bytes()))

    return export_and_load


@pytest.mark.slow
def test_a_sharded_runs_average_is_served_by_jax_alone(tmp_path):
    model = Net(dropout=0.5, batch_norm=True)
    optimizer = average_weights(optax.sgd(0.5), 0.5)
    loop = make_loop(model, batches(8, 8, 8), optimizer=optimizer, devices=2, strategy="fsdp")
    checkpoint = last(loop)
    export(model.apply, checkpoint, X[:3], tmp_path / "model.jax")
    np.save(tmp_path / "x.npy", X)
    code = """
        import pathlib, sys
        sys.modules.update(flax=None, flax_extra=None, optax=None)
        import jax, numpy as np

        folder = pathlib.Path(sys.argv[1])
        model = jax.export.deserialize(bytearray((folder / "model.jax").read_bytes()))
        np.save(folder / "y.npy", model.call(np.load(folder / "x.npy")))
    """
    result = run_python(code, tmp_path)
    assert result.returncode == 0, result.stderr
    expected = model.apply(jax.device_get(checkpoint.eval_variables), X, train=False)
    assert_close(np.load(tmp_path / "y.npy"), expected)
    assert str(ROOT).encode() not in (tmp_path / "model.jax").read_bytes()


LLAMA = models.Llama(vocab_size=11, d_model=64, n_layers=2, n_heads=4, n_kv_heads=2, d_mlp=64)
LIBRARY = {
    "AlexNet": (models.AlexNet(3), (67, 67, 3)),
    "DigitsCNN": (models.DigitsCNN(), (8, 8, 1)),
    "LeakyCNN": (models.LeakyCNN(), (784,)),
    "SmallCNN": (models.SmallCNN(), (8, 8, 1)),
    "RNNLM": (models.RNNLM(11, 8, 1), (5,)),
    "GPT2": (models.GPT2(vocab_size=11, d_model=8, n_layers=1, n_heads=2, max_length=8), (5,)),
    "Llama": (LLAMA.clone(lora_rank=2, quantize="nf4"), (5,)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LIBRARY)
def test_every_model_of_the_library(name, exported):
    model, shape = LIBRARY[name]
    x = np.random.default_rng(0).integers(11, size=(5, *shape), dtype=np.int32)
    variables = jax.jit(model.init)(KEY, x)
    found = exported(model.apply, variables, x[:1]).call(x)
    assert_close(found, jax.jit(model.apply)(variables, x), 1e-4)


@pytest.mark.slow
def test_an_nnx_model_that_takes_the_length_of_its_batch(exported):
    class Model(nnx.Module):
        def __init__(self, rngs):
            self.linear = nnx.Linear(3, 2, rngs=rngs)
            self.dropout = nnx.Dropout(0.5, rngs=rngs)

        def __call__(self, x):
            return self.dropout(self.linear(x.reshape(len(x), -1)))

    model = adapt(Model)
    checkpoint = last(make_loop(model, batches(4)))
    linear = checkpoint.model_params["linear"]
    found = exported(model.eval_apply, checkpoint, X[:2]).call(X)
    assert_close(found, X @ linear["kernel"] + linear["bias"])


def test_classes_become_dicts_and_what_is_unsplit_keeps_its_shape(exported):
    class Pair(NamedTuple):
        second: jax.Array
        first: jax.Array

    def apply(variables, pair, shift):
        return Pair(scaled(variables, pair.second) + shift, pair.first[: len(pair.first)].argmax(1))

    model = exported(apply, SCALE, (Pair(X[:2], -X[:2]), unsplit(X[0])))
    found = model.call({"first": -X, "second": X}, X[1])
    assert_close(found, {"second": X * [1, 2, 3] + X[1], "first": X.argmin(1)})


def test_a_loaders_dict_becomes_keyword_arguments_without_its_labels(exported):
    class Loader:
        def __iter__(self):
            return itertools.repeat({"x": X, "labels": X})

    assert_close(exported(scaled, SCALE, Loader()).call(x=X[:4]), X[:4] * [1, 2, 3])


@pytest.mark.slow
def test_the_file_computes_in_the_precision_asked_for(exported):
    model = nn.Dense(4)
    variables = model.init(KEY, X)
    found = exported(model.apply, variables, X, precision="bfloat16").call(X)
    error = jnp.abs(found - model.apply(variables, X)).max()
    assert 1e-4 < error < 5e-2


@pytest.mark.parametrize(
    "apply",
    [
        lambda _, x: x - x.sum(0) / len(x),
        lambda _, x: x + (x.shape[0] == 1),
    ],
)
def test_a_file_that_would_differ_from_predict_is_not_written(apply, tmp_path):
    file = tmp_path / "model.jax"
    file.write_bytes(b"the last good model")
    with pytest.raises(ValueError, match="differs from predict's"):
        export(apply, SCALE, X, file)
    assert file.read_bytes() == b"the last good model"


@pytest.mark.slow
def test_two_processes_export_weights_that_each_holds_half_of(tmp_path):
    code = """
        from tests.parallel.pair import join

        [file] = join()
        import jax, numpy as np
        from flax_extra.data import ArrayData
        from flax_extra.evaluation import export

        mesh = jax.sharding.Mesh(np.array(jax.devices()), "batch")
        split = jax.NamedSharding(mesh, jax.P("batch"))
        w = jax.make_array_from_callback((4,), split, lambda at: np.arange(4, dtype="f")[at])
        data = ArrayData(np.arange(32.0).reshape(8, 4), (), batch_size=8)
        export(lambda v, x: x * v["params"]["w"], {"params": {"w": w}}, data, file)
    """
    statuses, outputs = run_two(code, tmp_path / "model.jax")
    assert statuses == [0, 0], outputs
    model = jax.export.deserialize(bytearray((tmp_path / "model.jax").read_bytes()))
    assert model.call(np.ones((1, 4))).tolist() == [[0, 1, 2, 3]]


@pytest.mark.devices(2)
def test_a_model_that_constrains_its_sharding_is_exported_for_one_device(exported):
    def apply(variables, x):
        return jax.lax.with_sharding_constraint(scaled(variables, x), jax.P("batch"))

    with jax.set_mesh(jax.sharding.Mesh(np.array(jax.devices()[:2]), "batch")):
        model = exported(apply, SCALE, X)
    assert_close(model.call(X[:3]), X[:3] * [1, 2, 3])
