"""Frozen parameters are stored once, and stay for as long as a step needs them."""

import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from flax_extra import combinator as cb
from flax_extra.checkpoint import (
    CheckpointFileReader,
    CheckpointFileWriter,
    DamagedCheckpointError,
    LowestCheckpointFileReader,
    LowestCheckpointFileWriter,
    _shards,
    find_stored,
)
from tests.checkpoint.samples import (
    assert_identical,
    damage_arrays,
    files,
    n_bytes_moved,
    with_frozen,
)

SIZE = 2**21


def base(value, size=4):
    return {"w": jnp.asarray(np.full(size, value, np.int8)), "b": jnp.asarray(np.float32([value]))}


def bases(folder):
    return sorted(folder.glob("frozen-*"))


def both_writers(folder, **options):
    best = LowestCheckpointFileWriter(folder, "score", **options)
    return cb.serial(best, CheckpointFileWriter(folder, keep=1, **options))


def stored_value(reader):
    return reader.read().model_params["base"]["w"][0]


@pytest.mark.parametrize("background", [False, True])
def test_the_base_is_written_once_and_never_read_again(tmp_path, monkeypatch, background):
    frozen = base(1, SIZE)
    with both_writers(tmp_path, background=background) as stages:
        stages(with_frozen(1, frozen, 5))
    fetched, fetch = [], _shards._pieces
    monkeypatch.setattr(_shards, "_pieces", lambda x: fetched.append(x.size) or fetch(x))

    for step in (2, 3):
        before = n_bytes_moved()
        with both_writers(tmp_path, background=background) as stages:
            stages(saved := with_frozen(step, frozen, -step))
        assert np.all(n_bytes_moved() - before < SIZE / 10)
        template = saved.replace(model_params=jax.tree.map(shape_of, saved.model_params))
        frozen = find_stored(CheckpointFileReader(tmp_path)).restore(template).model_params["base"]
        del saved
    assert 0 < max(fetched) < SIZE
    assert sum(file.stat().st_size for file in files(tmp_path)) < 1.1 * SIZE

    stored = CheckpointFileReader(tmp_path).read()
    assert_identical(stored.model_params, with_frozen(3, base(1, SIZE)).model_params)
    assert list(stored.trainable_params) == ["dense"]


def shape_of(leaf):
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=getattr(leaf, "sharding", None))


def test_replaced_leaves_are_stored_and_equal_ones_are_shared(tmp_path):
    first, mutable = base(1), np.int8([1, 1])
    versions = [first, base(1), {**first, "b": base(2)["b"]}, {**first, "w": mutable}]
    with CheckpointFileWriter(tmp_path, keep=None) as write:
        for step, (frozen, n_bases) in enumerate(zip(versions, [1, 1, 2, 3], strict=True), 1):
            write(with_frozen(step, frozen))
            assert len(bases(tmp_path)) == n_bases
            assert_identical(CheckpointFileReader(tmp_path).read().model_params["base"], frozen)
        mutable[0] = 7
        write(with_frozen(5, versions[-1]))
        with pytest.raises(ValueError, match="model_params/base/b is not finite"):
            write(with_frozen(6, {**first, "b": np.float32([np.nan])}))
    assert stored_value(CheckpointFileReader(tmp_path)) == 7
    assert_identical(CheckpointFileReader(tmp_path).read(1).model_params["base"], first)


@pytest.mark.parametrize("background", [False, True])
def test_a_base_goes_with_the_last_step_that_needs_it(tmp_path, background):
    best = LowestCheckpointFileReader(tmp_path, metric="score")
    with both_writers(tmp_path, background=background) as stages:
        for step, score in [(1, 1), (2, 5), (3, 5)]:
            stages(with_frozen(step, base(step), score))
    assert (stored_value(best), stored_value(CheckpointFileReader(tmp_path))) == (1, 3)
    assert len(bases(tmp_path)) == 2

    with (
        pytest.warns(UserWarning, match="aside"),
        both_writers(tmp_path, background=background) as stages,
    ):
        stages(with_frozen(1, base(9), run="b"))
    assert (len(bases(tmp_path)), stored_value(best)) == (1, 9)
    moved = shutil.move(tmp_path / "set-aside" / "001", tmp_path / "elsewhere")
    assert stored_value(CheckpointFileReader(moved)) == 3
    assert stored_value(LowestCheckpointFileReader(moved, metric="score")) == 1


@pytest.mark.parametrize("harm", [damage_arrays, shutil.rmtree])
def test_a_damaged_base_is_named_and_the_same_values_mend_it(tmp_path, harm):
    CheckpointFileWriter(tmp_path)(with_frozen(1, base(1)))
    harm(*bases(tmp_path))
    reader = CheckpointFileReader(tmp_path)
    for read in (reader.read, lambda: find_stored(reader)):
        with pytest.raises(DamagedCheckpointError, match=r"base of frozen parameters, .*frozen-"):
            read()
    CheckpointFileWriter(tmp_path)(with_frozen(2, base(1)))
    assert [reader.read(step).step for step in (1, 2)] == [1, 2]


def test_a_base_deleted_under_a_live_run_is_stored_again(tmp_path):
    with CheckpointFileWriter(tmp_path) as write:
        write(with_frozen(1, frozen := base(1)))
        files(*bases(tmp_path))[0].unlink()
        write(with_frozen(2, frozen))
    assert stored_value(CheckpointFileReader(tmp_path)) == 1
