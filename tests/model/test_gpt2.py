import fnmatch

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from flax_extra._internal.trees import by_name, with_leaves
from flax_extra.model import GPT2
from flax_extra.optimizer import label_by_layer
from flax_extra.precision import Policy, cast
from tests.model.compare import assert_close, n_weights, random_variables

MODEL = GPT2(vocab_size=11, d_model=16, n_layers=2, n_heads=2, max_length=12, lora_rank=2)
TOKENS = np.random.default_rng(0).integers(11, size=(2, 7))
KEY = jax.random.key(0)


@pytest.fixture(scope="module")
def variables():
    return random_variables(MODEL, TOKENS)


def numpy_logits(model, variables, tokens):
    """GPT-2 as its paper describes it, one head at a time, in float64."""
    w = {name: np.asarray(x, np.float64) for name, x in by_name(variables["params"]).items()}

    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return x * w[f"{name}/scale"] + w[f"{name}/bias"]

    def dense(x, name):
        return x @ w[f"{name}/kernel"] + w.get(f"{name}/bias", 0)

    def head(qkv):
        q, k, v = np.split(qkv, 3, -1)
        scores = np.where(np.tri(q.shape[1]), q @ k.mT / np.sqrt(q.shape[-1]), -np.inf)
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        return weights / weights.sum(-1, keepdims=True) @ v

    x = w["tokens/embedding"][tokens] + w["positions/embedding"][: tokens.shape[1]]
    for block in (f"block_{i}" for i in range(model.n_layers)):
        h = norm(x, f"{block}/attention_norm")
        qkv = dense(h, f"{block}/attention/qkv")
        if model.lora_rank:
            qkv += dense(dense(h, f"{block}/attention/lora_a"), f"{block}/attention/lora_b")
        heads = [head(part) for part in np.split(qkv, model.n_heads, -1)]
        x = x + dense(np.concatenate(heads, -1), f"{block}/attention/output")
        h = dense(norm(x, f"{block}/mlp_norm"), f"{block}/mlp/hidden")
        h = h / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (h + 0.044715 * h**3)))
        x = x + dense(h, f"{block}/mlp/output")
    return norm(x, "final_norm") @ w["tokens/embedding"].T


def test_logits_equal_numpys_with_adapters_and_once_they_are_merged(variables):
    wanted = numpy_logits(MODEL, variables, TOKENS)
    assert_close(jax.jit(MODEL.apply)(variables, TOKENS), wanted)
    base, merged = MODEL.clone(lora_rank=0), MODEL.merge_adapters(variables)
    assert jax.tree.structure(merged) == jax.tree.structure(jax.eval_shape(base.init, KEY, TOKENS))
    assert_close(numpy_logits(base, merged, TOKENS), wanted)


def test_the_default_has_the_published_size_and_layers_that_singd_knows(variables):
    assert n_weights(GPT2(), TOKENS) == 124_439_808
    labels = by_name(label_by_layer(variables["params"]))
    assert {name for name, label in labels.items() if label == "other"} == set(
        fnmatch.filter(labels, "*_norm/*")
    )


@pytest.mark.slow
def test_adapters_start_as_a_no_op_and_dropout_needs_asking_for():
    model = MODEL.clone(n_layers=1)
    variables = jax.jit(model.init)(KEY, TOKENS)
    adapters = fnmatch.filter(by_name(variables["params"]), "*lora_*")
    assert adapters == ["block_0/attention/lora_a/kernel", "block_0/attention/lora_b/kernel"]
    plain = numpy_logits(model.clone(lora_rank=0), variables, TOKENS)
    assert_close(numpy_logits(model, variables, TOKENS), plain)
    noisy = jax.jit(model.clone(deterministic=False).apply)
    first, again, other = (
        noisy(variables, TOKENS, rngs={"dropout": jax.random.key(seed)}) for seed in (0, 0, 1)
    )
    assert np.array_equal(first, again)
    assert not np.allclose(first, other, atol=1e-3)


def test_the_cached_sampler_follows_the_whole_model(variables):
    # Without biases, the likeliest token depends on the whole context.
    sizes = {"kernel": 2, "embedding": 1, "scale": 10, "bias": 0}
    arrays = by_name(variables).items()
    variables = with_leaves(variables, {n: x * sizes[n.rpartition("/")[2]] for n, x in arrays})
    noisy = MODEL.clone(deterministic=False)
    greedy = noisy.generate(variables, TOKENS[:, :3], KEY, 9, temperature=0)
    text = np.concatenate([TOKENS[:, :3], greedy], axis=1)
    assert np.array_equal(greedy, numpy_logits(MODEL, variables, text).argmax(-1)[:, 2:-1])
    assert len(np.unique(greedy)) > 2


def test_samples_follow_the_temperature_and_top_k(variables):
    prompts = np.tile(TOKENS[:1, :2], (4000, 1))
    sampled = MODEL.generate(variables, prompts, KEY, 1, temperature=0.1, top_k=3)
    weights = np.exp(numpy_logits(MODEL, variables, prompts[:1])[0, -1] / 0.1)
    weights[np.argsort(weights)[:-3]] = 0
    shares = np.bincount(sampled[:, 0], minlength=11) / 4000
    assert np.array_equal(shares > 0, weights > 0)
    np.testing.assert_allclose(shares, weights / weights.sum(), atol=0.03)


@pytest.mark.parametrize("ends", [4, (4, 7)])
def test_after_end_of_text_a_row_gives_only_that_token(variables, ends):
    prompts = np.full((32, 2), 4)  # In a prompt it ends nothing.
    free = MODEL.generate(variables, prompts, KEY, 6).tolist()
    wanted = []
    for row in free:
        stop = next((i for i, token in enumerate(row) if token in np.atleast_1d(ends)), 5)
        wanted.append(row[:stop] + [row[stop]] * (6 - stop))
    assert wanted != free
    assert MODEL.clone(eos_token_id=ends).generate(variables, prompts, KEY, 6).tolist() == wanted


def test_only_gpt2s_own_vocabulary_has_an_end_of_text_by_default():
    found = [GPT2(vocab_size=size).eos_token_id for size in (256, 50257, 50304, 65536)]
    assert found == [None, 50256, 50256, None]


def test_no_integer_outside_the_vocabulary_passes_for_a_token(variables):
    tokens = np.tile(TOKENS[:1], (5, 1))
    tokens[0, 5:], tokens[1, :2], tokens[2, 3], tokens[3, 6] = -100, -1, -11, 11
    logits = np.asarray(jax.jit(MODEL.apply)(variables, tokens))
    assert np.isnan(logits[:, -1]).all(-1).tolist() == [False, True, True, True, False]
    assert np.isnan(logits[1]).all()
    assert_close(logits[0, :5], numpy_logits(MODEL, variables, TOKENS[:1, :5])[0])
    every_token = np.column_stack([np.tile(TOKENS[0, :5], (11, 1)), np.arange(11)])
    as_real = numpy_logits(MODEL, variables, every_token)[:, 5]
    assert (np.abs(as_real - logits[0, 5]).max(-1) > 1e-3).all()

    sampled = jax.jit(lambda prompt: MODEL.generate(variables, prompt, KEY, 2))(tokens)
    assert (sampled[:4] == -1).all()
    assert (sampled[4] >= 0).all()


@pytest.mark.parametrize(
    ("rates", "kept"),
    [
        ({"dropout_rate": 0.25}, [0.75] * 7),
        ({"dropout_rate": 0.0, "embedding_dropout_rate": 0.5}, [0.5]),
        ({"dropout_rate": 0.0, "attention_dropout_rate": 0.5}, [0.5] * 2),
        ({"dropout_rate": 0.5, "attention_dropout_rate": 0.0}, [0.5] * 5),
    ],
)
def test_each_dropout_has_its_own_rate(variables, rates, kept):
    def record(call, args, kwargs, context):
        if context.method_name == "__call__" and getattr(context.module, "rate", 0):
            found.append(1 - context.module.rate)
        return call(*args, **kwargs)

    found, model = [], MODEL.clone(deterministic=False, **rates)
    with nn.intercept_methods(record):
        jax.eval_shape(lambda: model.apply(variables, TOKENS, rngs={"dropout": KEY}))
    assert found == kept


def test_a_bfloat16_base_runs_under_autocast(variables):
    half = cast(variables, "bfloat16")
    logits = jax.jit(Policy("bfloat16").autocast(MODEL.apply))(half, TOKENS)
    assert logits.dtype == jnp.float32
    assert_close(logits, numpy_logits(MODEL, half, TOKENS), 3e-2)


def loss(variables, tokens, model=MODEL):
    logits = model.apply(variables, tokens[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


@pytest.mark.slow
@pytest.mark.devices(4)
def test_annotations_split_heads_and_mlps_and_are_harmless_without_their_axis(variables):
    gradient = jax.jit(jax.grad(loss))
    wanted = gradient(variables, TOKENS)
    mesh = Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("batch", "model"))
    split = jax.device_put(nn.unbox(variables), nn.get_sharding(variables, mesh))
    tokens = jax.device_put(TOKENS, NamedSharding(mesh, PartitionSpec("batch")))
    kernel = split["params"]["block_0"]["attention"]["qkv"]["kernel"]
    assert kernel.addressable_shards[0].data.shape == (16, 24)
    compiled = gradient.lower(split, tokens).compile()
    for collective in ("all-gather", "all-to-all", "collective-permute"):
        assert collective not in compiled.as_text()
    assert_close(compiled(split, tokens), nn.unbox(wanted))
    with jax.set_mesh(Mesh(np.array(jax.devices()[:2]), ("batch",))):
        assert jax.eval_shape(loss, variables, TOKENS).shape == ()


def test_mistakes_are_named(variables):
    for options, message in [
        ({"n_heads": 5}, "n_heads must divide d_model=768, but got 5"),
        ({"lora_rank": -1}, "lora_rank must be"),
        ({"dropout_rate": 1}, "dropout_rate must be"),
        ({"attention_dropout_rate": -1}, "attention_dropout_rate must be"),
        ({"eos_token_id": "<eos>"}, "eos_token_id must be"),
    ]:
        with pytest.raises(ValueError, match=message):
            GPT2(**options)
    with pytest.raises(ValueError, match="13 tokens, but max_length is 12"):
        MODEL.apply(variables, np.zeros((1, 13), int))
    with pytest.raises(ValueError, match=r"got int64 of shape \(7,\)"):
        MODEL.apply(variables, TOKENS[0])
    with pytest.raises(ValueError, match="7 tokens and n_tokens=6 exceed max_length=12"):
        MODEL.generate(variables, TOKENS, KEY, 6)
    with pytest.raises(ValueError, match="holds the token 11, but vocab_size is 11"):
        MODEL.generate(variables, [[3, 11]], KEY, 1)
    with pytest.raises(ValueError, match="temperature must be"):
        MODEL.generate(variables, TOKENS, KEY, 1, temperature=-1)
    with pytest.raises(ValueError, match="is int8: dequantize"):
        MODEL.merge_adapters(jax.tree.map(lambda leaf: leaf.astype(np.int8), variables))


def test_long_sequences_attend_in_blocks_with_the_same_result():
    model = MODEL.clone(n_layers=1, max_length=131)
    tokens = np.random.default_rng(0).integers(11, size=(1, 131))
    variables = random_variables(model, tokens)
    assert_close(jax.jit(model.apply)(variables, tokens), numpy_logits(model, variables, tokens))
