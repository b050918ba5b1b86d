"""Batches that are one mapping, and loaders in `predict`."""

from collections import UserDict

import jax
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx

from flax_extra.checkpoint import CheckpointFileReader, CheckpointFileWriter
from flax_extra.data import ArrayData
from flax_extra.evaluation import EvalLoop, EvalTask, predict
from flax_extra.metrics import cross_entropy, whole_set
from flax_extra.nnx import adapt
from flax_extra.state import Checkpoint
from flax_extra.training import DivergenceError, TrainLoop, TrainTask, objective
from tests.toys import KEY, assert_close, assert_same, last, mse

X, GATE, Y = np.random.default_rng(0).normal(size=(3, 8)).astype(np.float32)
BATCH = {"labels": Y, "x": X, "gate": GATE}
W = {"params": {"w": np.float32(1)}}
OUTPUTS = X + 2 * GATE
STEPPED = 1 - 0.1 * np.mean(2 * (OUTPUTS - Y) * X)


def init(rngs, *, x, gate):
    return W


def apply(variables, *, x, gate):
    return variables["params"]["w"] * x + 2 * gate


class Linen(nn.Module):
    @nn.compact
    def __call__(self, x, gate, train=False):
        return self.param("w", nn.initializers.ones, ()) * x + 2 * gate * train


class NNX(nnx.Module):
    def __init__(self, _):
        self.w = nnx.Param(jax.numpy.ones(()))

    def __call__(self, x, gate):
        return self.w[...] * x + 2 * gate


def trained(data, init=init, apply=apply, loss=mse, targets="labels", task=None, **options):
    task = TrainTask(apply, optax.sgd(0.1), loss, data, targets=targets, **(task or {}))
    return last(TrainLoop(init, task, KEY, stdout=False, **{"devices": 1, **options}))


class Loader:
    def __init__(self, *batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


@pytest.mark.parametrize("model", [Linen(), adapt(NNX)])
def test_the_other_entries_are_keyword_arguments(model):
    assert_close(trained([UserDict(BATCH)], model.init, model.apply).model_params["w"], STEPPED)


@pytest.mark.parametrize(
    "options",
    [
        {"task": {"n_micro_batches": 3}, "n_steps_per_dispatch": 2},
        {"devices": 2, "strategy": "pmap", "input_sample": BATCH},
        {"devices": 4, "task": {"n_micro_batches": 2}},
        {"loss": objective(lambda model, inputs, y: mse(model(**inputs), y))},
    ],
)
def test_the_step_is_the_whole_batchs(options):
    assert_close(trained([BATCH], **options).model_params["w"], STEPPED)


def test_several_targets_come_in_the_order_of_their_keys():
    def loss(outputs, y, extra):
        return mse(outputs, y) + extra.mean()

    found = trained([BATCH | {"extra": [3.0] * 8}], loss=loss, targets=("labels", "extra"))
    assert_close(found.loss, mse(OUTPUTS, Y) + 3)


def stream():
    return pytest.importorskip("datasets").Dataset.from_dict(BATCH).to_iterable_dataset().batch(2)


@pytest.mark.slow
@pytest.mark.parametrize("make_data", [lambda: ArrayData(BATCH, (), 2, shuffle=True), stream])
def test_a_run_resumes(make_data, tmp_path):
    with CheckpointFileWriter(tmp_path) as write:
        write(trained(make_data(), n_steps=2))
    resumed = trained(make_data(), CheckpointFileReader(tmp_path, init))
    assert_same(resumed.variables, trained(make_data()).variables)


@pytest.mark.slow
def test_a_diagnosis_names_the_bad_entry():
    with pytest.raises(DivergenceError) as caught:
        trained([BATCH | {"gate": np.where(np.arange(8) == 5, np.nan, GATE)}])
    assert "inputs/gate" in str(caught.value.diagnose())


@pytest.mark.parametrize("kind", [list, iter])
def test_evaluation(kind):
    parts = [batch for batch, _ in ArrayData(BATCH, (), 6)]
    metrics = {"mse": mse, "median": whole_set(lambda outputs, y: np.median(outputs - y))}
    evaluate = EvalLoop(EvalTask(apply, metrics, kind(parts), targets="labels"), KEY, devices=2)
    for _ in range(2):
        found = evaluate(Checkpoint(1, W["params"])).metrics["eval"]
        assert_close(found, {"mse": mse(OUTPUTS, Y), "median": np.median(OUTPUTS - Y)})


@pytest.mark.parametrize(
    ("batch", "targets", "message"),
    [
        (BATCH, "label", r"batch 1: targets names 'label'.*\['labels', 'x', 'gate'\]"),
        (BATCH, None, r"give the task targets=.*'labels'"),
        (BATCH, 1, "targets must be a key"),
        (BATCH, tuple(BATCH), "leaves the model no input"),
        ((X, Y), "labels", "one Mapping.*got a tuple"),
        (BATCH | {"text": ["a"] * 8}, "labels", "in 'text', found values"),
        (BATCH | {"gate": GATE[:3]}, "labels", r"inputs\['gate'\] has 3"),
        (BATCH | {"index": Y}, "labels", r"(?s)'index'.*leave out any that it does not take"),
    ],
)
def test_mistakes(batch, targets, message):
    with pytest.raises((ValueError, TypeError), match=message):
        trained([batch], targets=targets)


@pytest.mark.parametrize(
    ("make_inputs", "targets"),
    [
        (lambda: Loader(BATCH), None),
        (lambda: Loader({"x": X, "gate": GATE}), "labels"),
        (lambda: Loader({"x": X, "gate": GATE, "text": ["a"] * 8}), "text"),
        (lambda: ArrayData(BATCH, (), 4), "labels"),
        (lambda: BATCH, "labels"),
        (lambda: [BATCH], "labels"),
        (lambda: iter([BATCH]), "labels"),
    ],
)
def test_predict_takes_mappings(make_inputs, targets):
    assert_close(predict(apply, W, make_inputs(), targets=targets, devices=1), OUTPUTS)


def test_predict_gives_labels_to_a_model_that_takes_them():
    found = predict(lambda _, x, gate, labels=0: x + labels, W, Loader(BATCH), devices=1)
    assert_close(found, X + Y)


@pytest.mark.parametrize(
    "loader", [ArrayData(X, Y, 4), Loader(X[:4], X[4:]), Loader([X]), Loader((X, ["a"] * 8))]
)
def test_predict_leaves_out_a_loaders_targets(loader):
    assert_same(predict(lambda _, x: 2 * x, W, loader, devices=2), 2 * X)


@pytest.mark.slow
def test_a_hugging_face_dataset_trains_with_its_collator():
    torch, datasets, tokenizers, transformers = map(
        pytest.importorskip, ["torch", "datasets", "tokenizers", "transformers"]
    )

    class Bag(nn.Module):
        @nn.compact
        def __call__(self, input_ids, attention_mask):
            return nn.Embed(4, 2)(input_ids).mean(1, where=attention_mask[..., None] > 0)

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"_": 0, "a": 1, "b": 2, "c": 3}))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="_")
    rows = {"input_ids": [[1], [2, 3], [2], [1, 1, 3]], "label": [0, 1, 1, 0]}
    collate = transformers.DataCollatorWithPadding(tokenizer)
    loader = torch.utils.data.DataLoader(datasets.Dataset.from_dict(rows), 2, collate_fn=collate)
    assert isinstance(next(iter(loader)), transformers.BatchEncoding)

    model = Bag()
    found = trained(loader, model.init, model.apply, cross_entropy)
    pairs = [((b["input_ids"], b["attention_mask"]), b["labels"]) for b in loader]
    expected = trained(pairs, model.init, model.apply, cross_entropy, targets=None)
    assert_same(found.variables, expected.variables)
    logits = [model.apply(found.variables, *map(np.asarray, inputs)) for inputs, _ in pairs]
    assert_close(predict(model.apply, found, loader), np.concatenate(logits))
