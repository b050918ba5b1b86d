"""GPT-2, tensor-parallel and "fsdp", on two real processes with two emulated devices each."""

import json

import jax
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, Mesh

from flax_extra._internal.trees import by_name
from flax_extra.checkpoint import CheckpointFileReader, CheckpointFileWriter
from flax_extra.data import ArrayData
from flax_extra.evaluation import EvalLoop, EvalTask
from flax_extra.metrics import cross_entropy
from flax_extra.model import GPT2
from flax_extra.training import TrainLoop, TrainTask
from tests.parallel.pair import join, run_two
from tests.sharding.models import shard_shapes
from tests.toys import KEY, assert_close, last

MODEL = GPT2(vocab_size=11, d_model=8, n_layers=1, n_heads=2, max_length=4)
TOKENS = np.random.default_rng(0).integers(0, 11, (16, 5), np.int32)


def train(init, n_steps, **options):
    data = ArrayData(TOKENS[:, :-1], TOKENS[:, 1:], 8)
    task = TrainTask(MODEL.apply, optax.sgd(0.1, momentum=0.9), cross_entropy, data)
    return last(TrainLoop(init, task, KEY, n_steps=n_steps, stdout=False, **options))


def evaluate(checkpoint):
    data = ArrayData(TOKENS[:, :-1], TOKENS[:, 1:], 8)
    return EvalLoop(EvalTask(MODEL.apply, {"loss": cross_entropy}, data), KEY)(checkpoint)


def main():
    (folder,) = join()
    grid, names = np.reshape(jax.devices(), (2, 2)), ("data", "model")
    with CheckpointFileWriter(folder) as write:
        first = write(train(MODEL.init, 2, devices=Mesh(grid, names), strategy="fsdp"))
        # Here the batch axis lies inside each process, and the model axis spans them.
        with jax.set_mesh(Mesh(grid.T, names, axis_types=(AxisType.Explicit,) * 2)):
            options = {"strategy": "fsdp", "donate_checkpoints": True}
            second = write(evaluate(train(CheckpointFileReader(folder), 4, **options)))
    print(json.dumps([shard_shapes((c.model_params, c.optimizer_state)) for c in (first, second)]))


@pytest.mark.slow
def test_gpt2_on_two_processes_equals_one_device(tmp_path):
    statuses, outputs = run_two("from tests.sharding.test_processes import main; main()", tmp_path)
    assert statuses == [0, 0], "\n".join(stderr for _, stderr in outputs)
    for shapes in json.loads(outputs[1][0].splitlines()[-1]):
        for name, wanted in {
            "qkv/kernel": [4, 12],
            "mlp/output/kernel": [16, 4],
            "tokens/embedding": [11, 4],
        }.items():
            assert [shape for path, shape in shapes.items() if path.endswith(name)] == [wanted] * 2
    found = CheckpointFileReader(tmp_path).read()
    expected = evaluate(train(MODEL.init, 4, devices=1))
    assert_close(by_name(found.variables), by_name(expected.variables))
    assert_close(found.metrics["eval"], expected.metrics["eval"])
