"""What each of the two processes of test_processes.py runs. A failed check fails the process."""

import contextlib
import os
from pathlib import Path

import jax
import numpy as np
import pytest
from etils import epath
from jax.experimental import multihost_utils

from flax_extra import checkpoint as ck
from flax_extra import combinator as cb
from tests.checkpoint.samples import (
    assert_identical,
    files,
    files_limited_to,
    flip_bit,
    hold_background_saves,
    n_bytes_moved,
    sample,
    too_large,
    with_frozen,
)
from tests.mounts import KINDS, mounted
from tests.parallel.pair import join

WEIGHTS = np.arange(24, dtype=np.float32).reshape(8, 3)


def sharding(*axes):
    return jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P(*axes))


def spread(array, *axes):
    return jax.make_array_from_callback(array.shape, sharding(*axes), array.__getitem__)


def distributed(step, score, weights=WEIGHTS):
    params = {"sharded": spread(weights, "x"), "replicated": spread(WEIGHTS + step)}
    key = jax.random.wrap_key_data(spread(np.uint32([0, step])))
    return sample(step, score, model_params=params, model_state={"key": key})


def save_with_every_stage(root):
    assert ck.CheckpointFileReader(root / "run")._find().outline.step == 1
    best = ck.LowestCheckpointFileWriter(root / "run", "score", background=True)
    settings = {"process": jax.process_index()}
    regular = ck.CheckpointFileWriter(root / "run", background=True, settings=settings)
    with cb.serial(ck.SummaryLogger(), ck.SummaryWriter(root / "events"), best, regular) as stages:
        for step, score in [(2, 0.5), (3, 0.25), (4, 0.75)]:
            stages(distributed(step, score))
    assert best.best_metric == 0.25
    assert_identical(ck.CheckpointFileReader(root / "run").read().model_params["sharded"], WEIGHTS)


def move_only_a_share(root):
    """Saves by rows, with a frozen base, and restores by rows and by columns."""
    whole = np.arange(2**22, dtype=np.float32).reshape(2048, 2048)
    base = {"w": spread(whole, "x")}
    saved = with_frozen(1, base, optimizer_state=[spread(whole + 1, "x"), jax.random.key(1)])
    before = n_bytes_moved()
    with ck.CheckpointFileWriter(root / "shares") as write:
        write(saved)
    assert np.all((n_bytes_moved() - before) / whole.nbytes < 1.1)
    assert (n_bytes_moved() - before)[1] > whole.nbytes

    def template(*axes):
        def of(leaf):
            spec = axes if leaf.shape == whole.shape else ()
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding(*spec))

        return ck.Checkpoint(0, *jax.tree.map(of, (saved.model_params, {}, saved.optimizer_state)))

    before = n_bytes_moved()
    found = ck.find_stored(ck.CheckpointFileReader(root / "shares"))
    verified = n_bytes_moved()
    found.restore(template("x"))
    assert (verified - before)[0] < 1.1 * whole.nbytes
    assert (n_bytes_moved() - verified)[0] < 1.1 * whole.nbytes
    restored = found.restore(template(None, "x"))
    moment, key = restored.optimizer_state
    assert (moment.sharding, key.sharding) == (sharding(None, "x"), sharding())
    for shard in moment.addressable_shards:
        np.testing.assert_array_equal(shard.data, whole[shard.index] + 1)

    with ck.CheckpointFileWriter(root / "shares") as write:
        write(restored.replace(step=2))
    assert len(list((root / "shares").glob("frozen-*"))) == 1
    if jax.process_index() == 0:
        flip_bit(max(files(root / "shares/2/arrays/ocdbt.process_1"), key=os.path.getsize))
    multihost_utils.sync_global_devices("damaged")
    with pytest.warns(UserWarning, match="process_1/.* fails its checksum.* using step 1"):
        assert ck.find_stored(ck.CheckpointFileReader(root / "shares")).outline.step == 1


def decide_alike():
    seen = []
    stage = ck.every(lambda checkpoint: seen.append(checkpoint.step), seconds=1000)
    for step, seconds in enumerate([(0, 0), (1, 5000), (1500, 1), (1, 1)], 1):
        stage(sample(step, elapsed_time=seconds[jax.process_index()]))
    assert seen == [1, 3]


def run_collectives_during_a_background_save(root):
    with pytest.MonkeyPatch.context() as patch:
        gate = hold_background_saves(patch)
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
    for background in (False, True):
        with (
            files_limited_to(2**19) if jax.process_index() == 1 else contextlib.nullcontext(),
            pytest.raises(OSError, match=r"could not save step 5.*too large"),
            ck.CheckpointFileWriter(root / "run", background=background) as write,
        ):
            write(distributed(5, 0, np.ones((1024, 1024), np.float32)))
    with pytest.raises(OSError, match="process 1 does not see"):
        ck.CheckpointFileWriter(root / f"own disk {jax.process_index()}")(distributed(1, 0))


def save_on_a_mount(root, kind):
    """Each process is a host. Listings leave out the second one's share."""
    folder = root / kind
    with mounted(folder, kind, host=jax.process_index()) as mount:
        mount.unlisted.add("ocdbt.process_1")
        best = ck.LowestCheckpointFileWriter(folder, "score", background=True)
        base = {"w": spread(WEIGHTS, "x")}
        with cb.serial(best, ck.CheckpointFileWriter(folder, background=True)) as stages:
            for step in (1, 2):
                state = spread(WEIGHTS + step, "x")
                stages(with_frozen(step, base, step, optimizer_state=state, is_last=step == 2))
        mount.unlisted.clear()
        assert not [path for name, path in mount.operations if name == "unlink" and "/d/" in path]
        with ck.CheckpointFileWriter(folder, keep=1) as write:
            write(with_frozen(3, base, optimizer_state=spread(WEIGHTS + 3, "x")))
        assert ck.find_stored(ck.CheckpointFileReader(folder)).outline.step == 3
    assert not (folder / "2").exists()
    stored = ck.LowestCheckpointFileReader(folder, metric="score").read()
    assert_identical(
        (stored.model_params["base"], stored.optimizer_state), ({"w": WEIGHTS}, WEIGHTS + 1)
    )


def keep_the_old_step_if_orbax_misses_a_share(root):
    with ck.CheckpointFileWriter(root / "missed", keep=1) as write:
        write(distributed(1, 0))
        kind, glob = type(epath.Path(root)), type(epath.Path(root)).glob
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(kind, "glob", lambda *args: sorted(glob(*args))[:1])
            with pytest.raises(OSError, match=r"ocdbt\.process_1 did not arrive"):
                write(distributed(2, 0))
    assert ck.CheckpointFileReader(root / "missed").read().step == 1


def main():
    (root,) = join()
    save_with_every_stage(Path(root))
    run_collectives_during_a_background_save(Path(root))
    move_only_a_share(Path(root))
    decide_alike()
    for kind in KINDS:
        save_on_a_mount(Path(root), kind)
    keep_the_old_step_if_orbax_misses_a_share(Path(root))
    fail_together(Path(root))
