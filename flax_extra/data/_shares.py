"""Joins the shares that several processes feed into one batch."""

import zlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from flax_extra._internal.batch import Batch
from flax_extra._internal.processes import StopRequest, gather_numbers, gather_rows
from flax_extra.data._convert import as_batch
from flax_extra.sharding import Placement

_END = object()


class BatchReader:
    """Reads batches, and keeps the processes in step while it does.

    Each read is the one meeting of the processes in a step, so it also carries the stop request.
    """

    def __init__(
        self, placement: Placement, wait_for_devices: Callable[[], None], stop: StopRequest | None
    ) -> None:
        self._placement, self._wait_for_devices, self._stop = placement, wait_for_devices, stop
        self._alone = jax.process_count() == 1
        self._last_share: Batch | None = None
        self.had_share = False  # Whether this process's own iterator gave to the last batch.

    def read(self, iterator: Iterator[Any], number: int) -> Batch | None:
        """Returns the next whole batch, or `None` once every process has run out."""
        raw = next(iterator, _END)
        self.had_share = raw is not _END
        batch = as_batch(raw, number) if self.had_share else None
        if not self._alone:
            batch = self._join(batch, number)
        if batch is not None and not batch.n_rows:
            raise ValueError(f"batch {number} is empty: its arrays have 0 rows; leave it out")
        return batch

    def _join(self, share: Batch | None, number: int) -> Batch | None:
        if share is not None:
            self._last_share = jax.tree.map(np.asarray, share)
        elif self._last_share is not None:
            self._last_share = self._last_share.map_rows(lambda rows: rows[:0])
        local = self._last_share
        n_rows = 0 if local is None else local.n_rows
        # Two programs with collectives can start in either order, and then deadlock on CPUs.
        self._wait_for_devices()
        has_share, lengths, forms, stops = gather_numbers(
            share is not None, n_rows, _form(local), bool(self._stop and self._stop.requested)
        ).T
        if self._stop and stops.any():
            self._stop.agree()
        if not has_share.any():
            return None
        if local is None or len(set(forms)) > 1:
            raise ValueError(
                f"batch {number}: the processes' shares differ in more than their rows: give all "
                "the same arrays, dtypes and padding, and at least one batch each"
            )
        return self._assemble(local, lengths)

    def _assemble(self, local: Batch, lengths: Any) -> Batch:
        total = int(lengths.sum())
        if not total:
            return local
        if len(set(lengths)) > 1 or not self._placement.divides(total):
            return local.map_rows(lambda rows: np.concatenate(gather_rows(rows, lengths)))
        sharding = self._placement.by_rows()
        return local.map_rows(lambda rows: jax.make_array_from_process_local_data(sharding, rows))


def _form(batch: Batch | None) -> int:
    """A fingerprint of all that the processes' shares must have in common."""
    leaves = [
        (leaf.shape[1:] if leaf.ndim else leaf.item(), str(leaf.dtype))
        for leaf in jax.tree.leaves(batch)
    ]
    return zlib.crc32(repr(leaves).encode()) >> 1
