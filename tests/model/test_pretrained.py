import hashlib
import http.server
import json
import os
import threading
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from flax_extra._internal.trees import by_name
from flax_extra.cli._demo_text import Tokenizer
from flax_extra.model import load_gpt2, load_pretrained
from flax_extra.weights import load_weights
from tests.model.compare import assert_close, random_variables
from tests.model.test_gpt2 import KEY, MODEL, TOKENS, numpy_logits

safetensors = pytest.importorskip("safetensors.numpy")

DISTILGPT2 = "distilbert/distilgpt2"
downloads = pytest.mark.skipif(
    not os.environ.get("FLAX_EXTRA_TEST_DOWNLOADS"),
    reason="set FLAX_EXTRA_TEST_DOWNLOADS=1 to download distilgpt2",
)


@pytest.fixture(scope="module")
def variables():
    return random_variables(MODEL, TOKENS)


@pytest.fixture
def folder(tmp_path, variables):
    MODEL.export(tmp_path / "model", variables)
    return tmp_path / "model"


def edit_tensors(folder, edit):
    file = folder / "model.safetensors"
    safetensors.save_file(edit(safetensors.load_file(file)), file)


def shard(folder):
    tensors = safetensors.load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    places = {name: f"model-{i % 2 + 1}-of-2.safetensors" for i, name in enumerate(tensors)}
    for file in set(places.values()):
        safetensors.save_file(
            {n: x for n, x in tensors.items() if places[n] == file}, folder / file
        )
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


def test_an_export_loads_with_new_adapters_that_change_nothing(folder, variables):
    model, loaded = load_pretrained(folder, lora_rank=2)
    assert model == MODEL
    assert jax.tree.structure(loaded) == jax.tree.structure(variables)
    assert_close(numpy_logits(model, loaded, TOKENS), numpy_logits(MODEL, variables, TOKENS))
    assert by_name(loaded)["params/block_1/attention/lora_a/kernel"].all()
    assert jax.tree.all(
        jax.tree.map(np.array_equal, loaded, load_pretrained(folder, lora_rank=2)[1])
    )


def test_an_export_of_the_last_release_gives_the_logits_that_it_gave():
    model, variables = load_gpt2(Path(__file__).with_name("released_export"))
    assert (model.dropout_rate, model.eos_token_id) == (0.2, None)
    logits = jax.jit(model.apply)(variables, np.array([[1, 4, 0]]))
    assert_close(logits[0, -1], np.array([-1.929226, -1.207814, 4.259288, -0.35666, -7.612724]))


def test_the_layouts_that_models_are_published_in_load_alike(folder):
    _, wanted = load_pretrained(folder)

    def check():
        assert jax.tree.all(jax.tree.map(np.array_equal, load_pretrained(str(folder))[1], wanted))

    masks = {"h.0.attn.bias": np.ones((1, 1, 12, 12)), "h.0.attn.masked_bias": np.ones(())}
    edit_tensors(
        folder, lambda t: {n.removeprefix("transformer."): x for n, x in t.items()} | masks
    )
    check()
    edit_tensors(folder, lambda t: t | {"lm_head.weight": t["wte.weight"]})
    check()
    edit_tensors(folder, lambda t: {n: x for n, x in t.items() if n != "wte.weight"})
    check()
    shard(folder)
    check()


def test_half_precision_weights_keep_their_type(tmp_path, variables):
    MODEL.export(tmp_path, variables, dtype="bfloat16")
    for name, leaf in by_name(load_pretrained(tmp_path, lora_rank=1)[1]).items():
        assert leaf.dtype == (jnp.float32 if "lora_" in name else jnp.bfloat16)


def test_what_is_wrong_with_a_folder_is_named(folder, variables):
    def refused(message, kind=ValueError, path=folder):
        with pytest.raises(kind, match=message):
            load_pretrained(path)

    refused("is not a folder", FileNotFoundError, folder / "absent")
    refused("is not a folder", FileNotFoundError, folder / "config.json")
    refused(r"has no config\.json", FileNotFoundError, folder.parent)
    edit_tensors(folder, lambda t: t | {"lm_head.weight": -t["transformer.wte.weight"]})
    refused("differs from transformer.wte.weight")
    extra = {"transformer.ln_f.bias": np.ones(3), "transformer.extra": np.ones(1)}
    edit_tensors(
        folder, lambda t: {n: x for n, x in t.items() if "wpe" not in n and "lm_" not in n}
    )
    edit_tensors(folder, lambda t: t | extra)
    refused(
        r"missing: transformer.wpe.weight; unexpected: transformer.extra; "
        r"misshapen: transformer.ln_f.bias is \(3,\) and should be \(16,\)"
    )
    os.truncate(folder / "model.safetensors", 5000)
    refused("is truncated")
    config = json.loads((folder / "config.json").read_text())
    for change, message in [
        ({"model_type": "bert"}, "unknown model_type 'bert'"),
        ({"activation_function": "relu"}, "activation_function='relu'"),
        ({"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx=True"),
        ({"n_inner": 32}, "n_inner=32"),
    ]:
        (folder / "config.json").write_text(json.dumps(config | change))
        refused(message)
    (folder / "config.json").write_text("{")
    refused("is not a JSON object")
    with pytest.raises(ValueError, match="variables do not fit this GPT2: missing: block_1/"):
        MODEL.export(folder, {"params": {"block_0": variables["params"]["block_0"]}})


def test_a_name_is_downloaded_once_and_no_network_is_explained(folder, tmp_path, monkeypatch):
    constants = pytest.importorskip("huggingface_hub.constants")
    _, wanted = load_pretrained(folder)
    shard(folder)

    revisions = []

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            file, is_known = folder / Path(self.path).name, self.path.startswith("/tiny/gpt2/")
            revisions.append(Path(self.path).parent.name)
            content = file.read_bytes() if is_known and file.is_file() else b""
            self.send_response(200 if content else 404)
            if not content:
                self.send_header("X-Error-Code", "EntryNotFound" if is_known else "RepoNotFound")
            self.send_header("X-Repo-Commit", "0" * 40)
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            return content

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        try:
            load_pretrained("tiny/gpt2", revision="v1")
            assert revisions[0] == "v1"
            assert revisions[-1] == "0" * 40  # The commit that it stood for.
            assert jax.tree.all(
                jax.tree.map(np.array_equal, load_pretrained("tiny/gpt2")[1], wanted)
            )
            np.testing.assert_equal(load_weights("tiny/gpt2"), load_weights(folder))
            with pytest.raises(FileNotFoundError, match="neither a folder nor a public model"):
                load_pretrained("tiny/other")
        finally:
            server.shutdown()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert jax.tree.all(jax.tree.map(np.array_equal, load_pretrained("tiny/gpt2")[1], wanted))
    with pytest.raises(ConnectionError, match=r"cannot be reached.*or give a folder"):
        load_pretrained("tiny/other")


@pytest.mark.slow
def test_transformers_gives_our_logits_and_gradients_from_an_export(tmp_path):
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    # Long enough for attention to work in blocks, of unequal sizes.
    model = MODEL.clone(max_length=200)
    tokens = np.random.default_rng(0).integers(11, size=(2, 197))
    variables = random_variables(model, tokens)
    model.export(tmp_path, variables)
    theirs, report = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, output_loading_info=True
    )
    assert not any(report.values())
    outputs = theirs(torch.tensor(tokens), labels=torch.tensor(tokens))
    outputs.loss.backward()

    def loss(variables):
        logits = model.apply(variables, tokens)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], tokens[:, 1:])
        return losses.mean(), logits

    grads, logits = jax.jit(jax.grad(loss, has_aux=True))(variables)
    assert_close(logits, outputs.logits.detach().numpy())
    assert_close(
        grads["params"]["positions"]["embedding"], theirs.transformer.wpe.weight.grad.numpy()
    )


def edit_json(file, **entries):
    file.write_text(json.dumps(json.loads(file.read_text()) | entries))


def test_an_export_keeps_each_files_tokens_unless_they_were_changed(folder, tmp_path):
    def exported(model):
        model.export(tmp_path / "out", variables)
        files = ("config.json", "generation_config.json")
        texts = [(tmp_path / "out" / file).read_text() for file in files]
        assert str(tmp_path) not in "".join(texts)
        return [json.loads(text) for text in texts]

    paths = {"_name_or_path": str(folder), "tokenizer": {"files": [str(folder)]}}
    edit_json(folder / "config.json", eos_token_id=2, sep_token_id=5, **paths)
    edit_json(folder / "generation_config.json", eos_token_id=[2, 3], top_p=0.5, **paths)
    model, variables = load_pretrained(folder)
    assert model.eos_token_id == (2, 3)
    config, generation = exported(model.clone(deterministic=False))
    assert (config["eos_token_id"], config["sep_token_id"]) == (2, 5)
    assert (generation["eos_token_id"], generation["top_p"]) == ([2, 3], 0.5)
    assert [file["eos_token_id"] for file in exported(model.clone(eos_token_id=7))] == [7, 7]
    (folder / "generation_config.json").unlink()
    config, generation = exported(load_pretrained(folder)[0])
    assert (generation["eos_token_id"], "top_p" in generation) == (2, False)


def torch_gpt2(seed=0, **settings):
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 6, "n_positions": 16, "n_embd": 8, "n_layer": 1, "n_head": 2}
    tokens = {"bos_token_id": 1, "eos_token_id": 5, "pad_token_id": 5}
    config = transformers.GPT2Config(initializer_range=0.5, **sizes | tokens | settings)
    torch.manual_seed(seed)
    return transformers.GPT2LMHeadModel(config).eval()


def torch_logits(model, tokens):
    return model(pytest.importorskip("torch").tensor(tokens)).logits.detach().numpy()


@pytest.mark.slow
def test_settings_and_aliases_are_read_and_exported_as_transformers_has_them(tmp_path):
    torch = pytest.importorskip("torch")
    rates = {"resid_pdrop": 0.2, "attn_pdrop": 0.0, "embd_pdrop": 0.3}
    source = torch_gpt2(**rates)
    source.save_pretrained(tmp_path / "base")
    # Each alias contradicts the name that it stands for.
    aliases = {"hidden_size": 8, "num_hidden_layers": 1, "max_position_embeddings": 16}
    names = {"n_embd": 12, "n_layer": 3, "n_positions": 4, "n_inner": 32}
    edit_json(tmp_path / "base" / "config.json", num_attention_heads=4, **aliases, **names)
    base = type(source).from_pretrained(tmp_path / "base")
    model, variables = load_pretrained(tmp_path / "base")
    prompts = np.random.default_rng(0).integers(6, size=(32, 3))
    assert_close(jax.jit(model.apply)(variables, prompts), torch_logits(base, prompts))

    options = {"attention_mask": torch.ones(32, 3), "max_new_tokens": 8, "do_sample": False}
    wanted = base.generate(torch.tensor(prompts), **options)[:, 3:].numpy()
    assert np.array_equal(model.generate(variables, prompts, KEY, 8, temperature=0), wanted)
    endless = model.clone(eos_token_id=None).generate(variables, prompts, KEY, 8, temperature=0)
    assert not np.array_equal(endless, wanted)

    model.export(tmp_path / "out", variables)
    exported = type(source).from_pretrained(tmp_path / "out")
    for name in (*rates, "bos_token_id", "eos_token_id", "pad_token_id", "n_head"):
        assert getattr(exported.config, name) == getattr(base.config, name)
    assert np.array_equal(exported.generate(torch.tensor(prompts), **options)[:, 3:], wanted)


@pytest.mark.slow
def test_neither_old_shards_nor_an_old_file_pass_for_new_weights(tmp_path):
    old, new, tokens = torch_gpt2(0), torch_gpt2(1), TOKENS % 6
    old.save_pretrained(tmp_path / "both", max_shard_size="1KB")
    new.save_pretrained(tmp_path / "new")
    model, variables = load_pretrained(tmp_path / "new")
    model.export(tmp_path / "both", variables)
    wanted = torch_logits(new, tokens)
    assert_close(torch_logits(type(new).from_pretrained(tmp_path / "both"), tokens), wanted)
    assert_close(numpy_logits(*load_pretrained(tmp_path / "both"), tokens), wanted)

    old.save_pretrained(tmp_path / "both", max_shard_size="1KB")
    with pytest.raises(ValueError, match=r"Move model\.safetensors away to use the shards"):
        load_pretrained(tmp_path / "both")
    (tmp_path / "both" / "model.safetensors").unlink()
    assert_close(
        numpy_logits(*load_pretrained(tmp_path / "both"), tokens), torch_logits(old, tokens)
    )


def losses_of_distilgpt2(text, lengths):
    tokens = Tokenizer(DISTILGPT2, 50257).encode(text)[None, : max(lengths)]
    model, variables = load_pretrained(DISTILGPT2, lora_rank=8)
    logits = jax.jit(model.apply)(variables, tokens[:, :-1])
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:])
    return [float(losses[0, : length - 1].mean()) for length in lengths]


@pytest.mark.slow
@downloads
def test_distilgpt2_gives_the_loss_that_transformers_gives_on_a_sentence():
    text = "A loop is a generator of checkpoints, and everything else is a stage."
    assert losses_of_distilgpt2(text, [16]) == pytest.approx([4.830232], abs=1e-3)


@pytest.mark.slow
@downloads
def test_distilgpt2_gives_the_reference_losses_on_tiny_shakespeare():
    if not (file := os.environ.get("TINY_SHAKESPEARE")):
        pytest.skip("set TINY_SHAKESPEARE to that text's file")
    losses = losses_of_distilgpt2(Path(file).read_text()[:10_000], [129, 1024])
    assert losses == pytest.approx([4.205549, 4.383288], abs=1e-3)
