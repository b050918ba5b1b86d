"""The main steps lower for CUDA and TPU, as they would be traced there. Nothing is run."""

import jax
import numpy as np
import optax
import pytest

from flax_extra.metrics import cross_entropy
from flax_extra.model import GPT2, RNNLM, SmallCNN
from flax_extra.optimizer import auto_singd
from flax_extra.sharding import Placement
from flax_extra.training import TrainLoop, TrainTask
from flax_extra.training._program import Program
from tests.sharding.models import Linen, mesh_of

TOKENS = np.zeros((4, 4), np.int32)
IMAGES = np.zeros((4, 8, 8, 1), np.float32)
TRANSFORMER = GPT2(vocab_size=7, d_model=8, n_layers=1, n_heads=2, max_length=4)
FOUR = pytest.mark.devices(4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "task", "options", "wanted"),
    [
        pytest.param(RNNLM(7, 8), {}, {}, "stablehlo.while", id="plain"),
        pytest.param(SmallCNN(), {"precision": "float16"}, {}, "xf16>", id="half precision"),
        pytest.param(Linen(), {"optimizer": auto_singd(0.1)}, {}, "stablehlo.case", id="SINGD"),
        pytest.param(
            Linen(), {}, {"devices": 4, "strategy": "fsdp"}, '"batch"=4', id="fsdp", marks=FOUR
        ),
        pytest.param(
            TRANSFORMER,
            {"precision": "bfloat16"},
            {"devices": (2, 2), "strategy": "fsdp"},
            '{"model"}',
            id="mesh",
            marks=FOUR,
        ),
    ],
)
def test_a_step_lowers_for_accelerators(monkeypatch, model, task, options, wanted):
    # Without these, the trace would take the paths that are tuned for a CPU.
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(Placement, "is_cpu", False)
    batch = (IMAGES, TOKENS[0]) if isinstance(model, SmallCNN) else (TOKENS, TOKENS)
    shapes = jax.eval_shape(model.init, jax.random.key(0), batch[0])
    variables = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
    task = TrainTask(
        model.apply, loss=cross_entropy, data=[batch], **{"optimizer": optax.sgd(0.1)} | task
    )
    devices = options.get("devices", 1)
    options = options | {"devices": mesh_of(*devices) if isinstance(devices, tuple) else devices}
    loop = TrainLoop(variables, task, 0, stdout=False, **options)

    def export(program, *args):
        with program._placement.scope():
            return jax.export.export(jax.jit(program._train_step), platforms=["cuda", "tpu"])(*args)

    monkeypatch.setattr(Program, "trace", export)
    exported = loop.trace_step()
    assert exported.platforms == ("cuda", "tpu")
    assert exported.nr_devices == np.prod(devices)
    assert wanted in exported.mlir_module()
    assert "callback" not in exported.mlir_module()
