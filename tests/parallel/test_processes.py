"""Two real processes on loopback, with two emulated devices each."""

import json
import signal

import pytest

from flax_extra.checkpoint import CheckpointFileReader
from tests.parallel.pair import run_two
from tests.parallel.worker import train
from tests.toys import assert_close

pytestmark = pytest.mark.slow


def run_pair(root, *jobs):
    return run_two("from tests.parallel.worker import main; main()", root, json.dumps(jobs))


def assert_as_alone(root, name, n_steps):
    train(name, root / "alone" / name, n_steps, interval=999)
    found, expected = (CheckpointFileReader(d / name).read() for d in (root, root / "alone"))
    assert found.step == n_steps
    assert_close(found.variables, expected.variables)
    assert_close(found.metrics["eval"], expected.metrics["eval"])


def test_two_processes_equal_one_and_stop_together(tmp_path):
    train("sgd", tmp_path / "sgd", 2)  # The pair takes this run over from one process.
    jobs = [
        ("sgd", 7, "", 0),
        ("singd", 4, "", 0),
        ("singd", 7, "", 0),
        ("fsdp", 999, "SIGTERM", 3),
    ]
    statuses, (first, second) = run_pair(tmp_path, *jobs)
    assert statuses == [143, 143], (first, second)
    assert "Resuming at step 2" in first[0]
    assert "Step      7: eval" in first[0]
    assert second[0] == ""
    assert_as_alone(tmp_path, "sgd", 7)
    assert_as_alone(tmp_path, "singd", 7)

    stopped = CheckpointFileReader(tmp_path / "fsdp").read()
    assert stopped.is_last
    assert {(tmp_path / f"step-{n}").read_text() for n in (0, 1)} == {str(stopped.step)}
    train("fsdp", tmp_path / "fsdp", 12)  # And one process takes this run over from the pair.
    assert_as_alone(tmp_path, "fsdp", 12)


def test_when_one_is_killed_the_other_fails_and_a_restart_resumes(tmp_path):
    statuses, outputs = run_pair(tmp_path, ("sgd", 12, "SIGKILL", 7))
    assert statuses[0] != 0, outputs
    assert statuses[1] == -signal.SIGKILL
    statuses, outputs = run_pair(tmp_path, ("sgd", 12, "", 0))
    assert statuses == [0, 0], outputs
    assert "Resuming at step 5" in outputs[0][0]
    assert_as_alone(tmp_path, "sgd", 12)
