"""The two optimizers, and the options that the search chose for them."""

import optax

from flax_extra.optimizer import singd

TUNED = {
    "adamw": {
        "rate": 18e-3,
        "weight_decay": 0.2,
        "b1": 0.8,
        "b2": 0.99,
        "clip": 1.0,
        "warmup": 0.1,
        "decay": "linear",
    },
    "singd": {
        "rate": 10e-3,
        "weight_decay": 0.03,
        "momentum": 0.6,
        "damping": 1.5e-3,
        "update_every": 5,
        "first_lr_cov": 0.45,
        "last_lr_cov": 0.15,
        "clip": 1.0,
        "warmup": 0.2,
        "decay": "cosine",
    },
}


def make_optimizer(name, n_steps, *, rate, warmup, decay, clip, **options):
    n_rising = round(warmup * n_steps)
    falling = {
        "cosine": optax.cosine_decay_schedule(rate, n_steps - n_rising),
        "linear": optax.linear_schedule(rate, 0, n_steps - n_rising),
    }
    rising = optax.linear_schedule(0, rate, n_rising)
    schedule = optax.join_schedules([rising, falling[decay]], [n_rising])
    make = optax.adamw if name == "adamw" else settling_singd
    clipping = optax.identity() if clip is None else optax.clip_by_global_norm(clip)
    return optax.chain(clipping, make(schedule, **options))


def settling_singd(schedule, *, first_lr_cov, last_lr_cov, **options):
    """The factors learn fast at first, and then more slowly, which blows up less often."""
    lr_cov = optax.linear_schedule(first_lr_cov, last_lr_cov, 200)
    return singd(schedule, lr_cov=lr_cov, normalize_lr_cov=True, **options)
