"""A metric of the whole set may be an array, which writers keep and reporters pass over."""

import numpy as np
import optax
import pytest
from flax import linen as nn
from sklearn.metrics import confusion_matrix

from flax_extra import combinator as cb
from flax_extra.checkpoint import (
    CheckpointFileReader,
    CheckpointFileWriter,
    HighestCheckpointFileWriter,
    SummaryWriter,
)
from flax_extra.cross_validation import Learner, cross_validate
from flax_extra.evaluation import EvalLoop, EvalTask
from flax_extra.metrics import whole_set
from flax_extra.report import EarlyStopping, History, LivePlot, ProgressBar, SummaryLogger
from flax_extra.state import Checkpoint
from tests.toys import LINEAR, arrays, batches, linear_loop, mse

X, Y = arrays(12)


def evaluator(function):
    metrics = {"loss": mse, "table": whole_set(function)}
    return EvalLoop(EvalTask(LINEAR.apply, metrics, [(X[:6], Y[:6]), (X[6:], Y[6:])]), 0)


def confusion(outputs, targets):
    return confusion_matrix(targets.argmax(-1), outputs.argmax(-1))


def test_an_array_is_stored_and_resumed_and_reporters_go_on(tmp_path):
    history = History()
    reporters = [
        history,
        SummaryLogger(),
        ProgressBar(),
        LivePlot(),
        SummaryWriter(tmp_path / "tb"),
    ]
    for n_steps in 1, 2:
        reader = CheckpointFileReader(tmp_path, LINEAR.init)
        with cb.serial(evaluator(confusion), *reporters, CheckpointFileWriter(tmp_path)) as stages:
            [checkpoint] = map(stages, linear_loop(batches(4, 4), reader, n_steps=n_steps))
        expected = confusion(LINEAR.apply(checkpoint.variables, X), Y)
        np.testing.assert_array_equal(checkpoint.metric("table"), expected, strict=True)
        np.testing.assert_array_equal(reader.read().metric("table"), expected, strict=True)
    assert "eval/loss" in repr(checkpoint)
    assert "eval/table" not in checkpoint.flat_metrics
    assert list(history.to_pandas().filter(like="eval/")) == ["eval/loss"]
    SummaryLogger()(checkpoint.replace(is_preempted=True))


def test_a_stage_that_ranks_checkpoints_refuses_an_array(tmp_path):
    checkpoint = Checkpoint(1, metrics={"eval": {"table": np.eye(2)}})
    best = HighestCheckpointFileWriter(tmp_path, metric="table")
    for stage in best, EarlyStopping("table", mode="max", patience=1):
        with pytest.raises(ValueError, match=r"eval/table must be one number.*\(2, 2\)"):
            stage(checkpoint)


@pytest.mark.parametrize("result", ["good", None, ([1, 2], [1, 2, 3])])
def test_what_is_no_array_of_numbers_is_refused(result):
    with pytest.raises(ValueError, match="'table' must be a number or an array"):
        evaluator(lambda *_: result)(next(linear_loop(batches(4))))


@pytest.mark.slow
@pytest.mark.parametrize("n_outputs", [1, 2])
def test_cross_validation_keeps_each_folds_array(n_outputs):
    def table(logits, labels):
        chosen = logits.argmax(1) if n_outputs == 2 else logits.ravel() > 0
        return confusion_matrix(labels, chosen, labels=[0, 1])

    learner = Learner(nn.Dense(n_outputs), optax.sgd(0.1), metrics={"table": whole_set(table)})
    labels = X[:, 0] > 0
    result = cross_validate(learner, X, labels, splits=2)
    assert result.scores["table"].shape == (1, 2, 2, 2)
    expected = confusion_matrix(labels, result.predictions[0])
    np.testing.assert_array_equal(result.scores["table"].sum((0, 1)), expected)
    assert "table" not in repr(result)


def test_a_stray_label_shows_among_the_classes():
    labels = ["Benign", "Malignant"] * 5 + ["Benign ", "Malignant"]
    with pytest.raises(ValueError, match="'Benign', 'Benign ', 'Malignant'"):
        cross_validate(Learner(nn.Dense(2)), X, labels, splits=2)
