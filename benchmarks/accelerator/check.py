"""Trains small models for three steps, and compares the results with those of one CPU device."""

import sys

import jax
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

from benchmarks.machine import describe_machine
from benchmarks.peers.loops import random_batches
from flax_extra.evaluation import predict
from flax_extra.metrics import cross_entropy
from flax_extra.model import GPT2, RNNLM, SmallCNN
from flax_extra.optimizer import singd
from flax_extra.training import TrainLoop, TrainTask

TEXT = [(x[:, :-1], x[:, 1:]) for x in np.random.default_rng(0).integers(0, 61, (3, 8, 17), "i4")]
IMAGES = random_batches(3, (8, 12, 12, 1))
TRANSFORMER = GPT2(vocab_size=61, d_model=32, n_layers=1, n_heads=2, max_length=16)
SGD = optax.sgd(0.05, momentum=0.9)
SINGD = optax.partition(
    {"kernel": singd(0.01, lr_cov=0.1, update_every=2), "other": SGD},
    lambda params: {name: "kernel" if "Dense" in name else "other" for name in params},
)
CASES = {
    "GPT-2": (TRANSFORMER, TEXT, SGD),
    "RNNLM": (RNNLM(61, 16), TEXT, SGD),
    "CNN, SINGD": (SmallCNN(), IMAGES, SINGD),
}
# float32 with the device's own rounding of products: TF32 on a GPU, and bfloat16 on a TPU.
DEVICE_DEFAULT = "default matmul"
# The case, its precision, and the error allowed, relative to the CPU's result in float32.
CHECKS = [(case, None, 1e-3) for case in CASES] + [
    ("GPT-2", "bfloat16", 5e-2),
    ("GPT-2", "float16", 1e-2),
    ("CNN, SINGD", DEVICE_DEFAULT, 5e-2),
]


def results(case, precision=None, **options):
    """Returns how far training has moved each weight, and the outputs after it."""
    if precision == DEVICE_DEFAULT:
        with jax.default_matmul_precision(None):
            return results(case, **options)
    model, data, optimizer = CASES[case]
    start = jax.jit(model.init)(jax.random.key(0), data[0][0])
    task = TrainTask(model.apply, optimizer, cross_entropy, data, precision=precision)
    *_, last = TrainLoop(start, task, 0, stdout=False, **options)
    before, after = (ravel_pytree(jax.device_get(v["params"]))[0] for v in (start, last.variables))
    outputs = predict(model.apply, last, data[0][0], precision=precision)
    return {f"{case}: updates": np.asarray(after - before), f"{case}: outputs": outputs}


def compare(expected):
    """Prints a table, and returns whether all is within its limit. Every device takes part."""
    print(f"{describe_machine('torch')}\n\n| Result | Precision | Relative error | Limit | |")
    print("|---|---|---|---|---|")
    verdicts = []
    for case, precision, limit in CHECKS:
        for name, found in results(case, precision, strategy="fsdp").items():
            error = np.linalg.norm(found - expected[name]) / np.linalg.norm(expected[name])
            verdicts.append("ok" if error <= limit else "FAILED")
            cells = name, precision or "float32", f"{error:.1e}", f"{limit:.0e}", verdicts[-1]
            print(f"| {' | '.join(cells)} |", flush=True)
    return "FAILED" not in verdicts


if __name__ == "__main__":
    _, action, path = sys.argv
    jax.config.update("jax_default_matmul_precision", "highest")  # A GPU's default is TF32.
    if action == "write":
        np.savez(path, **{n: x for case in CASES for n, x in results(case, devices=1).items()})
    else:
        sys.exit(not compare(np.load(path)))
