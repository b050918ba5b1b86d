"""GPT-2 without dropout, written by hand in Flax and in PyTorch, to race against."""

import jax
import jax.numpy as jnp
from flax import linen as nn

from benchmarks.peers import loops


class StockGPT2(nn.Module):
    vocab_size: int
    d_model: int
    n_layers: int
    n_heads: int
    max_length: int
    dtype: str | None = None

    @nn.compact
    def __call__(self, tokens):
        def dense(factor):
            return nn.Dense(factor * self.d_model, dtype=self.dtype)

        embed = nn.Embed(self.vocab_size, self.d_model, dtype=self.dtype)
        x = embed(tokens) + nn.Embed(self.max_length, self.d_model)(jnp.arange(tokens.shape[1]))
        for _ in range(self.n_layers):
            qkv = dense(3)(nn.LayerNorm()(x)).reshape(*tokens.shape, 3, self.n_heads, -1)
            mixed = jax.nn.dot_product_attention(*jnp.unstack(qkv, axis=2), is_causal=True)
            x += dense(1)(mixed.reshape(x.shape))
            x += dense(1)(nn.gelu(dense(4)(nn.LayerNorm()(x))))
        return embed.attend(nn.LayerNorm()(x)).astype(jnp.float32)


def in_torch(batches, rate, vocab_size, d_model, n_layers, n_heads, max_length, dtype):
    import torch
    from torch import nn

    device = loops.torch_device()

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.tokens = nn.Embedding(vocab_size, d_model)
            self.positions = nn.Parameter(torch.zeros(max_length, d_model))
            nn.init.normal_(self.tokens.weight, std=0.02)
            options = {"dropout": 0.0, "activation": "gelu", "batch_first": True}
            self.blocks = nn.ModuleList(
                nn.TransformerEncoderLayer(
                    d_model, n_heads, 4 * d_model, norm_first=True, **options
                )
                for _ in range(n_layers)
            )
            self.norm = nn.LayerNorm(d_model)
            self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(max_length))

        def forward(self, tokens):
            with torch.autocast(device, torch.bfloat16, enabled=dtype == "bfloat16"):
                x = self.tokens(tokens) + self.positions
                for block in self.blocks:
                    x = block(x, self.mask, is_causal=True)
                return (self.norm(x) @ self.tokens.weight.T).float()

    model = Model().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), rate, fused=True)
    return loops.torch_loop(model, [optimizer], batches)
