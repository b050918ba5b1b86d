import json
import os
import tracemalloc

import jax
import numpy as np
import pytest

from flax_extra.model import load_pretrained
from flax_extra.precision import cast
from tests.model.compare import random_variables
from tests.model.test_llama import MODEL, TOKENS
from tests.model.test_pretrained import edit_json, edit_tensors


@pytest.fixture
def folder(tmp_path):
    MODEL.export(tmp_path / "base", random_variables(MODEL, TOKENS))
    return tmp_path / "base"


def test_a_setting_that_is_not_computed_or_is_malformed_is_named(folder):
    config = json.loads((folder / "config.json").read_text())
    for change, message in [
        ({"model_type": "gemma"}, "unknown model_type 'gemma'.*llama, mistral"),
        ({"model_type": ["llama"]}, "unknown model_type"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, "rope_scaling, it has rope_type='yarn'"),
        ({"rope_parameters": {"rope_type": "llama3"}}, "factor must be"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor=0.5"),
        ({"rope_scaling": "linear"}, "rope_scaling must be"),
        ({"quantization_config": {"bits": 4}}, "quantization_config="),
        ({"layer_types": ["chunked_attention"] * 2}, "layer_types must be"),
        ({"hidden_size": "16"}, "hidden_size must be an integer"),
        ({"num_attention_heads": 0}, "num_attention_heads must be"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps must be"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings must be true or false"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers is 1,000,000,000"),
        ({"num_hidden_layers": 1000}, "has 1000 layers, but its weights are only 20 tensors"),
        (dict.fromkeys(["hidden_size", "head_dim", "intermediate_size"], 2**24), "misshapen"),
        ({"vocab_size": 10**7}, r"embed_tokens.weight is \(11, 16\) and should be \(10000000, 16"),
        ({"num_hidden_layers": 1}, "unexpected: model.layers.1."),
        ({"tie_word_embeddings": False}, "missing: lm_head.weight"),
    ]:
        (folder / "config.json").write_text(json.dumps(config | change))
        with pytest.raises(ValueError, match=message):
            load_pretrained(folder)


def test_a_damaged_config_or_an_integer_tensor_is_refused(folder):
    with pytest.raises(ValueError, match="is a folder: leave revision out"):
        load_pretrained(folder, revision="main")
    edit_tensors(folder, lambda tensors: tensors | {"model.norm.weight": np.ones(16, np.int8)})
    with pytest.raises(ValueError, match=r"stores model\.norm\.weight as int8"):
        load_pretrained(folder)
    for text in ("", "[]", "[" * 100_000):
        (folder / "config.json").write_text(text)
        with pytest.raises(ValueError, match="is not a JSON object"):
            load_pretrained(folder)
    os.truncate(folder / "config.json", 2**27)
    with pytest.raises(ValueError, match="too large for a config"):
        load_pretrained(folder)


def test_an_adapter_is_refused_over_a_base_that_has_trained(folder, tmp_path):
    model, variables = load_pretrained(folder, lora_rank=1)
    model.export_adapter(tmp_path / "cast", cast(variables, "bfloat16"))
    trained = jax.tree.map(lambda leaf: leaf + 1e-4, variables)
    with pytest.raises(ValueError, match="differs from the pretrained model's"):
        model.export_adapter(tmp_path / "trained", trained)
    assert not (tmp_path / "trained").exists()


def test_exports_keep_the_sources_config_and_tokenizer_but_none_of_its_code(folder, tmp_path):
    edit_json(folder / "config.json", use_cache=False, auto_map={"AutoConfig": "own.Config"})
    (folder / "own.py").write_text("raise SystemExit")
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    config = json.loads((folder / "config.json").read_text())
    model, variables = load_pretrained(folder, lora_rank=1)
    folder.rename(tmp_path / "gone")

    model.export(tmp_path / "merged", variables)
    model.export_adapter(tmp_path / "adapter", variables)
    del config["auto_map"]
    assert json.loads((tmp_path / "merged" / "config.json").read_text()) == config
    for name in ("merged", "adapter"):
        assert (tmp_path / name / "chat_template.jinja").read_text() == "{{ messages }}"
        assert not (tmp_path / name / "own.py").exists()
    with pytest.raises(ValueError, match="give each export a folder of its own"):
        model.export(tmp_path / "adapter", variables)


@pytest.mark.slow
@pytest.mark.devices(2)
def test_the_host_never_holds_a_model_that_is_quantized_as_it_loads(tmp_path):
    model = MODEL.clone(d_model=256, d_mlp=512, n_layers=16)
    model.export(tmp_path, random_variables(model, TOKENS))
    tracemalloc.start()
    try:
        _, variables = load_pretrained(tmp_path, quantize="nf4", devices=2, strategy="fsdp")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert all(len(leaf.devices()) == 2 for leaf in jax.tree.leaves(variables))
    assert peak < 0.3 * (tmp_path / "model.safetensors").stat().st_size
