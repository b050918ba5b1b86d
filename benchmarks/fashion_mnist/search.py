"""A random search that gives each optimizer the same number of runs."""

import random
import statistics

# In each round, how many recipes go on, and the seeds that they then run on. One seed alone
# would choose by luck, and would let through a recipe that often diverges.
ROUNDS = ((32, [0]), (8, [1, 2]), (3, [3, 4, 5, 6]))
SHARED = {"warmup": [0.03, 0.1, 0.2], "decay": ["cosine", "linear"]}
SPACES = {
    "adamw": {
        "rate": [6e-3, 9e-3, 13e-3, 18e-3],
        "weight_decay": [0.03, 0.06, 0.1, 0.2],
        "b1": [0.8, 0.85, 0.9],
        "b2": [0.95, 0.99, 0.999],
        "clip": [None, 0.5, 1.0],
        **SHARED,
    },
    "singd": {
        "rate": [10e-3, 15e-3, 22e-3],
        "weight_decay": [0.015, 0.03, 0.06],
        "momentum": [0.6, 0.7, 0.8],
        "damping": [7e-4, 1.5e-3, 3e-3],
        "update_every": [5, 10],
        "first_lr_cov": [0.3, 0.45, 0.7],
        "last_lr_cov": [0.05, 0.1, 0.15],
        "clip": [0.5, 1.0],
        **SHARED,
    },
}


def search(experiment, name):
    """Returns the options with the best mean validation accuracy at the end of the schedule."""
    draw = random.Random(0).choice
    trials = [
        ({option: draw(values) for option, values in SPACES[name].items()}, [])
        for _ in range(ROUNDS[0][0])
    ]
    for n_kept, seeds in ROUNDS:
        del trials[n_kept:]
        for options, scores in trials:
            scores.extend(score(experiment, name, options, seed) for seed in seeds)
            print(name, options, *(f"{accuracy:.2%}" for accuracy in scores), flush=True)
        trials.sort(key=lambda trial: statistics.mean(trial[1]), reverse=True)
    return trials[0][0]


def score(experiment, name, options, seed):
    n_steps = experiment.n_steps[name]
    try:
        return experiment.run(name, options, seed, n_steps, n_steps).curve[-1].accuracy
    except FloatingPointError:
        return 0.0
