"""Drives a cursor as the loop does, with no model. Each row's input is its own number."""

import jax
import numpy as np

from flax_extra._internal.json_values import decode, encode
from flax_extra.data import Cursor
from flax_extra.state import Checkpoint

IDS = np.arange(12, dtype=np.float32)
ROWS = [(row, row) for row in IDS]


def cut(batch_size, ids=IDS):
    return [(ids[i : i + batch_size],) * 2 for i in range(0, len(ids), batch_size)]


class AllDevices:
    def __init__(self, mesh=None):
        self.mesh = mesh or jax.sharding.Mesh(np.array(jax.devices()), "batch")

    def divides(self, n_rows):
        return n_rows % self.mesh.shape["batch"] == 0

    def by_rows(self):
        return jax.NamedSharding(self.mesh, jax.P("batch"))


class Stop:
    requested = was_agreed = False

    @property
    def agreed(self):
        return self.requested if jax.process_count() == 1 else self.was_agreed

    def agree(self):
        self.was_agreed = True


class Run:
    def __init__(self, data, stored=None, *, skip=True, placement=None, **options):
        self.notices, self.stop, self.step, self.n_waits = [], Stop(), 0, 0
        self.cursor = Cursor(
            data,
            placement or AllDevices(),
            wait_for_devices=self._wait,
            stop=self.stop,
            may_start_over=not skip,
            announce=self.notices.append,
            **options,
        )
        if stored is not None:
            self.seek(stored, skip=skip)
        self.cursor.sample(self.step + 1)
        self.cursor.pass_over_used()

    @property
    def said(self):
        return " ".join(self.notices)

    def seek(self, checkpoint, *, skip=True):
        self.cursor.seek(checkpoint, skip=skip)
        self.step = checkpoint.step

    def fetch(self, *, may_restart=True):
        fetched = self.cursor.take(self.step + 1, may_restart=may_restart)
        self.step += fetched is not None
        return fetched

    def take(self, n_batches):
        """Returns each batch's epoch and rows."""
        self.cursor.allow_reading_to(self.step + n_batches)
        fetched = [self.fetch() for _ in range(n_batches)]
        return [(epoch, to_list(batch.inputs[0])) for batch, epoch in fetched]

    def rows(self, n_batches):
        return [row for _, rows in self.take(n_batches) for row in rows]

    def rest_of_pass(self):
        """Returns the rows up to the end of the pass."""
        self.cursor.allow_reading_to(self.step + 99)
        batches = iter(lambda: self.fetch(may_restart=False), None)
        return [row for batch, _ in batches for row in to_list(batch.inputs[0])]

    def checkpoint(self, *, look_ahead=True):
        if look_ahead:
            self.cursor.has_more(self.step + 1, may_restart=True)
        return Checkpoint(self.step, data_state=decode(encode(self.cursor.data_state())))

    def _wait(self):
        self.n_waits += 1


def to_list(array):
    if isinstance(array, jax.Array) and not array.is_fully_addressable:
        array = jax.jit(lambda x: x, out_shardings=array.sharding.update(spec=jax.P()))(array)
    return np.asarray(array).astype(int).tolist()
