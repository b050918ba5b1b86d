"""Records the random generators that order a pass, so that another process can repeat it."""

import random
import sys
from collections.abc import Mapping
from typing import TypeAlias

import numpy as np

from flax_extra._internal.json_values import encode
from flax_extra.data._parts import is_instance
from flax_extra.typing import PyTree

GeneratorStates: TypeAlias = Mapping[str, PyTree]
"""The state of each generator, by a name that is the same in every run of a script."""


class Randomness:
    """A loader's own generators, and the global ones that it draws from as a pass begins.

    It only watches a pass that is new, so a run draws what a plain `for` loop would.
    """

    def __init__(self, parts: list[PyTree] | None) -> None:
        self._is_watching = parts is not None
        self._own = _generators_of(parts or [])
        self._starts: dict[int, GeneratorStates] = {}
        self._unsettled: int | None = None  # The epoch that has yet to show which globals it uses.
        self._used = set(self._own)

    def begin(self, epoch: int) -> None:
        """Gives the generators the states that this epoch began with, or notes them."""
        if not self._is_watching:
            return
        self._unsettled = None
        if epoch in self._starts:
            self.set_states(self._starts[epoch])
        else:
            self._starts[epoch] = {name: _state_of(g) for name, g in self._generators().items()}
            self._unsettled = epoch
        if epoch > 2:
            self._starts.pop(epoch - 2, None)

    def settle(self) -> None:
        """After a pass's first batch, forgets the global generators that it has left alone."""
        epoch = self._unsettled
        if epoch is None:
            return
        self._unsettled = None
        generators = self._generators()
        start = self._starts[epoch]
        for name in start.keys() - self._used:
            if encode(_state_of(generators[name])) != encode(start[name]):
                self._used.add(name)
        self._starts[epoch] = {name: state for name, state in start.items() if name in self._used}

    def can_repeat(self, epoch: int) -> bool:
        """Whether the epoch can be opened again without going through the earlier ones."""
        return not self._used or epoch in self._starts

    def starts(self, epoch: int) -> dict[int, GeneratorStates]:
        """Returns what the first epoch and this one began with."""
        settled = [number for number in (0, epoch) if number != self._unsettled]
        return {number: self._starts[number] for number in settled if self._starts.get(number)}

    def remember(self, starts: Mapping[int, GeneratorStates]) -> bool:
        """Takes over another run's `starts`, and tells whether they contradict this one's."""
        if not self._is_watching:
            return False
        known = starts.keys() & self._starts.keys()
        differs = any(encode(starts[epoch]) != encode(self._starts[epoch]) for epoch in known)
        if differs:
            self._starts.clear()
            self._unsettled = None
        self._starts.update(starts)
        self._used.update(*starts.values())
        return differs

    def states(self) -> GeneratorStates:
        generators = self._generators()
        return {name: _state_of(g) for name, g in generators.items() if name in self._used}

    def set_states(self, states: GeneratorStates) -> None:
        for name, generator in self._generators().items():
            if name in states:
                _set_state(generator, states[name])

    def _generators(self) -> dict[str, PyTree]:
        if not self._is_watching:
            return {}
        generators = self._own | {"python": random, "numpy": np.random}
        if "torch" in sys.modules:
            generators["torch"] = sys.modules["torch"].default_generator
        return generators


def _generators_of(parts: list[PyTree]) -> dict[str, PyTree]:
    found: dict[int, PyTree] = {}
    for part in parts:
        for value in getattr(part, "__dict__", {}).values():
            is_numpys = isinstance(value, np.random.Generator | np.random.RandomState)
            if (
                is_numpys
                or type(value) is random.Random
                or is_instance(value, "torch", "Generator")
            ):
                found[id(value)] = value
    return {f"{_kind_of(g)} {index}": g for index, g in enumerate(found.values())}


def _kind_of(generator: PyTree) -> str:
    """A state fits only a generator of the same kind."""
    return type(getattr(generator, "bit_generator", generator)).__name__


def _state_of(generator: PyTree) -> PyTree:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if generator is np.random or isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    if generator is random or isinstance(generator, random.Random):
        version, words, next_normal = generator.getstate()
        return version, np.array(words, np.uint32), next_normal
    return generator.get_state().numpy()


def _set_state(generator: PyTree, state: PyTree) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif generator is np.random or isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    elif generator is random or isinstance(generator, random.Random):
        version, words, next_normal = state
        generator.setstate((version, tuple(words.tolist()), next_normal))
    else:
        generator.set_state(sys.modules["torch"].tensor(state))
