import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from flax_extra.model import GPT2, _attention
from flax_extra.model._attention import Span, attend
from flax_extra.precision import Policy
from tests.model.compare import (
    assert_close,
    normal,
    outputs_and_gradients,
    random_variables,
    step_memory,
)

KEY = jax.random.key(0)


def arrays(length):
    return normal(2, 4, length, 8), normal(2, 2, length, 8), normal(2, 2, length, 8, seed=1)


def whole_attention(queries, keys, values, mask):
    operands = [x.swapaxes(1, 2) for x in (queries, keys, values)]
    mixed = jax.nn.dot_product_attention(*operands, mask=mask[:, None])
    return mixed.reshape(*mixed.shape[:2], -1)


@pytest.mark.parametrize(
    ("length", "window", "has_segments"),
    [
        (9, 3, True),
        pytest.param(131, 20, False, marks=pytest.mark.slow),
        pytest.param(531, None, True, marks=pytest.mark.slow),
        pytest.param(531, 70, True, marks=pytest.mark.slow),
    ],
)
def test_blocks_give_the_outputs_and_gradients_of_whole_attention(length, window, has_segments):
    segments = np.sort(
        np.random.default_rng(0).integers(3 if has_segments else 1, size=(2, length))
    )
    distances = np.subtract.outer(np.arange(length), np.arange(length))
    mask = (distances >= 0) & (distances < (window or length))
    mask = mask & (segments[:, :, None] == segments[:, None])
    span = Span(segments=jnp.asarray(segments) if has_segments else None)
    found = outputs_and_gradients(lambda *x: attend(*x, span, window=window)[0], *arrays(length))
    assert_close(
        found, outputs_and_gradients(lambda *x: whole_attention(*x, mask), *arrays(length))
    )


@pytest.mark.slow
def test_memory_is_linear_in_the_length():
    model = GPT2(vocab_size=11, d_model=16, n_layers=1, n_heads=2, max_length=8192)
    short, long = (step_memory(model, np.zeros((1, n), np.int32)) for n in (2048, 8192))
    assert long < 4.4 * short
    assert long < 0.2 * (2 * 8192 * 8192 * 4)  # One copy of the scores.


@pytest.mark.slow
def test_the_backward_pass_draws_the_same_dropout_and_each_block_its_own():
    class Attention(nn.Module):
        @nn.compact
        def __call__(self, values):
            dropout = nn.Dropout(0.5, deterministic=False)
            return attend(0 * values, 0 * values, values, Span(), window=1, dropout=dropout)[0]

    # Each token sees only itself, so its output and its gradient are both its own mask.
    def mixed(values):
        return Attention().apply({}, values, rngs={"dropout": KEY}).ravel()

    ones = jnp.ones((1, 1, 1024, 1))
    masks = jax.jit(mixed)(ones)
    np.testing.assert_array_equal(jax.jit(jax.grad(lambda x: mixed(x).sum()))(ones).ravel(), masks)
    assert set(masks.tolist()) == {0, 2}
    assert len(np.unique(masks.reshape(8, 128), axis=0)) == 8


@pytest.mark.slow
def test_blocks_train_under_autocast():
    model = GPT2(vocab_size=11, d_model=16, n_layers=1, n_heads=2, max_length=520)
    tokens = np.random.default_rng(0).integers(11, size=(1, 520))
    variables = random_variables(model, tokens)
    half = Policy("bfloat16").autocast(model.apply)
    found = outputs_and_gradients(lambda v: half(v, tokens), variables)
    assert_close(found, outputs_and_gradients(lambda v: model.apply(v, tokens), variables), 5e-2)


def test_cudnn_is_used_where_it_takes_the_operands(monkeypatch):
    def stand_in(query, key, value, *_, scale, mask_type, sliding_window_length, **__):
        if query.dtype != jnp.bfloat16:
            raise NotImplementedError
        calls.append(mask_type.name)
        window = (sliding_window_length - 1, 0)
        options = {"scale": scale, "is_causal": True, "local_window_size": window}
        return jax.nn.dot_product_attention(query, key, value, **options)

    calls = []
    monkeypatch.setattr("jax._src.nn.functions.cudnn_dot_product_attention", stand_in)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(_attention, "_gpu_generation", lambda: 9)

    def mixed(*operands, span=Span()):  # noqa: B008
        return attend(*operands, span, window=3)[0]

    half = Policy("bfloat16").autocast(mixed)
    wanted = jax.jit(mixed)(*arrays(8))
    jax.eval_shape(lambda: half(*arrays(8), span=Span(segments=jnp.ones((2, 8), int))))
    assert not calls
    assert_close(jax.jit(half)(*arrays(8)), wanted, 2e-2)
    assert set(calls) == {"CAUSAL"}
