"""The recipes for language models and adapters, each against an independent answer."""

import dataclasses
import itertools
import os
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from flax_extra.checkpoint import CheckpointFileReader, CheckpointFileWriter
from flax_extra.training import TrainLoop
from tests.model.tiny_models import write_tiny_llama
from tests.pages import ROOT, run_page
from tests.toys import assert_close, last

pytestmark = pytest.mark.slow


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda name: run_page(ROOT / "docs" / "recipes" / f"{name}.md")


def test_instruction_tuning(recipe, tmp_path):
    torch = pytest.importorskip("torch")
    peft = pytest.importorskip("peft")
    transformers = pytest.importorskip("transformers")
    write_tiny_llama(tmp_path / "HuggingFaceTB/SmolLM2-135M-Instruct")  # A folder comes first.
    page = recipe("instruction-tuning")

    def held_out_loss(model):
        held_out = page.examples[90:]
        counts = [np.sum(np.array(example["labels"]) >= 0) for example in held_out]
        batches = [{name: torch.tensor([x]) for name, x in each.items()} for each in held_out]
        return np.average([model(**batch).loss.item() for batch in batches], weights=counts)

    base = transformers.AutoModelForCausalLM.from_pretrained(page.NAME, dtype="float32")
    before = held_out_loss(base)
    tuned = peft.PeftModel.from_pretrained(base, "adapter")
    assert page.checkpoint.metric("loss", "eval") == pytest.approx(held_out_loss(tuned), rel=1e-5)
    assert held_out_loss(tuned) < 0.9 * before
    prompts = {name: torch.tensor(array) for name, array in page.prompts.items()}
    wanted = tuned.generate(**prompts, max_new_tokens=16, pad_token_id=3)
    wanted = wanted[:, page.prompts["input_ids"].shape[1] :]
    np.testing.assert_array_equal(page.answers[:, : wanted.shape[1]], wanted)


def test_dpo(recipe):
    page = recipe("dpo")
    assert page.first.loss == pytest.approx(np.log(2))
    assert page.checkpoint.loss < 0.5
    assert page.checkpoint.metric("preferred", "train") == 1

    def log_probabilities(variables):
        tokens = page.pairs.reshape(64, -1)
        log_softmax = jax.nn.log_softmax(jax.jit(page.policy.apply)(variables, tokens))
        of_answers = np.take_along_axis(log_softmax[:, 3:-1], tokens[:, 4:, None], axis=-1)
        return of_answers.sum((1, 2)).reshape(32, 2)

    gains = log_probabilities(page.checkpoint.variables) - log_probabilities(page.variables)
    wanted = np.log1p(np.exp(-0.1 * (gains[:, 0] - gains[:, 1]))).mean()
    task = dataclasses.replace(page.task, data=[(page.pairs, page.labels)], n_micro_batches=2)
    found = next(TrainLoop(page.checkpoint.variables, task, 0, stdout=False))
    assert found.loss == pytest.approx(wanted, rel=1e-4)


def test_token_budget(recipe):
    page = recipe("token-budget")
    fresh = page.ArrayData(*page.pack(page.documents, 32), 4, shuffle=True, drop_remainder=True)
    batches = itertools.chain.from_iterable([fresh] * 5)
    totals = np.cumsum([np.sum(labels >= 0) for _, labels in batches])

    def check(checkpoint, budget):
        assert totals[checkpoint.step - 6] < budget <= totals[checkpoint.step - 1]
        assert checkpoint.n_terms == totals[checkpoint.step - 1]

    check(page.checkpoint, 3000)
    assert page.train("run", budget=3000).step == page.checkpoint.step
    check(page.train("run", budget=4000), 4000)


def test_token_file(recipe):
    page = recipe("token-file")
    assert page.checkpoint.loss < 1.5

    os.truncate("tokens.bin", 2**38)  # 256 GiB, which take no room while they are zeros.
    tracemalloc.start()
    try:
        data = page.batches("tokens.bin", 2**17, 2)
        task = page.TrainTask(
            lambda variables, rows: variables["params"]["w"] * rows,
            page.task.optimizer,
            lambda outputs, rows: jnp.mean(outputs + rows),
            data,
        )
        reader = CheckpointFileReader("run", target={"params": {"w": np.float32(1)}})
        for n_steps in (2, 4):
            with CheckpointFileWriter("run") as write:
                write(last(TrainLoop(reader, task, 0, n_steps=n_steps, devices=1, stdout=False)))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
        os.remove("tokens.bin")
    assert reader.read().n_examples == 8
    assert peak < 2**26


@pytest.mark.filterwarnings("ignore::DeprecationWarning:qwix.*")
def test_lora(recipe):
    pytest.importorskip("qwix")
    page = recipe("lora")
    mirrored = page.images[:, :, ::-1]

    def accuracy(params):
        return np.mean(page.Net().apply({"params": params}, mirrored).argmax(-1) == page.labels)

    merged = {}
    for name, layer in page.checkpoint.model_params.items():
        base = page.pretrained.model_params[name]
        assert_close({part: layer[part] for part in base}, base)
        change = layer["kernel_lora_a"] @ layer["kernel_lora_b"]
        merged[name] = base | {"kernel": base["kernel"] + change}
    assert accuracy(page.pretrained.model_params) < 0.6
    assert accuracy(merged) > 0.9
