"""What the samplers of a PyTorch `DataLoader` tell about its rows. Only the user imports torch."""

import math
import sys
from collections.abc import Iterator, Sized
from contextlib import ExitStack, contextmanager

import jax
import numpy as np

from flax_extra.data._parts import is_instance, named_parts
from flax_extra.typing import PyTree

_MODULE = "torch.utils.data"
_N_PROBED_ROWS = 8


class TorchLoader:
    """A `DataLoader` or a `StatefulDataLoader`."""

    def __init__(self, loader: PyTree) -> None:
        self._loader = loader
        self._is_stream = is_instance(loader.dataset, _MODULE, "IterableDataset")
        self._sampler: PyTree = loader.sampler
        if loader.batch_size is None and loader.batch_sampler is not None:
            self._sampler = getattr(loader.batch_sampler, "sampler", loader.batch_sampler)
        self._is_distributed = is_instance(self._sampler, _MODULE, "DistributedSampler")
        self._is_stateful = hasattr(loader, "state_dict")

    @property
    def is_state_lacking(self) -> bool:
        """Whether its state leaves out an order that a sampler may have drawn at random."""
        if self._is_stream or not self._is_stateful:
            return False
        for part in named_parts(self._loader)[2:]:
            has_position = hasattr(part, "state_dict") or hasattr(part, "set_epoch")
            is_torchs = _package_of(part) == "torch" and not hasattr(part, "generator")
            if not (has_position or is_torchs or _package_of(part) == "torchdata"):
                return True
        return False

    @property
    def state_counts_batches(self) -> bool:
        """Whether torchdata restores it by passing over batches, and not over rows."""
        if not self._is_stateful:
            return False
        if self._is_stream:
            return not hasattr(self._loader.dataset, "state_dict")
        return _package_of(self._loader.batch_sampler) == "torch"

    @property
    def has_stock_samplers(self) -> bool:
        """Whether an epoch's order depends on nothing but its number and the random generators."""
        samplers = self._sampler, self._loader.batch_sampler
        packages = {_package_of(sampler) for sampler in samplers if sampler is not None}
        return not self._is_stream and packages <= {"torch", "torchdata"}

    @property
    def is_seeded_by_sampler(self) -> bool:
        """Whether the order follows from a seed that no state holds."""
        return self._is_distributed

    def settings(self) -> dict[str, PyTree]:
        """Returns the `"size"`, and an `"interleaved"` order that any processes deal out alike."""
        sampler = self._sampler
        if self._is_stream or not isinstance(self._loader.dataset, Sized):
            return {}
        size = len(self._loader.dataset)
        if is_instance(sampler, _MODULE, "SubsetRandomSampler"):
            size = len(sampler)
        settings: dict[str, PyTree] = {"size": size}
        if not self.has_stock_samplers:
            return settings
        if self._is_split_among_processes() and sampler.rank == jax.process_index():
            settings["interleaved"] = [size, int(sampler.seed) if sampler.shuffle else None]
        if is_instance(sampler, _MODULE, "SequentialSampler") and jax.process_count() == 1:
            settings["interleaved"] = [size, None]
        return settings

    def n_batches(self) -> int | None:
        if self._is_stream or not isinstance(self._sampler, Sized):
            return None
        if not isinstance(self._loader.batch_sampler, Sized | None):
            return None
        return len(self._loader)

    def split(self) -> dict[str, PyTree] | None:
        """Returns what a `DistributedSampler` over all the processes deals out, and its rank."""
        if not self._is_split_among_processes():
            return None
        sampler = self._sampler
        seed = int(sampler.seed) if sampler.shuffle else None
        return {"numbers of rows": len(sampler.dataset), "seeds": seed, "rank": int(sampler.rank)}

    def n_rows_shuffled_whole(self) -> int | None:
        """The length of the data set, if each epoch is all of it in a random order."""
        sampler = self._sampler
        is_random = type(sampler).__name__ == "RandomSampler" and self.has_stock_samplers
        if not is_random or sampler.replacement or self._loader.batch_size is None:
            return None
        return len(sampler) if len(sampler) == len(self._loader.dataset) else None

    def probe(self) -> list[PyTree]:
        """Reads a few rows from all over the data set."""
        loader = self._loader
        n_rows = loader.batch_size * math.ceil(_N_PROBED_ROWS / loader.batch_size)
        indices = np.linspace(0, len(loader.dataset) - 1, n_rows, dtype=int)
        # A data set that is meant for workers may keep a file open, which a later fork would share.
        probe = sys.modules[_MODULE].DataLoader(
            loader.dataset,
            loader.batch_size,
            sampler=indices.tolist(),
            collate_fn=loader.collate_fn,
            num_workers=min(loader.num_workers, 1),
            worker_init_fn=loader.worker_init_fn,
            multiprocessing_context=loader.multiprocessing_context,
        )
        with self.keeping_global_generator():
            return list(probe)

    def start_afresh(self) -> None:
        """Drops persistent workers, since a pass that reuses them draws its order differently."""
        if self._loader.persistent_workers:
            self._loader._iterator = None

    def forget_state(self) -> None:
        """A state that failed to load would be tried again by the next pass."""
        if self._is_stateful:
            self._loader.next_iter_state = None

    @contextmanager
    def keeping_global_generator(self) -> Iterator[None]:
        """Every pass draws from it, even without a shuffle, which changes other loaders' orders."""
        with sys.modules["torch"].random.fork_rng(devices=[]):
            yield

    @property
    def has_only_padding(self) -> bool:
        """Whether the data set is too short to give this rank a row of its own."""
        return self._is_padded() and self._sampler.rank >= len(self._sampler.dataset)

    @contextmanager
    def without_padding(self) -> Iterator[None]:
        """Keeps a `DistributedSampler` from repeating rows, in a pass that draws its order now."""
        with ExitStack() as changes:
            if self._is_padded() and not self.has_only_padding:
                sampler = self._sampler
                batch_sampler = self._loader.batch_sampler
                n_rows = len(sampler.dataset)
                n_own_rows = len(range(sampler.rank, n_rows, sampler.num_replicas))
                drops_last = getattr(batch_sampler, "drop_last", False)
                if drops_last and len(sampler) % batch_sampler.batch_size == 0:
                    # The padding filled the last batch, whose other rows still count.
                    changes.enter_context(_setting(batch_sampler, "drop_last", False))
                changes.enter_context(_setting(sampler, "total_size", n_rows))
                changes.enter_context(_setting(sampler, "num_samples", n_own_rows))
            yield

    def _is_padded(self) -> bool:
        if not self._is_distributed:
            return False
        n_repeated: int = self._sampler.total_size - len(self._sampler.dataset)
        return 0 < n_repeated < int(self._sampler.num_replicas)

    def _is_split_among_processes(self) -> bool:
        return self._is_distributed and self._sampler.num_replicas == jax.process_count()


def torch_loaders(parts: list[PyTree]) -> list[TorchLoader]:
    return [TorchLoader(part) for part in parts if is_instance(part, _MODULE, "DataLoader")]


def _package_of(value: object) -> str:
    return type(value).__module__.partition(".")[0]


@contextmanager
def _setting(owner: object, name: str, value: object) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)
