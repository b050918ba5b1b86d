"""Each architecture, and both exports, against transformers and PEFT."""

import json

import jax
import numpy as np
import optax
import pytest

from flax_extra._internal.trees import by_name, with_leaves
from flax_extra.metrics import next_token_loss
from flax_extra.model import Llama, load_pretrained
from flax_extra.training import TrainLoop, TrainTask
from tests.model.compare import assert_close, normal, random_variables
from tests.model.test_pretrained import edit_json, torch_gpt2, torch_logits

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

pytestmark = pytest.mark.slow

TOKENS = np.random.default_rng(0).integers(6, size=(2, 14))
LLAMA_3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
ARCHITECTURES = {
    "llama-3": ("llama", {"rope_parameters": LLAMA_3 | {"rope_theta": 100.0}}),
    "llama-biased": ("llama", {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.1}),
    "mistral": ("mistral", {"sliding_window": 4, "tie_word_embeddings": True}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 12, "tie_word_embeddings": True}),
}


def torch_model(name):
    if name == "gpt2":
        return torch_gpt2()
    kind, settings = ARCHITECTURES[name]
    sizes = {"vocab_size": 19, "hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    tokens = {"eos_token_id": 5, "pad_token_id": 5}
    config = transformers.AutoConfig.for_model(kind, **sizes, **heads, **tokens, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    torch.manual_seed(0)
    for path, weight in model.named_parameters():
        torch.nn.init.normal_(weight, mean=float("norm" in path), std=0.3)
    return model


def reloaded(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(report.values())
    return model


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_logits_and_greedy_text_from_sharded_files(name, tmp_path):
    theirs = torch_model(name)
    theirs.save_pretrained(tmp_path, max_shard_size="10KB")
    model, variables = load_pretrained(tmp_path, lora_rank=2)
    assert_close(jax.jit(model.apply)(variables, TOKENS), torch_logits(theirs, TOKENS))

    prompts = TOKENS[:, :6]
    mask = np.arange(6) >= np.array([[0], [4]])
    options = {"attention_mask": torch.tensor(mask), "max_new_tokens": 8, "do_sample": False}
    wanted = theirs.generate(torch.tensor(prompts), **options)[:, 6:]
    found = model.generate(variables, prompts, jax.random.key(0), 8, 0, attention_mask=mask)
    np.testing.assert_array_equal(found[:, : wanted.shape[1]], wanted)

    # Without its source's config, an export has to find the architecture itself.
    model.clone(source=None).export(tmp_path / "out", variables)
    assert_close(torch_logits(reloaded(tmp_path / "out"), TOKENS), torch_logits(theirs, TOKENS))


def test_the_rotary_entries_of_older_configs_are_read_and_can_be_changed(tmp_path):
    torch_model("llama-3").save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", rope_parameters=None, rope_scaling=LLAMA_3, rope_theta=50)
    model, variables = load_pretrained(tmp_path)
    assert_close(jax.jit(model.apply)(variables, TOKENS), torch_logits(reloaded(tmp_path), TOKENS))
    changed = model.clone(rope_theta=7.0)
    changed.export(tmp_path / "out", variables)
    wanted = jax.jit(changed.apply)(variables, TOKENS)
    assert_close(torch_logits(reloaded(tmp_path / "out"), TOKENS), wanted)


@pytest.mark.parametrize("name", ["qwen2", "gpt2"])
@pytest.mark.parametrize("quantize", [None, "nf4"])
def test_both_exports_give_our_logits(name, quantize, tmp_path):
    peft = pytest.importorskip("peft")
    base = torch_model(name)
    base.save_pretrained(tmp_path / "base")
    model, variables = load_pretrained(
        tmp_path / "base", lora_rank=2, lora_alpha=5, quantize=quantize
    )
    if quantize:  # The adapters are those of the rounded base.
        model.export(tmp_path / "rounded", variables)
        base = reloaded(tmp_path / "rounded")
    arrays = by_name(variables).items()
    trained = {n: 0.1 * normal(*x.shape, seed=len(n)) for n, x in arrays if "lora_b" in n}
    variables = with_leaves(variables, trained)
    wanted = jax.jit(model.apply)(variables, TOKENS)
    assert np.abs(wanted - torch_logits(base, TOKENS)).max() > 0.1

    model.export(tmp_path / "merged", variables)
    assert_close(torch_logits(reloaded(tmp_path / "merged"), TOKENS), wanted)
    model.export_adapter(tmp_path / "adapter", variables)
    adapted = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    assert_close(torch_logits(adapted, TOKENS), wanted)
    assert str(tmp_path) not in (tmp_path / "adapter" / "adapter_config.json").read_text()


def test_transformers_loads_an_export_in_its_own_type(tmp_path):
    model = Llama(vocab_size=6, d_model=8, n_layers=1, n_heads=2, d_mlp=8)
    model.export(tmp_path / "half", random_variables(model, TOKENS), dtype="bfloat16")
    assert reloaded(tmp_path / "half").dtype == torch.bfloat16
    edit_json(tmp_path / "half" / "config.json", torch_dtype="bfloat16")
    model, variables = load_pretrained(tmp_path / "half")
    model.export(tmp_path / "full", variables)
    assert reloaded(tmp_path / "full").dtype == torch.float32
    assert "torch_dtype" not in json.loads((tmp_path / "full" / "config.json").read_text())


def test_a_collators_batches_give_transformers_own_step(tmp_path):
    theirs = torch_model("mistral")
    theirs.save_pretrained(tmp_path / "base")
    theirs.model.embed_tokens.padding_idx = None  # Here the padding token is a real one too.
    examples = [{"input_ids": row.tolist()} for row in (TOKENS[0], TOKENS[1, :9])]
    for example in examples:
        tokens = torch.tensor([example["input_ids"]])
        theirs(tokens, labels=tokens, num_items_in_batch=13 + 8).loss.backward()
    torch.optim.SGD(theirs.parameters(), lr=0.1).step()

    collator = transformers.DataCollatorWithFlattening()
    loader = torch.utils.data.DataLoader(examples, batch_size=2, collate_fn=collator)
    model, variables = load_pretrained(tmp_path / "base")
    task = TrainTask(model.apply, optax.sgd(0.1), next_token_loss, loader, targets="labels")
    stepped = next(TrainLoop(variables, task, 0, devices=1, stdout=False))
    assert_close(jax.jit(model.apply)(stepped.variables, TOKENS), torch_logits(theirs, TOKENS))
