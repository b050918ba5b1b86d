"""One way to open, save and restore every kind of data: lists, Grain, PyTorch, Hugging Face."""

import copy
import importlib
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sized
from contextlib import ExitStack, contextmanager

from flax_extra._internal.json_values import to_json
from flax_extra.data._array_data import ArrayData, noting_array_data, private_view, settings_of
from flax_extra.data._mappings import Split
from flax_extra.data._parts import (
    HuggingFaceStreams,
    all_parts,
    grain_settings,
    is_instance,
    named_parts,
    told_settings,
)
from flax_extra.data._position import Counts, LoaderState
from flax_extra.data._randomness import Randomness
from flax_extra.data._torch import torch_loaders
from flax_extra.typing import Data, PyTree

_SPELLINGS = (("get_state", "set_state"), ("state_dict", "load_state_dict"))
_TENSOR = "$tensor"


class StateRejectedError(ValueError):
    """The data raised when it was given a stored state."""


class Loader:
    """The user's data. It holds no position.

    Attributes:
        kind: The name of the data's class.
        split: What makes `(inputs, targets)` of its batches, unless they are that.
        is_scored: Whether it is read once, for a result in which each row must count once.
        is_in_memory: Whether a batch comes at once, with no threads, workers or files.
        is_array_data: Whether it is an `ArrayData`, whose state counts rows and holds its order.
        is_one_shot: Whether the data is an iterator, which has only one pass.
        is_list: Whether it is a list or a tuple.
        is_torch: Whether it is a `DataLoader`.
        has_lossy_state: Whether it has a state that leaves out some of its order, and is not used.
        torch: The `DataLoader` that it is, or else the first that it wraps.
        array_data: The `ArrayData` that it is, or else the first that it was seen to draw from.
        settings: What it tells of itself; see `Position`.
    """

    def __init__(self, data: Data, *, is_scored: bool, split: Split | None) -> None:
        self.data = private_view(data)
        self.kind = type(data).__name__
        self.split = split
        self.is_scored = is_scored
        self.is_in_memory = type(data) in (list, tuple, ArrayData)
        self.is_array_data = isinstance(data, ArrayData)
        self.is_one_shot = isinstance(data, Iterator)
        self.is_list = type(data) in (list, tuple)
        self._is_grain = type(data).__module__.startswith("grain.")
        self.is_torch = is_instance(data, "torch.utils.data", "DataLoader")

        is_self_contained = self.is_in_memory or self._is_grain
        parts = [] if is_self_contained else all_parts(data)
        self.randomness = Randomness(None if is_self_contained or is_scored else parts)
        self._streams = HuggingFaceStreams(parts)
        self._torch_loaders = torch_loaders(parts)
        self.torch = self._torch_loaders[0] if self._torch_loaders else None
        self.array_data = self.data if isinstance(self.data, ArrayData) else None

        self._epoch_setters = [p.set_epoch for p in named_parts(data) if hasattr(p, "set_epoch")]
        is_state_lacking = any(loader.is_state_lacking for loader in self._torch_loaders)
        has_buffer_outside_state = self._streams.have_buffer and _spelling(data) is not None
        self.has_lossy_state = is_state_lacking or has_buffer_outside_state
        self._is_state_usable = not (is_state_lacking or self._streams.have_buffer)
        self.settings = {} if is_scored else self._told_settings()

    @property
    def keeps_own_state(self) -> bool:
        """Whether the state is on the data itself, and not on its iterators."""
        return self._is_state_usable and _spelling(self.data) is not None

    @property
    def is_elastic(self) -> bool:
        """Whether its state is one for all the processes, however many they are."""
        return self.is_array_data or (self._is_grain and self.kind == "ElasticIterator")

    @property
    def state_counts_batches(self) -> bool:
        """Whether its state would mean another row under another batch size."""
        return self._is_grain or (self.torch is not None and self.torch.state_counts_batches)

    @property
    def state_may_hold_order(self) -> bool:
        """Whether its state may bring the old order back under another seed."""
        return not (self._is_grain or (self.torch is not None and self.torch.is_seeded_by_sampler))

    @property
    def needs_same_start(self) -> bool:
        """Whether its passes are over a fixed set of rows, unlike a source of fresh samples."""
        return "n_batches" in self.settings or self._streams.have_buffer

    @property
    def has_stock_samplers(self) -> bool:
        """Whether it is a `DataLoader` whose order is set by its seed and the random generators."""
        return self.is_torch and self._torch_loaders[0].has_stock_samplers

    def start_of_epoch(self, epoch: int) -> Counts | None:
        """Returns the counts at which an epoch begins, if it can be opened without the others."""
        is_independent = self.is_list or self._is_grain or self.has_stock_samplers
        if not (is_independent and "n_batches" in self.settings):
            return None
        return Counts(epoch, epoch * self.settings["n_batches"])

    def open(self, epoch: int) -> Iterator[PyTree]:
        """Begins a pass."""
        if self.is_in_memory:
            return iter(self.data)
        if epoch == 0 and not self.is_scored:
            for loader in self._torch_loaders:
                loader.start_afresh()
        self._streams.forget_restore()
        self._prepare(epoch)
        with self._beginning():
            return iter(self.data)

    def first_of(self, iterator: Iterator[PyTree], default: object) -> PyTree:
        """As `next`, for the batch at which most loaders draw the order of their pass."""
        with self._beginning():
            raw = next(iterator, default)
        self.randomness.settle()
        return raw

    def has_state(self, iterator: Iterator[PyTree] | None) -> bool:
        return self.keeps_own_state or (self._is_state_usable and _spelling(iterator) is not None)

    def get_state(self, iterator: Iterator[PyTree] | None, counts: Counts) -> LoaderState | None:
        """Returns a copy of the state that can be stored, unless it turns out to be of no use."""
        keeper = self.data if self.keeps_own_state else iterator
        getter, _ = _spelling(keeper) or _SPELLINGS[0]
        if getter == "get_state":
            # A copy, as a loader may hand out the dict that it goes on changing.
            state = copy.deepcopy(getattr(keeper, getter)())
        else:
            state = self._storable(getattr(keeper, getter))
        if self.is_in_memory:
            return LoaderState(state, self.kind, counts)
        if self._streams.may_lose_rows(state):
            self._is_state_usable = False
        if not self._is_state_usable:
            return None
        return LoaderState(state, self.kind, counts, self.randomness.states())

    def restore(self, saved: LoaderState) -> Iterator[PyTree] | None:
        """Returns an iterator that goes on from a state, or `None` if it is of no use."""
        if not self._is_state_usable or self._streams.may_lose_rows(saved.state):
            return None
        iterator = None
        if not self.keeps_own_state:
            iterator = self.open(saved.counts.epoch)
            if not self.has_state(iterator):
                return None
        self._streams.note_restore()
        try:
            if iterator is None:
                self._prepare(saved.counts.epoch)  # Hugging Face ignores another epoch's state.
                _set_state(self.data, saved.state)
                iterator = iter(self.data)
            else:
                _set_state(iterator, saved.state)
        except (AssertionError, LookupError, StopIteration, TypeError, ValueError) as error:
            self.close(iterator)
            for loader in self._torch_loaders:
                loader.forget_state()
            raise StateRejectedError(
                f"this {self.kind} cannot take the state that the run's {saved.kind} stored "
                f"({error!r}): build the data as it was, or pass skip_on_resume=False to start it "
                "from its beginning"
            ) from error
        self.randomness.set_states(saved.generators)
        return iterator

    def is_worth_closing(self, iterator: Iterator[PyTree], *, workers_too: bool) -> bool:
        """Whether `iterator` may hold threads, or workers, and another could take its place."""
        if iterator is self.data:
            return False
        n_workers = getattr(self.data, "num_workers", 0)  # A torch DataLoader's.
        if workers_too and n_workers:
            return True
        return not self.keeps_own_state and self.has_state(iterator)

    def close(self, iterator: Iterator[PyTree] | None) -> None:
        """Ends the threads of an iterator that `open` or `restore` made."""
        if self.is_in_memory or iterator is None or iterator is self.data:
            return
        if hasattr(iterator, "close") and _spelling(iterator):
            iterator.close()

    def _prepare(self, epoch: int) -> None:
        self.randomness.begin(epoch)
        for set_epoch in self._epoch_setters:
            set_epoch(epoch)

    @contextmanager
    def _beginning(self) -> Iterator[None]:
        with ExitStack() as stack, noting_array_data() as noted:
            if self.is_scored:
                for loader in self._torch_loaders:
                    stack.enter_context(loader.without_padding())
                    stack.enter_context(loader.keeping_global_generator())
            yield
        if noted and self.array_data is None:
            self.array_data = noted[0]

    def _storable(self, state_dict: Callable[[], PyTree]) -> PyTree:
        try:
            state = _map_state(_from_tensor, state_dict())
            to_json(state, ("data_state",), {})
        except (NotImplementedError, ValueError) as error:  # PyTorch's states are made for pickle.
            self._is_state_usable = False
            warnings.warn(
                f"the state_dict of {self.kind} cannot be stored ({error}), so a resume will "
                "read the batches already used again, and drop them",
                stacklevel=2,
            )
            return None
        return state

    def _told_settings(self) -> dict[str, PyTree]:
        if isinstance(self.data, ArrayData):
            return settings_of(self.data) | {"n_batches": len(self.data)}
        settings = grain_settings(self.data) if self._is_grain else told_settings(self.data)
        if stream_size := self._streams.size():
            settings["size"] = stream_size
        if shard_seeds := self._streams.shard_seeds():
            settings["shard_seeds"] = shard_seeds
        if self.is_torch:
            settings |= self._torch_loaders[0].settings()
        n_batches = self._n_batches()
        if n_batches and n_batches < sys.maxsize:  # That is Grain's length for endless data.
            settings["n_batches"] = n_batches
        return settings

    def _n_batches(self) -> int | None:
        if self.is_torch:
            return self._torch_loaders[0].n_batches()
        if self.is_one_shot or not isinstance(self.data, Sized):
            return None
        try:
            return len(self.data)
        except (NotImplementedError, TypeError):  # As a wrapper of a stream says that it has none.
            return None


def _spelling(keeper: object) -> tuple[str, str] | None:
    for getter, setter in _SPELLINGS:
        if hasattr(keeper, getter) and hasattr(keeper, setter):
            return getter, setter
    return None


def _set_state(keeper: object, state: PyTree) -> None:
    _, setter = _spelling(keeper) or _SPELLINGS[0]
    # A copy, as a loader may go on changing it, and the checkpoint may be used again.
    own = copy.deepcopy(state) if setter == "set_state" else _map_state(_to_tensor, state)
    getattr(keeper, setter)(own)


def _map_state(convert: Callable[[PyTree], PyTree], state: PyTree) -> PyTree:
    """Copies a state. Unlike `jax.tree.map`, it keeps the order of a dict and takes any keys."""
    if isinstance(state, Mapping) and _TENSOR not in state:
        return {key: _map_state(convert, value) for key, value in state.items()}
    if type(state) in (list, tuple):
        return type(state)(_map_state(convert, item) for item in state)
    return convert(state)


def _from_tensor(leaf: PyTree) -> PyTree:
    if hasattr(leaf, "detach"):
        return {_TENSOR: leaf.detach().cpu().numpy().copy()}
    return copy.deepcopy(leaf)


def _to_tensor(leaf: PyTree) -> PyTree:
    if isinstance(leaf, Mapping):
        return importlib.import_module("torch").tensor(leaf[_TENSOR])
    return copy.deepcopy(leaf)
