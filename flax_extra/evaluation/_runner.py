"""Runs a function of a model's variables over batches, for evaluation and for prediction."""

import functools
import sys
from collections.abc import Callable, Generator, Hashable, Iterator, Sequence

import jax
import numpy as np

from flax_extra._internal.batch import Batch
from flax_extra._runtime.compiled import shapes_of, warn_of_many_shapes
from flax_extra._runtime.in_flight import InFlight
from flax_extra.data import Cursor, Split
from flax_extra.sharding import Peers, Placement, Splits
from flax_extra.state import Layout
from flax_extra.step import explained, may_have_large_logits, with_blockwise_logits
from flax_extra.typing import Data, Devices, PyTree, Strategy, Variables

OnDevice = Callable[[Variables, Batch, jax.Array, jax.Array, Peers], PyTree]
"""`(variables, rows, key, step, peers) -> results`, which must be the same on all the peers."""


def placement_for(
    trained: Layout | None,
    devices: Devices,
    strategy: Strategy | None = None,
    axis_name: str | tuple[str, ...] | None = None,
) -> Placement:
    """Returns the placement that trained a checkpoint, but for the options that are given."""
    if trained is None:
        return Placement(devices, strategy or "jit", axis_name or "batch")
    if axis_name is None:
        names = (trained.axis_name,) if isinstance(trained.axis_name, str) else trained.axis_name
        if isinstance(devices, jax.sharding.Mesh):
            is_usable = set(names) <= set(devices.axis_names)
        else:
            is_usable = devices is None or len(names) == 1
        axis_name = trained.axis_name if is_usable else "batch"
    chosen = trained.devices if devices is None else devices
    return Placement(chosen, strategy or trained.strategy, axis_name)


class BatchRunner:
    """Compiles a function for each shape of batch, and keeps a few batches in flight."""

    def __init__(self, on_device: OnDevice, placement: Placement, *, warn: bool) -> None:
        self._on_device = on_device
        self._placement = placement
        self._warn = warn
        self._compiled: dict[Hashable, dict[Hashable, Callable[..., PyTree]]] = {}

    def results(
        self,
        variables: Variables,
        splits: Splits,
        data: Data,
        key: jax.Array,
        step: int,
        n_batches: int | None = None,
        *,
        split: Split | None = None,
        is_preemptible: bool = False,
    ) -> Generator[tuple[int, PyTree], None, None]:
        """Yields each batch's number of rows, and its results on the host.

        It ends with the data, after `n_batches`, or, if it `is_preemptible`, on preemption.
        """
        placement = self._placement
        variables = {name: value for name, value in variables.items() if name != "losses"}
        shardings = placement.variable_shardings(variables, variables, splits, warn=self._warn)
        self._warn = False
        shared = placement.put(variables, shardings), *placement.put((key, np.int32(step)))
        signature = shapes_of(shared), tuple(jax.tree.leaves(shardings))
        compiled = self._compiled.setdefault(signature, {})
        in_flight: InFlight[int] = InFlight()
        cursor = Cursor(
            data,
            placement,
            split=split,
            wait_for_devices=in_flight.wait,
            is_preemptible=is_preemptible,
            drops_padding=True,
        )
        last = sys.maxsize if n_batches is None else n_batches
        cursor.allow_reading_to(last)
        try:
            for number in range(1, last + 1):
                fetched = cursor.take(number, may_restart=False)
                if fetched is None or cursor.is_stopped:
                    break
                batch = placement.put_batch(fetched.batch)
                args = *shared, placement.put_scalar(np.uint32(number)), batch
                if (shapes := shapes_of(batch)) not in compiled:
                    compiled[shapes] = self._compile(shardings, *args)
                    warn_of_many_shapes(len(compiled))
                if in_flight.add(compiled[shapes](*args), batch.n_rows):
                    yield from _on_host(in_flight.finished())
        finally:
            cursor.release(workers_too=True)
        yield from _on_host(in_flight.drained())

    def _compile(self, shardings: Variables, *args: PyTree) -> Callable[..., PyTree]:
        placement = self._placement

        def on_device(shared: PyTree, rows: Batch, peers: Peers) -> PyTree:
            variables, key, step = shared
            arguments = peers.unannotated(variables), rows, peers.own_key(key), step, peers
            run = functools.partial(self._on_device, *arguments)
            if may_have_large_logits(variables, rows):
                return with_blockwise_logits(run, placement.n_shards)
            return run()

        def eval_step(
            variables: Variables, key: jax.Array, step: jax.Array, number: jax.Array, batch: Batch
        ) -> PyTree:
            shared = placement.gathered(variables, shardings), jax.random.fold_in(key, number), step
            return placement.spread(on_device, shared, batch)

        jitted = jax.jit(eval_step, out_shardings=placement.replicated, keep_unused=True)
        with explained("apply", training=False):
            return placement.compiled(jitted, *args)


def joined(parts: Sequence[PyTree], what: str) -> PyTree:
    """Concatenates the arrays of several batches along their first axis."""

    def join(*arrays: jax.Array) -> PyTree:
        if len(shapes := {array.shape[1:]: array.shape for array in arrays}) > 1:
            first, second, *_ = shapes.values()
            raise ValueError(
                f"{what} cannot join batches with the shapes {first} and {second}: "
                "pad all batches to one length"
            )
        return np.concatenate([np.atleast_1d(array) for array in arrays])

    return jax.tree.map(join, *parts)


def _on_host(done: list[tuple[PyTree, int]]) -> Iterator[tuple[int, PyTree]]:
    return ((n_rows, jax.tree.map(np.asarray, result)) for result, n_rows in done)
