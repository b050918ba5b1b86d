"""A recurrent language model."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from flax_extra._internal.checks import whole_number
from flax_extra.model._lstm import LSTMWeights, run_lstms
from flax_extra.model._tokens import embedding_rows


class RNNLM(nn.Module):
    """A language model: shift right, embed, LSTMs, dropout, dense.

    It maps integer tokens `[batch, length]` to logits `[batch, length, vocab_size]`. The logits at
    position `t` depend only on the tokens before `t`, so a batch is its own target.

    Attributes:
        vocab_size: The number of different tokens. Negative tokens that end a sequence are padding.
            Any other token outside the vocabulary gives NaN.
        d_model: The width of the embedding and of each LSTM.
        n_layers: The number of LSTMs.
        dropout_rate: The share of the last LSTM's outputs that training drops.
        deterministic: `False` turns dropout on, which needs a `dropout` key.
        tuned: Whether to take the quicker gradient on a CPU. `False` leaves the gradient to JAX,
            which `jax.jvp` needs. The parameters are the same.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> model = RNNLM(vocab_size=256, d_model=16)
        >>> tokens = jnp.array([list(b"to be")])
        >>> model.apply(model.init(jax.random.key(0), tokens), tokens).shape
        (1, 5, 256)
    """

    vocab_size: int
    d_model: int = 512
    n_layers: int = 2
    dropout_rate: float = 0.1
    deterministic: bool = True
    tuned: bool = True

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        self._check(tokens)
        rows, is_padding = embedding_rows(tokens, self.vocab_size)
        embedding = nn.Embed(self.vocab_size, self.d_model, name="embed").embedding
        layers = [_LSTMParameters(self.d_model, name=f"lstm_{i}")() for i in range(self.n_layers)]
        x = run_lstms(embedding, layers, _shifted_right(rows), tuned=self.tuned)
        x = jnp.where(_shifted_right(is_padding)[..., None], 0, x)
        x = nn.Dropout(self.dropout_rate, deterministic=self.deterministic)(x)
        return nn.Dense(self.vocab_size, name="output")(x)

    def _check(self, tokens: jax.Array) -> None:
        for name in ("vocab_size", "d_model", "n_layers"):
            whole_number(name, getattr(self, name))
        if tokens.ndim != 2 or tokens.size == 0 or not jnp.issubdtype(tokens.dtype, jnp.integer):
            raise ValueError(
                "RNNLM takes integer tokens of shape [batch, length], "
                f"but got {tokens.dtype} of shape {tuple(tokens.shape)}"
            )


def _shifted_right(sequences: jax.Array) -> jax.Array:
    return jnp.pad(sequences, ((0, 0), (1, 0)))[:, :-1]


class _LSTMParameters(nn.Module):
    """An LSTM's parameters, laid out as two dense layers so that optimizers know them as such."""

    features: int

    @nn.compact
    def __call__(self) -> LSTMWeights:
        shape = (self.features, 4 * self.features)
        inputs = _Linear(shape, nn.initializers.lecun_normal(), use_bias=True, name="input")
        hidden = _Linear(shape, nn.initializers.orthogonal(), use_bias=False, name="hidden")
        return LSTMWeights(inputs.kernel, inputs.bias, hidden.kernel)


class _Linear(nn.Module):
    shape: tuple[int, int]
    kernel_init: nn.initializers.Initializer
    use_bias: bool

    def setup(self) -> None:
        self.kernel = self.param("kernel", self.kernel_init, self.shape, jnp.float32)
        if self.use_bias:
            self.bias = self.param("bias", nn.initializers.zeros, self.shape[1:], jnp.float32)
