"""Counts the activations that a backward pass saves under "bfloat16", over float32's.

    python -m benchmarks.activations

"Saved" is what `jax.vjp` keeps, without the weights. "Counted" is XLA's temporary memory for the
gradient. Nothing is run.
"""

import jax
import numpy as np

from benchmarks.machine import describe_machine
from benchmarks.step_memory import Transformer
from flax_extra.model import GPT2
from flax_extra.precision import Policy

MODELS = {
    "A stock transformer, 8 x 256 tokens": (Transformer(8, 256, 128), (8, 256)),
    "GPT-2, 8 x 1,024 tokens": (GPT2(), (8, 1024)),
}


def saved_and_counted(apply, variables, tokens):
    def loss(variables, tokens):
        return apply(variables, tokens).mean()

    def pull_back(variables, tokens):
        return jax.vjp(lambda variables: loss(variables, tokens), variables)[1]

    weight_shapes = {leaf.shape for leaf in jax.tree.leaves(variables)}
    saved = jax.tree.leaves(jax.eval_shape(pull_back, variables, tokens))
    sizes = [leaf.size * leaf.dtype.itemsize for leaf in saved if leaf.shape not in weight_shapes]
    compiled = jax.jit(jax.grad(loss)).lower(variables, tokens).compile()
    return sum(sizes), compiled.memory_analysis().temp_size_in_bytes


def main():
    print(f"{describe_machine()}\n\n| Model | Saved | Counted |\n|---|---|---|")
    for title, (model, shape) in MODELS.items():
        tokens = np.zeros(shape, np.int32)
        variables = jax.eval_shape(model.init, jax.random.key(0), tokens)
        wide = saved_and_counted(model.apply, variables, tokens)
        half = saved_and_counted(Policy("bfloat16").autocast(model.apply), variables, tokens)
        pairs = zip(half, wide, strict=True)
        cells = [f"{a / b:.2f}x ({a / 2**20:,.0f} over {b / 2**20:,.0f} MiB)" for a, b in pairs]
        print(f"| {title} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
