"""A reader gives stored weights the classes of its target."""

import jax
import numpy as np
import optax
import pytest

from flax_extra.checkpoint import CheckpointFileReader, CheckpointFileWriter
from flax_extra.evaluation import predict
from flax_extra.optimizer import average_weights
from flax_extra.training import TrainLoop, TrainTask
from tests.toys import arrays, assert_close, batches, last, mse

eqx = pytest.importorskip("equinox")


def init(rngs, x):
    return {"params": eqx.nn.Linear(x.shape[1], 2, key=rngs["params"])}


def apply(variables, x):
    return jax.vmap(variables["params"])(x)


@pytest.mark.slow
def test_a_stored_equinox_model_predicts_with_its_average(tmp_path):
    task = TrainTask(apply, average_weights(optax.sgd(0.5), 0.5), mse, batches(4, 4, 4))
    trained = last(TrainLoop(init, task, 0, stdout=False, devices=1))
    CheckpointFileWriter(tmp_path)(trained)
    x, _ = arrays(4)
    average = trained.eval_variables["params"]
    assert not np.allclose(average.weight, trained.model_params.weight)
    for target in init, init({"params": jax.random.key(1)}, x):
        reader = CheckpointFileReader(tmp_path, target)
        assert_close(predict(apply, reader.read(), x), x @ average.weight.T + average.bias)
        assert isinstance(reader.variables(3)["params"], eqx.nn.Linear)

    with pytest.raises(TypeError, match="to the reader, as its target"):
        predict(apply, CheckpointFileReader(tmp_path).read(), x)
