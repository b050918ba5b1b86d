import fnmatch

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from flax_extra._internal.trees import by_name, with_leaves
from flax_extra.model import GPT2, Llama, load_pretrained
from flax_extra.precision import cast
from tests.model.compare import assert_close, n_weights, random_variables

pytest.importorskip("safetensors")

MODEL = Llama(vocab_size=11, d_model=16, n_layers=2, n_heads=4, n_kv_heads=2, d_mlp=24)
FAMILIES = [MODEL, GPT2(vocab_size=11, d_model=16, n_layers=1, n_heads=2, max_length=12)]
TOKENS = np.random.default_rng(0).integers(11, size=(2, 8))
KEY = jax.random.key(0)

each_family = pytest.mark.parametrize("model", FAMILIES, ids=["llama", "gpt2"])


def lively_variables(model):
    """Random variables under which the likeliest token depends on the whole context."""
    variables = random_variables(model, TOKENS)
    sizes = {"kernel": 3, "embedding": 1, "scale": 8, "bias": 0}
    arrays = by_name(variables).items()
    return with_leaves(variables, {n: x * sizes[n.rpartition("/")[2]] for n, x in arrays})


def test_smollm2s_sizes_give_its_number_of_weights_and_seven_adapters_a_layer():
    assert n_weights(Llama(n_kv_heads=3), TOKENS) == 134_515_008
    shapes = by_name(jax.eval_shape(MODEL.clone(lora_rank=2).init, KEY, TOKENS))
    assert len(fnmatch.filter(shapes, "*lora_*")) == 14


@pytest.mark.slow
@each_family
def test_a_packed_or_padded_document_gives_the_logits_that_it_gives_alone(model):
    variables = lively_variables(model)
    apply = jax.jit(model.apply)
    alone = [apply(variables, part) for part in np.split(TOKENS, 2, axis=1)]
    positions = np.tile(np.arange(4), (2, 2))
    segments = np.repeat([[1, 2]], 4, axis=1)
    ones = np.ones_like(TOKENS)
    for given in [(positions, segments), (None, segments), (positions,), (positions, None, ones)]:
        assert_close(apply(variables, TOKENS, *given), np.concatenate(alone, axis=1))

    mask = np.repeat([[1, 0], [0, 1]], 4, axis=1)
    padded = apply(variables, input_ids=np.where(mask, TOKENS, -100), attention_mask=mask)
    assert np.isfinite(padded).all()
    assert_close((padded[0, :4], padded[1, 4:]), (alone[0][0], alone[1][1]))


@pytest.mark.slow
@pytest.mark.parametrize("model", [*FAMILIES, MODEL.clone(sliding_window=3)])
def test_prompts_padded_on_the_left_are_continued_as_the_whole_model_would(model):
    variables = lively_variables(model)
    mask = np.array([[1, 1, 1, 1], [0, 0, 1, 1]])
    sampled = model.generate(variables, TOKENS[:, :4], KEY, 8, 0, attention_mask=mask)
    assert len(np.unique(sampled)) > 2
    for row, start in enumerate([0, 2]):
        text = np.append(TOKENS[row, start:4], sampled[row])[None]
        likeliest = jax.jit(model.apply)(variables, text).argmax(-1)
        np.testing.assert_array_equal(sampled[row], likeliest[0, -9:-1])


@pytest.mark.slow
def test_top_p_keeps_the_fewest_tokens_that_reach_it():
    variables = lively_variables(MODEL)
    prompts = np.tile(TOKENS[:1, :2], (4000, 1))
    logits = jax.jit(MODEL.apply)(variables, prompts[:1])[0, -1]
    wanted = np.array(jax.nn.softmax(logits / 2))
    order = np.argsort(-wanted)
    top_p = float(wanted[order[:2]].sum() + wanted[order[2]] / 2)
    wanted[order[3:]] = 0
    sampled = MODEL.generate(variables, prompts, KEY, 1, temperature=2, top_p=top_p)
    shares = np.bincount(sampled[:, 0], minlength=11) / 4000
    assert np.array_equal(shares > 0, wanted > 0)
    np.testing.assert_allclose(shares, wanted / wanted.sum(), atol=0.03)


@pytest.mark.slow
def test_remat_changes_no_gradient_and_dropout_needs_asking_for():
    model = MODEL.clone(attention_dropout_rate=0.5, deterministic=False)
    variables = random_variables(model, TOKENS)

    def gradient(model):
        def loss(variables):
            return jnp.square(model.apply(variables, TOKENS, rngs={"dropout": KEY})).mean()

        return jax.jit(jax.grad(loss))(variables)

    noisy = gradient(model)
    assert_close(gradient(model.clone(remat=False)), noisy)
    assert optax.tree.norm(optax.tree.sub(gradient(model.clone(deterministic=True)), noisy)) > 1e-5


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "share"), [("int8", 0.52), ("nf4", 0.32)])
def test_a_quantized_base_is_small_and_holds_what_qwix_would(kind, share, tmp_path):
    qwix = pytest.importorskip("qwix")
    wide = MODEL.clone(d_model=128, d_mlp=192, tie_embeddings=False)
    wide.export(tmp_path, random_variables(wide, TOKENS), dtype="bfloat16")
    _, stored = load_pretrained(tmp_path)
    model, variables = load_pretrained(tmp_path, quantize=kind)
    n_bytes = [sum(leaf.nbytes for leaf in jax.tree.leaves(v)) for v in (variables, stored)]
    assert n_bytes[0] < share * n_bytes[1]

    plain = model.merge_adapters(variables)
    assert_close(jax.jit(model.apply)(variables, TOKENS), jax.jit(wide.apply)(plain, TOKENS))
    name = "params/blocks/mlp/output/kernel"
    kernel = jnp.asarray(by_name(stored)[name][1], jnp.float32)
    blocks = {"tiled_axes": {0: 64}} if kind == "nf4" else {}
    qtype = kind if kind == "nf4" else jnp.int8
    theirs = qwix.dequantize(qwix.quantize(kernel, qtype, channelwise_axes=[1], **blocks))
    if kind == "nf4":
        assert_close(by_name(plain)[name][1], theirs)
    # For int8 qwix divides by 127.5, so only the errors compare.
    errors = [float(np.std(found - kernel)) for found in (by_name(plain)[name][1], theirs)]
    assert errors[0] == pytest.approx(errors[1], rel=0.02)


def test_mistakes_are_named(tmp_path):
    for options, message in [
        ({"n_kv_heads": 3}, "n_kv_heads must divide n_heads=4, but got 3"),
        ({"head_dim": 3}, "width must be even"),
        ({"sliding_window": 0}, "sliding_window must be"),
        ({"rope_scaling": {"factor": 2}}, "rope_scaling must give"),
        ({"lora_alpha": 0}, "lora_alpha must be"),
        ({"quantize": "int4"}, "unknown quantize 'int4'"),
    ]:
        with pytest.raises(ValueError, match=message):
            MODEL.clone(**options)
    variables = nn.unbox(random_variables(MODEL, TOKENS))
    with pytest.raises(ValueError, match="input_ids holds the token 11, but vocab_size is 11"):
        MODEL.apply(variables, [[3, 11]])
    with pytest.raises(ValueError, match=r"segment_ids must have the tokens' shape, \(2, 8\)"):
        MODEL.apply(variables, TOKENS, segment_ids=TOKENS.T)
    with pytest.raises(ValueError, match="pad on the left"):
        MODEL.generate(variables, [[3, 0]], KEY, 1, attention_mask=[[1, 0]])
    with pytest.raises(ValueError, match="top_p must be"):
        MODEL.generate(variables, TOKENS, KEY, 1, top_p=0)
    with pytest.raises(ValueError, match="lora_rank is 0"):
        MODEL.export_adapter(tmp_path, variables)
    with pytest.raises(ValueError, match="transformers has no model with mlp_bias=True"):
        MODEL.clone(qk_norm=True, mlp_bias=True).export(tmp_path, variables)
    assert not any(tmp_path.iterdir())


@pytest.mark.slow
def test_a_bfloat16_base_has_gradients_and_a_frozen_one_is_not_copied():
    def gradient(model, variables, path):
        def loss(leaf):
            return model.apply(with_leaves(variables, {path: leaf}), TOKENS)[0, -1, 0]

        return jax.grad(loss)(by_name(variables)[path])

    half = cast(lively_variables(MODEL), "bfloat16")
    compiled = jax.jit(gradient, static_argnums=(0, 2))
    kernel = "params/blocks/mlp/gate/kernel"
    wanted = compiled(MODEL, cast(half, "float32"), kernel)
    assert_close(compiled(MODEL, half, kernel).astype(np.float32), wanted, 2**-8)

    deep = MODEL.clone(d_model=256, d_mlp=512, n_layers=32, lora_rank=1)
    shapes = jax.eval_shape(lambda: cast(deep.init(KEY, TOKENS), "bfloat16"))
    lowered = compiled.lower(deep, shapes, "params/blocks/mlp/gate/lora_a/kernel")
    base_bytes = 2 * n_weights(deep, TOKENS)
    assert lowered.compile().memory_analysis().temp_size_in_bytes < base_bytes / 4
