"""One way to open, save and restore every kind of data: lists, Grain, PyTorch, Hugging Face."""

import copy
import importlib
import warnings
from collections.abc import Callable, Iterator, Mapping
from numbers import Integral

from flax_extra._internal.json_values import to_json
from flax_extra.data._array_data import ArrayData, private_view, settings_of
from flax_extra.data._position import LoaderState
from flax_extra.typing import Data, PyTree

_SPELLINGS = (("get_state", "set_state"), ("state_dict", "load_state_dict"))
_TENSOR = "$tensor"
_N_EPOCHS_REMEMBERED = 1000  # A torch generator's state takes 5 KB.


class Loader:
    """The user's data. It holds no position.

    Attributes:
        kind: The name of the data's class.
        is_in_memory: Whether a batch comes at once, with no threads, workers or files.
        is_array_data: Whether it is an `ArrayData`, whose state counts rows and holds its order.
        is_one_shot: Whether the data is an iterator, which has only one pass.
        is_grain: Whether it is Grain's, whose passes are all alike and whose state counts batches.
        n_batches: The length of a list or a tuple, and otherwise 0.
        settings: The `"batch_size"` and the `"seed"`, where the data tells them.
    """

    def __init__(self, data: Data) -> None:
        self._data = private_view(data)
        self.kind = type(data).__name__
        self.is_in_memory = type(data) in (list, tuple, ArrayData)
        self.is_array_data = isinstance(data, ArrayData)
        self.is_one_shot = isinstance(data, Iterator)
        self.is_grain = type(data).__module__.startswith("grain.")
        self.n_batches = len(data) if isinstance(data, list | tuple) and self.is_in_memory else 0
        parts = _parts(data)
        self._epoch_setters = [part.set_epoch for part in parts if hasattr(part, "set_epoch")]
        generators = [getattr(part, "generator", None) for part in parts]
        self._generators: list[PyTree] = [g for g in generators if hasattr(g, "initial_seed")]
        self._generator_states: dict[int, list[PyTree]] = {}
        self._is_state_usable = True
        self.settings = _grain_settings(data) if self.is_grain else _settings(data)

    @property
    def keeps_own_state(self) -> bool:
        """Whether the state is on the data itself, and not on its iterators."""
        return self._is_state_usable and _spelling(self._data) is not None

    def open(self, epoch: int) -> Iterator[PyTree]:
        """Begins a pass."""
        for set_epoch in self._epoch_setters:
            set_epoch(epoch)
        if self._generators:
            self._repeat_shuffle(epoch)
        return iter(self._data)

    def has_state(self, iterator: Iterator[PyTree] | None) -> bool:
        return self.keeps_own_state or (self._is_state_usable and _spelling(iterator) is not None)

    def get_state(self, iterator: Iterator[PyTree] | None) -> PyTree:
        """Returns a copy of the state that can be stored. Check `has_state` before and after."""
        keeper = self._data if self.keeps_own_state else iterator
        getter, _ = _spelling(keeper) or _SPELLINGS[0]
        if getter == "get_state":
            # A copy, as a loader may hand out the dict that it goes on changing.
            return copy.deepcopy(getattr(keeper, getter)())
        try:
            state = _map_state(_from_tensor, getattr(keeper, getter)())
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

    def restore(self, saved: LoaderState) -> Iterator[PyTree] | None:
        """Returns an iterator that goes on from a state, or `None` if the data cannot take it."""
        try:
            return self._restore(saved.state, saved.counts.epoch)
        except (LookupError, TypeError, ValueError, AssertionError) as error:
            if saved.kind == self.kind:
                raise
            warnings.warn(
                f"the stored position is of {saved.kind}, and {self.kind} cannot take it "
                f"({error!r}): treating the data as one without a state",
                stacklevel=2,
            )
            return None

    def _restore(self, state: PyTree, epoch: int) -> Iterator[PyTree] | None:
        if self.keeps_own_state:
            for set_epoch in self._epoch_setters:  # Hugging Face ignores another epoch's state.
                set_epoch(epoch)
            _set_state(self._data, state)
            return iter(self._data)
        iterator = self.open(epoch)
        if not self.has_state(iterator):
            return None
        try:
            _set_state(iterator, state)
        except Exception:
            self.close(iterator)
            raise
        return iterator

    def is_worth_closing(self, iterator: Iterator[PyTree], *, workers_too: bool) -> bool:
        """Whether `iterator` may hold threads, or workers, and another could take its place."""
        if iterator is self._data:
            return False
        n_workers = getattr(self._data, "num_workers", 0)  # A torch DataLoader's.
        if workers_too and n_workers:
            return True
        return not self.keeps_own_state and self.has_state(iterator)

    def close(self, iterator: Iterator[PyTree] | None) -> None:
        """Ends the threads of an iterator that `open` or `restore` made."""
        if self.is_in_memory or iterator is None or iterator is self._data:
            return
        if hasattr(iterator, "close") and _spelling(iterator):
            iterator.close()

    def _repeat_shuffle(self, epoch: int) -> None:
        """Gives an epoch that is opened again the order that torch drew for it before."""
        if epoch in self._generator_states:
            for generator, state in zip(
                self._generators, self._generator_states[epoch], strict=True
            ):
                generator.set_state(state)
        else:
            self._generator_states[epoch] = [g.get_state() for g in self._generators]
            self._generator_states.pop(epoch - _N_EPOCHS_REMEMBERED, None)


def _parts(data: object) -> list[PyTree]:
    """The objects on which a PyTorch loader may have its `set_epoch`, each once."""
    batch_sampler = getattr(data, "batch_sampler", None)
    parts = [data, getattr(data, "dataset", None), getattr(data, "sampler", None), batch_sampler]
    parts.append(getattr(batch_sampler, "sampler", None))
    return list({id(part): part for part in parts if part is not None}.values())


def _settings(data: object) -> dict[str, PyTree]:
    if isinstance(data, ArrayData):
        return settings_of(data)
    parts = _parts(data)
    seeds = [getattr(part, "seed", None) for part in parts]
    generator: PyTree = getattr(data, "generator", None)
    if hasattr(generator, "initial_seed"):
        seeds.append(generator.initial_seed())
    loaders = data, getattr(data, "batch_sampler", None)
    return _whole_numbers([getattr(part, "batch_size", None) for part in loaders], seeds)


def _grain_settings(data: object) -> dict[str, PyTree]:
    """Grain's state holds neither setting, and it has no public name for them."""
    stages = [data, getattr(data, "_sampler", None), *getattr(data, "_operations", ())]
    for stage in stages:
        stages.extend(getattr(stage, "_parents", ()))
    sizes = [getattr(s, "_batch_size", getattr(s, "batch_size", None)) for s in stages]
    return _whole_numbers(sizes, [getattr(stage, "_seed", None) for stage in stages])


def _whole_numbers(sizes: list[PyTree], seeds: list[PyTree]) -> dict[str, PyTree]:
    sizes, seeds = ([int(x) for x in found if isinstance(x, Integral)] for found in (sizes, seeds))
    settings: dict[str, PyTree] = {"batch_size": sizes[0]} if sizes else {}
    if seeds:
        settings["seed"] = seeds[0] if len(seeds) == 1 else seeds
    return settings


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
