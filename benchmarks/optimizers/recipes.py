"""The three optimizers. They share a schedule, and only its peak rate is left to tune."""

import jax
import optax
from optax.contrib import MuonDimensionNumbers

from flax_extra.optimizer import auto_singd

WARMUP = 0.1
# The CNN's AdamW options won a random search of 60 runs.
ADAMW_OPTIONS = {
    "CNN": {"b1": 0.8, "b2": 0.99, "weight_decay": 0.2},
    "GPT2": {"b1": 0.9, "b2": 0.99, "weight_decay": 0.1},
    "RNNLM": {"b1": 0.85, "b2": 0.99, "weight_decay": 0.2},
    "ViT": {"b1": 0.85, "b2": 0.99, "weight_decay": 0.2},
    "suite": {"b1": 0.85, "b2": 0.99, "weight_decay": 0.2},  # As auto_singd has them.
}


def schedule(rate, n_steps):
    """A linear warm-up, then a linear decay to zero."""
    n_rising = max(1, round(WARMUP * n_steps))
    rising = optax.linear_schedule(rate / n_rising, rate, n_rising - 1)
    falling = optax.linear_schedule(rate, 0, n_steps - n_rising)
    return optax.join_schedules([rising, falling], [n_rising])


def adamw(rate, workload):
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rate, **ADAMW_OPTIONS[workload]))


def muon(rate, workload):
    options = ADAMW_OPTIONS[workload]
    optimizer = optax.contrib.muon(
        rate,
        beta=0.85,  # With this decay, as in auto_singd. On GPT2 they beat 0.9 and 0.1.
        weight_decay=0.2,
        adam_b1=options["b1"],
        adam_b2=options["b2"],
        consistent_rms=0.2,
        muon_weight_dimension_numbers=lambda params: jax.tree.map_with_path(_as_matrix, params),
    )
    return optax.chain(optax.clip_by_global_norm(1.0), optimizer)


def _as_matrix(path, leaf):
    """Muon takes the hidden kernels, and leaves embeddings, norms, biases and the head to AdamW."""
    name = jax.tree_util.keystr(path)
    if "kernel" not in name or "head" in name or name.startswith("['output']"):
        return None
    if leaf.ndim == 3 and "'out'" not in name:  # Attention's inputs, by heads and features.
        return MuonDimensionNumbers(0, (1, 2))
    return MuonDimensionNumbers(tuple(range(leaf.ndim - 1)), leaf.ndim - 1)


RECIPES = {"AdamW": adamw, "Muon": muon, "auto_singd": lambda rate, workload: auto_singd(rate)}


def make_optimizer(name, workload, rate, n_steps):
    return RECIPES[name](schedule(rate, n_steps), workload)
