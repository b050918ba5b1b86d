"""Two real processes on loopback, with two emulated devices each."""

import jax
import pytest

from flax_extra.checkpoint import (
    CheckpointFileReader,
    CheckpointFileWriter,
    LowestCheckpointFileReader,
    read_runs,
)
from tests.checkpoint.pair import WEIGHTS
from tests.checkpoint.samples import assert_identical, sample, write_all
from tests.parallel.pair import run_two


def run_pair(root):
    statuses, outputs = run_two("from tests.checkpoint.pair import main; main()", root)
    assert statuses == [0, 0], "".join(stderr for _, stderr in outputs)
    return [stdout for stdout, _ in outputs]


@pytest.mark.slow
def test_two_processes_save_and_fail_together(tmp_path):
    write_all(CheckpointFileWriter(tmp_path / "run"), [1])
    with CheckpointFileWriter(tmp_path / "locked") as holder:
        holder(sample(1))
        first, second = run_pair(tmp_path)

    assert "Step      4: eval score" in first
    assert "Step" not in second
    assert len(list((tmp_path / "events").iterdir())) == 1
    assert CheckpointFileReader(tmp_path / "run").steps() == [2, 3, 4]
    recorded = read_runs(tmp_path / "run", tmp_path / "mountpoint")
    assert [(run.step, run.settings) for run in recorded] == [(4, {"process": 0}), (3, {})]
    assert recorded.history()["step"].tolist() == [1, 2, 3, 4, 1, 2, 3]
    assert not list((tmp_path / "run").glob(".partial-*"))
    assert_identical(
        LowestCheckpointFileReader(tmp_path / "run", metric="score").variables(),
        {"params": {"sharded": WEIGHTS, "replicated": WEIGHTS + 3}, "key": jax.random.key(3)},
    )
