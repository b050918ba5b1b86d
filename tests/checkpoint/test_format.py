"""The stored format is a promise. The fixtures were written once: never regenerate them."""

import json
import math
import shutil
import zlib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from flax_extra.checkpoint import (
    Checkpoint,
    CheckpointFileReader,
    CheckpointFileWriter,
    LowestCheckpointFileReader,
    LowestCheckpointFileWriter,
    find_stored,
)
from flax_extra.checkpoint._structure import conform
from tests.checkpoint.samples import (
    assert_identical,
    contents,
    files,
    sample,
    write_all,
)

FIXTURE = Path(__file__).with_name("format_1")
FIXTURE_2 = Path(__file__).with_name("format_2")
FIXTURE_3 = Path(__file__).with_name("format_3")


def fixture_checkpoint():
    params = {"kernel": np.float32([[1, 2], [3, 4]]), "a.b": np.array([0.5], jnp.bfloat16)}
    others = [jax.random.key(7), np.zeros((0, 2)), np.int64(2**40), np.array([2], jnp.int4), 1j]
    return Checkpoint(
        6,
        params,
        {"others": {1: others}},
        (optax.TraceState(trace={"kernel": np.float32([[5, 6], [7, 8]])}), optax.EmptyState()),
        loss=0.25,
        n_completed_steps=5,
        elapsed_time=1.5,
        metrics={"eval": {"top/1": 0.5, "perplexity": math.inf}},
        run_id="fixture",
        data_state={"state": (b"\x00\xff", 2**100, np.uint32([1, 2]))},
        stage_state={"patience": 2},
    )


def fixture_2_checkpoint():
    """Two processes stored it, each with half of the rows of `base` and of the trace."""
    first = fixture_checkpoint()
    params = {**first.model_params, "base": np.arange(8, dtype=np.int8).reshape(4, 2)}
    return first.replace(
        model_params=params, epoch=3, frozen_paths=frozenset({"base"}), loop_state={"key": [0, 7]}
    )


def fixture_3_checkpoint():
    """Two processes stored it, in the same way. Its uint4 is stored as bytes, and its int4 not."""
    second = fixture_2_checkpoint()
    return second.replace(
        model_state={**second.model_state, "narrow": np.array([9], jnp.uint4)},
        should_stop=True,
        n_examples=48,
        n_terms=96.5,
        params_checksum=123,
        statistics_checksum=456,
    )


def stored_fields(checkpoint):
    return {**vars(checkpoint), "frozen_paths": sorted(checkpoint.frozen_paths)}


@pytest.mark.parametrize(
    ("folder", "make"),
    [
        (FIXTURE, fixture_checkpoint),
        (FIXTURE_2, fixture_2_checkpoint),
        (FIXTURE_3, fixture_3_checkpoint),
    ],
)
def test_every_format_opens(folder, make):
    expected = make()
    for reader in (
        CheckpointFileReader(folder),
        LowestCheckpointFileReader(folder, metric="top/1"),
    ):
        for stored in (conform(reader.read(), expected), find_stored(reader).restore(expected)):
            assert_identical(stored_fields(stored), stored_fields(expected))


def test_a_run_of_format_1_goes_on(tmp_path):
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    assert LowestCheckpointFileWriter(tmp_path, "top/1").best_metric == 0.5
    write_all(CheckpointFileWriter(tmp_path), [7], run="fixture")
    assert CheckpointFileReader(tmp_path).steps() == [6, 7]
    assert [CheckpointFileReader(tmp_path).read(step).step for step in (6, 7)] == [6, 7]
    write_all(CheckpointFileWriter(tmp_path, keep=1), [8], run="fixture")
    assert CheckpointFileReader(tmp_path).steps() == [8]


def test_a_newer_format_is_refused_not_skipped(tmp_path):
    write_all(CheckpointFileWriter(tmp_path), [1, 2])
    document = tmp_path / "2" / "checkpoint.json"
    document.write_text(json.dumps({**json.loads(document.read_text()), "format": 4}))
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=r"format version 4, which is newer .* upgrade"):
        CheckpointFileReader(tmp_path).read()
    with pytest.raises(ValueError, match="format version 4"):
        CheckpointFileWriter(tmp_path, keep=1)(sample(3))
    assert contents(tmp_path) == before


def test_a_step_opens_without_this_package(tmp_path):
    CheckpointFileWriter(tmp_path)(fixture_checkpoint())
    import orbax.checkpoint as ocp  # After the writer, which keeps this import from warning.

    step = tmp_path / "6"
    with ocp.PyTreeCheckpointer() as checkpointer:
        tree = checkpointer.restore(step / "arrays")
    assert tree["model_params"]["kernel"].tolist() == [[1, 2], [3, 4]]
    assert tree["optimizer_state"]["0"]["trace"]["kernel"].tolist() == [[5, 6], [7, 8]]
    document = json.loads((step / "checkpoint.json").read_text(), parse_constant=pytest.fail)
    assert (document["format"], document["step"], document["loss"]) == (3, 6, 0.25)
    assert json.loads((step / "checksums.json").read_text()) == {
        str(file.relative_to(step)): f"{zlib.crc32(file.read_bytes()):08x}"
        for file in files(step)
        if file.name != "checksums.json"
    }
