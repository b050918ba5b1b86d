"""Compares auto_singd with AdamW at equal rates, and with tuned Muon, on ten small problems.

    python -m benchmarks.optimizers.suite --text tiny_shakespeare.txt

Each figure is a ratio of validation losses, averaged over the seeds. The command fails if a run
of auto_singd diverges, or if it ends above 1.1 times AdamW's loss at any rate.
"""

import argparse
import functools
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.machine import describe_machine
from benchmarks.optimizers import problems, recipes
from flax_extra.optimizer import value_and_grad

EQUAL_RATES = (0.001, 0.003, 0.01, 0.03)
TUNING_RATES = (0.003, 0.01, 0.03, 0.1)
SHARES = (1.0, 0.8, 0.7)
LIMIT = 1.1
OPTIMIZERS = {
    "optax.adamw": optax.adamw,
    **{name: functools.partial(make, workload="suite") for name, make in recipes.RECIPES.items()},
}
COLUMNS = (
    "Problem",
    *(f"Over AdamW at {rate}" for rate in EQUAL_RATES),
    "Over tuned AdamW",
    *(f"Over tuned Muon, in {share:.0%} of its steps" for share in SHARES),
    "Compilation over AdamW's",
)


class Trainer:
    """One problem under one optimizer, compiled once for all rates, lengths and seeds."""

    def __init__(self, problem, make_optimizer, starts, validate):
        def scheduled(rate, n_steps):
            def schedule(count):
                rising = (count + 1) / (recipes.WARMUP * n_steps)
                falling = (n_steps - count) / ((1 - recipes.WARMUP) * n_steps)
                return rate * jnp.minimum(rising, falling)

            return make_optimizer(schedule)

        def step(params, state, batch, rate, n_steps):
            loss_fn = functools.partial(loss_of, problem, starts[0])
            _, grads, curvature = value_and_grad(loss_fn, state)(params, *batch)
            optimizer = optax.with_extra_args_support(scheduled(rate, n_steps))
            updates, state = optimizer.update(grads, state, params, curvature=curvature)
            return optax.apply_updates(params, updates), state

        self._problem = problem
        self._starts = starts
        self._validate = validate
        self._losses = {}
        params = starts[0]["params"]
        self._state = jax.jit(scheduled(1.0, 1).init)(params)
        batch = problem.inputs[: problem.batch_size], problem.targets[: problem.batch_size]
        started = time.process_time()
        self._step = jax.jit(step).lower(params, self._state, batch, 1.0, 1).compile()
        self.compile_seconds = time.process_time() - started

    def loss(self, rate, n_steps):
        """The mean of the seeds' final losses. It is infinite if one diverged."""
        if (rate, n_steps) not in self._losses:
            seeds = range(len(self._starts))
            self._losses[rate, n_steps] = [self._run(seed, rate, n_steps) for seed in seeds]
        return np.mean(self._losses[rate, n_steps])

    def tuned_rate(self, n_steps):
        return min(TUNING_RATES, key=lambda rate: self.loss(rate, n_steps))

    def divergences(self):
        """For each run so far, whether it failed to end below the loss that it started at."""
        first = [self._validate(start["params"]) for start in self._starts]
        return (np.array(list(self._losses.values())) >= first).ravel().tolist()

    def _run(self, seed, rate, n_steps):
        _, _, inputs, targets, batch_size = self._problem
        n_rows = len(inputs) - problems.N_VALIDATION_ROWS
        params, state = self._starts[seed]["params"], self._state
        for rows in np.random.default_rng(seed).integers(n_rows, size=(n_steps, batch_size)):
            params, state = self._step(params, state, (inputs[rows], targets[rows]), rate, n_steps)
        loss = float(self._validate(params))
        return loss if np.isfinite(loss) else np.inf


def loss_of(problem, variables, params, inputs, targets):
    # BatchNorm uses each batch's own statistics, so the running ones need not be kept.
    outputs, _ = problem.model.apply({**variables, "params": params}, inputs, mutable="batch_stats")
    return jax.tree.leaves(problem.loss(outputs, targets))[0]


def compare(problem, n_steps, n_seeds):
    """Returns the problem's row of figures, and whether each run of auto_singd diverged."""
    init = jax.jit(problem.model.init)
    starts = [init(jax.random.key(seed), problem.inputs[:2]) for seed in range(n_seeds)]
    held_out = [array[-problems.N_VALIDATION_ROWS :] for array in (problem.inputs, problem.targets)]
    validate = jax.jit(lambda params: loss_of(problem, starts[0], params, *held_out))
    stock, adamw, muon, ours = (
        Trainer(problem, make, starts, validate) for make in OPTIMIZERS.values()
    )

    def of_adamw(rate):
        return min(stock.loss(rate, n_steps), adamw.loss(rate, n_steps))

    row = [ours.loss(rate, n_steps) / of_adamw(rate) for rate in EQUAL_RATES]
    rate = ours.tuned_rate(n_steps)
    row.append(ours.loss(rate, n_steps) / min(map(of_adamw, TUNING_RATES)))
    of_muon = muon.loss(muon.tuned_rate(n_steps), n_steps)
    row += [ours.loss(rate, round(share * n_steps)) / of_muon for share in SHARES]
    row.append(ours.compile_seconds / adamw.compile_seconds)
    return row, ours.divergences()


def main():
    halves = {"Tuned on": problems.TUNING, "Held out": problems.HELD_OUT}
    names = [make.__name__ for makers in halves.values() for make in makers]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=Path, help="Tiny Shakespeare, or another text file")
    parser.add_argument("--only", nargs="+", choices=names, default=names, help="which problems")
    parser.add_argument("--steps", type=int, default=200, help="the length of each run")
    parser.add_argument("--seeds", type=int, default=3, help="the number of runs in each mean")
    args = parser.parse_args()
    if "language_model" in args.only and not (args.text and args.text.is_file()):
        parser.error(f"--text must be a file for the language model, but got {args.text}")
    jax.config.update("jax_cpu_enable_async_dispatch", False)  # The steps are too short to gain.

    worst, divergences = 0, []
    for title, makers in halves.items():
        print(f"\n{title}:\n\n| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
        for make in (make for make in makers if make.__name__ in args.only):
            row, diverged = compare(make(args.text), args.steps, args.seeds)
            worst = max(worst, *row[: len(EQUAL_RATES)])
            divergences += diverged
            cells = " | ".join(f"{ratio:.2f}" for ratio in row)
            print(f"| {make.__name__} | {cells} |", flush=True)
    print(f"\nAt worst {worst:.2f} times AdamW's loss.", end=" ")
    print(f"{sum(divergences)} of {len(divergences)} runs diverged. {describe_machine()}")
    sys.exit(bool(worst > LIMIT or any(divergences)))


if __name__ == "__main__":
    main()
