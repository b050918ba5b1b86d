"""A recurrent language model."""

import flax.linen as nn
import jax
import jax.numpy as jnp


class RNNLM(nn.Module):
    """A language model: shift right, embed, LSTMs, dropout, dense.

    It maps integer tokens `[batch, length]` to logits `[batch, length, vocab_size]`. The logits at
    position `t` depend only on the tokens before `t`, so a batch is its own target.
    """

    vocab_size: int
    d_model: int = 512
    n_layers: int = 2
    dropout_rate: float = 0.1
    deterministic: bool = True

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        shifted = jnp.pad(tokens, ((0, 0), (1, 0)))[:, :-1]
        x = nn.Embed(self.vocab_size, self.d_model, name="embed")(shifted)
        for layer in range(self.n_layers):
            x = _LSTM(self.d_model, name=f"lstm_{layer}")(x)
        x = nn.Dropout(self.dropout_rate, deterministic=self.deterministic)(x)
        return nn.Dense(self.vocab_size, name="output")(x)


class _Kernel(nn.Module):
    features: int

    @nn.compact
    def __call__(self) -> jax.Array:
        shape = (self.features, 4 * self.features)
        return self.param("kernel", nn.initializers.orthogonal(), shape)


class _LSTM(nn.Module):
    features: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        projected = nn.Dense(4 * self.features, name="input")(x)
        kernel = _Kernel(self.features, name="hidden")()

        def step(
            carry: tuple[jax.Array, jax.Array], inputs: jax.Array
        ) -> tuple[tuple[jax.Array, jax.Array], jax.Array]:
            c, h = carry
            i, f, g, o = jnp.split(inputs + h @ kernel, 4, axis=-1)
            c = nn.sigmoid(f) * c + nn.sigmoid(i) * jnp.tanh(g)
            h = nn.sigmoid(o) * jnp.tanh(c)
            return (c, h), h

        zeros = jnp.zeros_like(projected[:, 0, : self.features])
        return jax.lax.scan(step, (zeros, zeros), projected.swapaxes(0, 1))[1].swapaxes(0, 1)
