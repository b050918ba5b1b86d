"""Times how long a save holds up the loop, with and without `background=True`.

    python -m benchmarks.background_save

The state is float32 parameters and Adam's two moments. Every save gets new arrays, so none has been
fetched from the device before, and finds the previous save finished.
"""

import argparse
import statistics
import tempfile
import time

import jax
import optax

from flax_extra.checkpoint import Checkpoint, CheckpointFileWriter

N_LAYERS = 16


def make_checkpoint(step: int, megabytes: float) -> Checkpoint:
    size = int(megabytes * 2**20) // (3 * N_LAYERS * 4)

    def tree(key):
        keys = jax.random.split(key, N_LAYERS)
        return {f"layer_{i}": jax.random.normal(key, (size,)) for i, key in enumerate(keys)}

    params, mu, nu = map(tree, jax.random.split(jax.random.key(step), 3))
    state = optax.ScaleByAdamState(jax.numpy.int32(step), mu, nu)
    return Checkpoint(step, jax.block_until_ready(params), {}, jax.block_until_ready(state))


def time_save(folder: str, checkpoint: Checkpoint, background: bool) -> tuple[float, float]:
    """Returns the seconds until the writer returned, and until the step was on the disk."""
    with CheckpointFileWriter(folder, keep=1, background=background) as write:
        started = time.perf_counter()
        write(checkpoint)
        blocked = time.perf_counter() - started
    return blocked, time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--megabytes", type=float, default=200)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument(
        "--dir", help="a folder on the disk to measure (default: the temporary one)"
    )
    args = parser.parse_args()

    times = {False: [], True: []}
    with tempfile.TemporaryDirectory(dir=args.dir) as folder:
        time_save(folder, make_checkpoint(0, args.megabytes), False)  # Imports Orbax.
        for step in range(1, 2 * args.runs + 1):
            background = step % 2 == 0
            checkpoint = make_checkpoint(step, args.megabytes)
            times[background].append(time_save(folder, checkpoint, background))

    print(f"{args.megabytes:g} MB on {jax.devices()[0].device_kind}, median of {args.runs} saves")
    blocked = {}
    for background, runs in times.items():
        blocked[background], total = map(statistics.median, zip(*runs, strict=True))
        print(f"{background=!s:5}  blocks {blocked[background]:.3f} s, on disk in {total:.3f} s")
    print(f"ratio {blocked[True] / blocked[False]:.2f}")


if __name__ == "__main__":
    main()
