import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from flax_extra._internal.trees import by_name
from flax_extra.checkpoint import CheckpointFileReader, CheckpointFileWriter
from flax_extra.metrics import cross_entropy
from flax_extra.model import load_pretrained
from flax_extra.training import TrainLoop, TrainTask
from tests.model.compare import assert_close, random_variables
from tests.model.test_llama import MODEL
from tests.toys import last

pytestmark = pytest.mark.slow

TOKENS = np.random.default_rng(0).integers(128, size=(4, 9))


@pytest.fixture
def folder(tmp_path):
    model = MODEL.clone(vocab_size=128, qkv_bias=True)
    model.export(tmp_path / "base", random_variables(model, TOKENS), dtype="bfloat16")
    return tmp_path / "base"


def loop(model, init, n_steps=2, trainable=None, precision=None, **options):
    data = [(TOKENS[:, :-1], TOKENS[:, 1:])]
    optimizer = optax.sgd(1.0, momentum=0.9)
    task = TrainTask(
        model.apply, optimizer, cross_entropy, data, trainable=trainable, precision=precision
    )
    return TrainLoop(init, task, 0, n_steps=n_steps, stdout=False, **options)


@pytest.mark.devices(4)
@pytest.mark.parametrize(
    ("options", "trainable"),
    [({}, None), ({"lora_rank": 2, "quantize": "nf4"}, "*lora_*")],
    ids=["full", "lora"],
)
def test_a_model_loads_into_its_shards_and_trains_as_on_one_device(folder, options, trainable):
    mesh = jax.make_mesh((2, 2), ("data", "model"), devices=jax.devices()[:4])
    with jax.set_mesh(mesh):
        model, split = load_pretrained(folder, strategy="fsdp", **options)
    for name, leaf in by_name(split).items():
        if name.endswith(("embedding", "kernel")) and "lora_" not in name:
            assert leaf.addressable_shards[0].data.size == leaf.size // 4, name

    _, whole = load_pretrained(folder, **options)
    assert jax.tree.all(jax.tree.map(np.array_equal, split, whole))
    wanted = last(loop(model, whole, trainable=trainable, devices=1))
    found = last(loop(model, split, trainable=trainable, devices=mesh, strategy="fsdp"))
    assert_close(found.trainable_params, jax.device_get(wanted.trainable_params))
    model.export(folder.parent / "out", found.variables)


@pytest.mark.parametrize(("quantize", "precision"), [("int8", "bfloat16"), ("nf4", None)])
def test_a_quantized_base_learns_resumes_and_keeps_its_types(folder, quantize, precision):
    model, variables = load_pretrained(folder, lora_rank=2, quantize=quantize)
    options = {"trainable": "*lora_*", "precision": precision, "devices": 1}
    first, *_, unbroken = loop(model, variables, 4, n_steps_per_checkpoint=1, **options)
    assert unbroken.loss < first.loss
    with CheckpointFileWriter(folder.parent / "run") as write:
        write(first)
    reader = CheckpointFileReader(folder.parent / "run", target=variables)
    resumed = by_name(last(loop(model, reader, 4, **options)).variables)
    for name, leaf in by_name(unbroken.variables).items():
        np.testing.assert_array_equal(resumed[name], leaf, strict=True)
        assert leaf.dtype == by_name(variables)[name].dtype
        assert (leaf.dtype == jnp.float32) == ("lora_" in name)
