"""Looks inside a loader, for the samplers, streams and settings that decide its order."""

import copy
import inspect
import sys
from collections.abc import Iterable, Iterator, Mapping, Sized
from numbers import Integral

from flax_extra.typing import PyTree

_MOST_PARTS = 1000
_LONGEST_LIST_OF_PARTS = 64


def is_instance(value: object, module: str, name: str) -> bool:
    """As `isinstance`, for a class of a package that only the user imports."""
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and isinstance(value, kind)


def named_parts(data: object) -> list[PyTree]:
    """The data, and what a PyTorch loader would call its data set and its samplers, each once."""
    batch_sampler = getattr(data, "batch_sampler", None)
    parts = [data, getattr(data, "dataset", None), getattr(data, "sampler", None), batch_sampler]
    parts.append(getattr(batch_sampler, "sampler", None))
    return list({id(part): part for part in parts if part is not None}.values())


def all_parts(data: object) -> list[PyTree]:
    """The data, and the iterable objects that it holds under any name and at any depth."""
    parts = named_parts(data)
    seen = set(map(id, parts))
    for part in parts:
        for value in _held_by(part):
            is_part = isinstance(value, Iterable) and not isinstance(value, Iterator | type)
            if is_part and hasattr(value, "__dict__") and id(value) not in seen:
                seen.add(id(value))
                parts.append(value)
        if len(parts) > _MOST_PARTS:
            break
    return parts


def told_settings(data: object) -> dict[str, PyTree]:
    """Returns the `"batch_size"` and the `"seed"` of a loader that has such attributes."""
    seeds = [getattr(part, "seed", None) for part in named_parts(data)]
    generator: PyTree = getattr(data, "generator", None)
    if hasattr(generator, "initial_seed"):
        seeds.append(generator.initial_seed())
    loaders = data, getattr(data, "batch_sampler", None)
    return _whole_numbers([getattr(part, "batch_size", None) for part in loaders], seeds)


def grain_settings(data: object) -> dict[str, PyTree]:
    """Grain's state holds none of the settings, and it has no public name for them."""
    stages = [data, getattr(data, "_sampler", None), *getattr(data, "_operations", ())]
    for stage in stages:
        stages.extend(getattr(stage, "_parents", ()))
    sizes = [getattr(s, "_batch_size", getattr(s, "batch_size", None)) for s in stages]
    settings = _whole_numbers(sizes, [getattr(stage, "_seed", None) for stage in stages])
    if size := _grain_size(data):
        settings["size"] = size
    return settings


class HuggingFaceStreams:
    """The Hugging Face streams among a loader's parts."""

    def __init__(self, parts: list[PyTree]) -> None:
        self._streams = [part for part in parts if is_instance(part, "datasets", "IterableDataset")]
        self._stages = [part for part in parts if type(part).__module__.startswith("datasets.")]
        self._was_restored = False
        self.have_buffer = any(getattr(stage, "buffer_size", 1) > 1 for stage in self._stages)

    def size(self) -> int:
        """The rows of the shards that are in memory, plus the number of the others."""
        return sum(getattr(shard, "num_rows", 1) for own in self._shard_lists() for shard in own)

    def shard_seeds(self) -> list[int]:
        """A number for the seed of each shuffle, if there are shards for it to have reordered."""
        if all(len(shards) < 2 for shards in self._shard_lists()):
            return []
        buffers = [stage for stage in self._stages if hasattr(stage, "buffer_size")]
        generators = [stage.generator for stage in buffers if hasattr(stage, "generator")]
        return [int(copy.deepcopy(generator).integers(2**31)) for generator in generators]

    def may_lose_rows(self, state: PyTree) -> bool:
        """Whether `state` is a stream's that may have a shuffle buffer, which it leaves out."""
        return not self._streams and _has_key(state, "examples_iterable")

    def note_restore(self) -> None:
        self._was_restored = True

    def forget_restore(self) -> None:
        """A stream would otherwise begin every pass of that epoch at the state it was given."""
        if self._was_restored:
            self._was_restored = False
            for stream in self._streams:
                stream.load_state_dict(None)

    def _shard_lists(self) -> list[list[PyTree]]:
        values = [v for stage in self._stages for v in getattr(stage, "kwargs", {}).values()]
        return [value for value in values if isinstance(value, list)]


def _held_by(part: object) -> Iterator[object]:
    for value in list(getattr(part, "__dict__", {}).values()):
        if inspect.ismethod(value):
            yield value.__self__
        elif type(value) in (list, tuple) and len(value) <= _LONGEST_LIST_OF_PARTS:
            yield from value
        else:
            yield value


def _grain_size(stage: object) -> int:
    """The records in the sources of a pipeline, of an iterator over one, or of a loader."""
    parents = list(getattr(stage, "_parents", ()))
    for name in "_map_parent", "_ds", "_data_source":
        if hasattr(stage, name):
            parents.append(getattr(stage, name))
    if not parents and isinstance(stage, Sized):
        return len(stage)
    return sum(map(_grain_size, parents))


def _whole_numbers(sizes: list[PyTree], seeds: list[PyTree]) -> dict[str, PyTree]:
    sizes = [int(size) for size in sizes if isinstance(size, Integral)]
    seeds = [int(seed) for seed in seeds if isinstance(seed, Integral)]
    settings: dict[str, PyTree] = {"batch_size": sizes[0]} if sizes else {}
    if seeds:
        settings["seed"] = seeds[0] if len(seeds) == 1 else seeds
    return settings


def _has_key(state: PyTree, key: str) -> bool:
    if not isinstance(state, Mapping):
        return False
    return key in state or any(_has_key(value, key) for value in state.values())
