"""What each of the two processes of test_processes.py runs. A failed check fails the process."""

import contextlib
import sys
import threading
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.experimental import multihost_utils

from flax_extra import checkpoint as ck
from flax_extra import combinator as cb
from flax_extra.checkpoint import _orbax
from tests.checkpoint.samples import assert_identical, files_limited_to, sample, too_large

WEIGHTS = np.arange(24, dtype=np.float32).reshape(8, 3)


def distributed(step, score, weights=WEIGHTS):
    mesh = jax.sharding.Mesh(jax.devices(), "x")

    def spread(array, *axes):
        sharding = jax.NamedSharding(mesh, jax.P(*axes))
        return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

    params = {"sharded": spread(weights, "x"), "replicated": spread(WEIGHTS + step)}
    key = jax.random.wrap_key_data(spread(np.uint32([0, step])))
    return sample(step, score, model_params=params, model_state={"key": key})


def save_with_every_stage(root):
    assert ck.CheckpointFileReader(root / "run")._find().step == 1
    best = ck.LowestCheckpointFileWriter(root / "run", "score", background=True)
    regular = ck.CheckpointFileWriter(root / "run", background=True)
    with cb.serial(ck.SummaryLogger(), ck.SummaryWriter(root / "events"), best, regular) as stages:
        for step, score in [(2, 0.5), (3, 0.25), (4, 0.75)]:
            stages(distributed(step, score))
    assert best.best_metric == 0.25
    assert_identical(ck.CheckpointFileReader(root / "run")._find().model_params["sharded"], WEIGHTS)


def run_collectives_during_a_background_save(root):
    gate, save = threading.Event(), _orbax.save
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_orbax, "save", lambda *args: gate.wait(60) and save(*args))
        with ck.CheckpointFileWriter(root / "overlap", background=True) as write:
            write(distributed(1, 0))
            assert ck.CheckpointFileReader(root / "overlap").steps() == []
            multihost_utils.sync_global_devices("both have looked")
            gate.set()
            for _ in range(20):
                assert multihost_utils.process_allgather(np.int32(1)).sum() == 2
    assert ck.CheckpointFileReader(root / "overlap").steps() == [1]


def fail_together(root):
    with pytest.raises(FileExistsError, match="overwrite=False"):
        ck.CheckpointFileWriter(root / "run", overwrite=False)(distributed(2, 0))
    with pytest.raises(ValueError, match="sharded is not finite"):
        ck.CheckpointFileWriter(root / "run")(distributed(5, 0, np.where(WEIGHTS > 22, np.nan, 0)))
    with pytest.raises(RuntimeError, match="another process"):
        ck.LowestCheckpointFileWriter(root / "locked", "score")(distributed(2, 0))
    with pytest.raises(OSError, match="could not write the events"):
        ck.SummaryWriter(root / "run" / ".lock")(distributed(2, 0))
    with pytest.raises(RuntimeError, match="find different checkpoints"):
        ck.CheckpointFileReader(root / ("run", "elsewhere")[jax.process_index()])._find()
    with (
        files_limited_to(2**21) if jax.process_index() == 0 else contextlib.nullcontext(),
        pytest.raises(OSError, match="could not save step 5"),
        ck.CheckpointFileWriter(root / "run", background=True) as write,
    ):
        write(too_large(5))


def main():
    address, process, root = sys.argv[1:]
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=int(process),
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )
    save_with_every_stage(Path(root))
    run_collectives_during_a_background_save(Path(root))
    fail_together(Path(root))
