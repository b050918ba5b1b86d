"""RNNLM at the training notebook's size. The Flax models run in the same hand-written loop."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn

from benchmarks.peers import loops
from benchmarks.peers.race import Peer, Race
from flax_extra.model import RNNLM

VOCAB_SIZE, D_MODEL = 256, 128
BATCHES = [(x, x) for x in np.random.default_rng(0).integers(1, VOCAB_SIZE, (5, 32, 256), np.int32)]


class StockRNNLM(nn.Module):
    cell: type[nn.RNNCellBase]

    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(VOCAB_SIZE, D_MODEL)(jnp.pad(tokens, ((0, 0), (1, 0)))[:, :-1])
        for _ in range(2):
            x = nn.RNN(self.cell(D_MODEL))(x)
        return nn.Dense(VOCAB_SIZE)(nn.Dropout(0.1, deterministic=False)(x))


def in_flax(model, batches=BATCHES):
    def loss(params, tokens, targets):
        # A key that depends on the batch, or the compiler could draw the mask once.
        key = jax.random.key(tokens[0, 0])
        logits = model.apply({"params": params}, tokens, rngs={"dropout": key})
        return loops.cross_entropy(logits, targets)

    optimizer = optax.sgd(0.1, momentum=0.9)
    return lambda: loops.tuned_loop(model, optimizer, batches, jax.value_and_grad(loss))


def in_torch(batches=BATCHES):
    import torch

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = torch.nn.Embedding(VOCAB_SIZE, D_MODEL)
            self.lstm = torch.nn.LSTM(D_MODEL, D_MODEL, num_layers=2, batch_first=True)
            self.dropout = torch.nn.Dropout(0.1)
            self.output = torch.nn.Linear(D_MODEL, VOCAB_SIZE)

        def forward(self, tokens):
            x, _ = self.lstm(self.embed(torch.nn.functional.pad(tokens, (1, 0))[:, :-1]))
            return self.output(self.dropout(x))

    model = Model().to(loops.torch_device())
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    return loops.torch_loop(model, [optimizer], batches)


PEERS = [
    Peer("Flax `LSTMCell`", in_flax(StockRNNLM(nn.LSTMCell))),
    Peer("Flax `OptimizedLSTMCell`", in_flax(StockRNNLM(nn.OptimizedLSTMCell))),
    Peer("PyTorch", in_torch),
]
RACES = [Race("RNNLM, 32 x 256", in_flax(RNNLM(VOCAB_SIZE, D_MODEL, deterministic=False)), PEERS)]
