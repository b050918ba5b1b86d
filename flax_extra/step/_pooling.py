"""Plans how the losses and metrics of the parts of a batch, or of a set, give the whole's."""

import math
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax.errors import FlaxError

from flax_extra._internal.batch import Batch, row_arrays
from flax_extra._internal.whole_set import is_per_batch
from flax_extra.step._dependence import TraceMismatchError
from flax_extra.step._formula import Formula
from flax_extra.step._objective import is_objective
from flax_extra.step._row_kinds import Rows
from flax_extra.step._scores import Mean
from flax_extra.step._scoring import Scoring
from flax_extra.step._separability import Law, ResultKey, Results, Separation
from flax_extra.typing import Metric, PyTree

T = TypeVar("T")
Scored = tuple[Scoring, dict[str, Mean]]
MEAN, WEIGHT, OUTPUT = "mean", "weight", "output"

# What code that is written for one size of batch raises at another.
_SHAPE_ERRORS = (TypeError, ValueError, IndexError, AssertionError, FlaxError)


class Piece(NamedTuple):
    """What a part gives toward the results that it cannot compute alone."""

    statistics: list[PyTree]
    outputs: PyTree


class Probe:
    """Traces losses and metrics at two sizes of a batch, once for each choice of them.

    Args:
        score: Calls some of the functions, as `score(weights, batch, functions)`.
        functions: The losses and metrics, by name.
        weights: The arrays that training changes.
        batch: A batch of the size to start from.

    Attributes:
        sources: For each result so far, the name of the function that gave it.
        untraceable: The choices of functions that fail on `batch` itself.
        fixed_size: Those that fail only on a larger batch.
    """

    def __init__(
        self,
        score: Callable[[PyTree, Batch, Mapping[str, Metric]], Scored],
        functions: Mapping[str, Metric],
        weights: PyTree,
        batch: Batch,
    ) -> None:
        self._score = score
        self._weights = weights
        self._batch = batch
        self._separations: dict[tuple[tuple[str, ...], bool], Separation | None] = {}
        self.functions = functions
        self.sources: dict[str, str] = {}
        self.fixed_size: set[tuple[str, ...]] = set()
        self.untraceable: set[tuple[str, ...]] = set()

    def separation(self, names: Iterable[str], *, with_outputs: bool = False) -> Separation | None:
        """What the traces show, or `None` if they fail or differ."""
        chosen = tuple(names)
        n_traces = 0

        def results(weights: PyTree, batch: Batch) -> Results:
            nonlocal n_traces
            scoring, named = self._score(weights, batch, {n: self.functions[n] for n in chosen})
            self.sources |= scoring.sources
            found = _flat(named, scoring.outputs if with_outputs else ())
            n_traces += 1
            return found

        if (chosen, with_outputs) not in self._separations:
            try:
                separation = Separation(results, self._weights, self._batch)
            except TraceMismatchError:
                separation = None
            except _SHAPE_ERRORS:  # A real fault shows again when the functions are run.
                separation = None
                (self.fixed_size if n_traces else self.untraceable).add(chosen)
            self._separations[chosen, with_outputs] = separation
        return self._separations[chosen, with_outputs]


@dataclass
class Pooling:
    """The plan. A result that it does not name is the mean of the parts', by rows or by weight.

    Attributes:
        sums: The results that are added.
        formula: Gives the results that are functions of sums.
        on_outputs: The plain functions that must see all the outputs at once, each with the cause.
        inseparable: The results that cannot be had from parts, each with the cause.
        separation: What is known of the model's outputs.
    """

    sums: set[str] = field(default_factory=set)
    formula: Formula | None = None
    on_outputs: dict[str, str] = field(default_factory=dict)
    inseparable: dict[str, str] = field(default_factory=dict)
    separation: Separation | None = None

    @property
    def needs_pieces(self) -> bool:
        return bool(self.formula or self.on_outputs)

    @property
    def names(self) -> set[str]:
        """The functions and results that are no plain means."""
        by_formula = [name for _, name in self.formula.keys] if self.formula else []
        return {*self.sums, *by_formula, *self.on_outputs}

    @property
    def outline(self) -> object:
        """What must be equal for the pieces of two plans to be combined."""
        return self.sums, self.formula and self.formula.outline, self.on_outputs.keys()

    def has_formula_for(self, name: str) -> bool:
        return self.formula is not None and (MEAN, name) in self.formula.keys

    def measure(self, score: Callable[[], tuple[Scored, T]]) -> tuple[Mapping[str, Mean], Piece, T]:
        """Runs `score` on a part. Returns the part's own results, its piece, and the rest."""

        def run() -> tuple[Results, tuple[Mapping[str, Mean], PyTree, T]]:
            (scoring, named), rest = score()
            outputs = jax.tree.map(jnp.asarray, scoring.outputs) if self.on_outputs else ()
            # Unlike a dict, it keeps its order through JAX's transformations.
            own = OrderedDict(item for item in named.items() if not self.has_formula_for(item[0]))
            return _flat(named, outputs), (own, outputs, rest)

        statistics, (own, outputs, rest) = (
            self.formula.measure(run) if self.formula else ([], run()[1])
        )
        return own, Piece(statistics, outputs), rest

    def data_statistics(self, score: Callable[[], Scored]) -> list[PyTree]:
        """The statistics of a part that need no weights, and `None` for each of the others."""

        def run() -> tuple[Results, None]:
            scoring, named = score()
            return _flat(named, scoring.outputs if self.on_outputs else ()), None

        return self.formula.measure(run, only_data=True)[0] if self.formula else []

    def whole_outputs(
        self, stacks: Sequence[PyTree], n_rows: Sequence[int], by_formula: Results
    ) -> PyTree:
        """Joins the model's outputs. Each stack holds, along axis 0, parts that have `n_rows` each.

        It takes NumPy's arrays or JAX's.
        """
        leaves = []
        for index, arrays in enumerate(zip(*map(jax.tree.leaves, stacks), strict=True)):
            key = _output_key(index)
            is_known = key in by_formula
            leaves.append(by_formula[key] if is_known else self._whole_output(key, arrays, n_rows))
        return jax.tree.unflatten(jax.tree.structure(stacks[0]), leaves)

    def _whole_output(
        self, key: ResultKey, stacks: Sequence[PyTree], n_rows: Sequence[int]
    ) -> PyTree:
        concatenate = np.concatenate if isinstance(stacks[0], np.ndarray) else jnp.concatenate
        axis = n_sweeps = None
        if self.separation is None:
            law = Law.MEAN
            if all(s.shape[1:2] == (n,) for s, n in zip(stacks, n_rows, strict=True)):
                axis = 0
        else:
            law = self.separation.law(key)
            value = self.separation.results[key]
            if isinstance(kind := self.separation.kinds[value], Rows):
                axis = value.row_axis
                n_sweeps = kind.n_sweeps
        if axis is not None:
            joined = concatenate([_side_by_side(s, axis, n_sweeps or 1) for s in stacks], axis + 1)
            return joined.reshape(*joined.shape[:axis], -1, *joined.shape[axis + 2 :])
        if law is Law.SUM:
            return sum(stack.sum(0) for stack in stacks)
        if not jnp.issubdtype(stacks[0].dtype, jnp.inexact):
            return stacks[0][0]
        total = sum(len(stack) * n for stack, n in zip(stacks, n_rows, strict=True))
        return sum(stack.sum(0) * (n / total) for stack, n in zip(stacks, n_rows, strict=True))


def means_in(results: Results) -> dict[str, Mean]:
    """The losses and metrics among a formula's results."""
    names = [name for role, name in results if role == MEAN]
    return {name: Mean(results[MEAN, name], results.get((WEIGHT, name))) for name in names}


class Planner:
    """Chooses the cheapest exact way to each result.

    Args:
        probe: Traces the functions.
        is_evaluation: Whether the parts are the batches of a set whose size is not yet known.
        has_one_batch: Whether the parts are only the devices' shares of one batch, or of each.
    """

    def __init__(self, probe: Probe, *, is_evaluation: bool, has_one_batch: bool) -> None:
        self._probe = probe
        self._is_evaluation = is_evaluation
        self._has_one_batch = has_one_batch

    def plan(self, batch: Batch, *, on_outputs: Iterable[str] = ()) -> Pooling:
        functions = self._probe.functions
        if not row_arrays(batch) or all(map(is_per_batch, functions.values())):
            return Pooling()
        pooling = Pooling(on_outputs=dict.fromkeys(on_outputs, "the size of the batch"))
        names = [name for name in functions if name not in pooling.on_outputs]
        if self._probe.separation(names, with_outputs=bool(pooling.on_outputs)) is None:
            names = [name for name in names if self._traces_alone(name, pooling)]
        while True:
            separation = self._probe.separation(names, with_outputs=bool(pooling.on_outputs))
            if separation is None:
                return pooling
            planned = self._planned(separation, pooling)
            if planned.on_outputs == pooling.on_outputs:
                return planned
            pooling.on_outputs = planned.on_outputs
            names = [name for name in names if name not in pooling.on_outputs]

    def _traces_alone(self, name: str, pooling: Pooling) -> bool:
        """Whether a function can be analysed. If not, this settles what is done with it."""
        if self._probe.separation([name]) is not None:
            return True
        function = self._probe.functions[name]
        # What cannot be run on the whole has no value there to be equal to.
        has_no_whole = (name,) in self._probe.untraceable
        if self._is_evaluation:
            has_no_whole |= (name,) in self._probe.fixed_size
        if not (has_no_whole or is_per_batch(function)):
            causes = pooling.inseparable if is_objective(function) else pooling.on_outputs
            causes[name] = "code that depends on the size of the batch"
        return False

    def _planned(self, separation: Separation, settled: Pooling) -> Pooling:
        pooling = Pooling(set(), None, dict(settled.on_outputs), dict(settled.inseparable))
        pooling.separation = separation
        by_formula: list[ResultKey] = []
        for role, name in separation.results:
            if role == WEIGHT:
                continue
            source = self._probe.sources.get(name) if role == MEAN else None
            function = self._probe.functions.get(source or "")
            if function is not None and is_per_batch(function):
                continue
            keys = [(role, name)]
            if (WEIGHT, name) in separation.results and role == MEAN:
                keys.append((WEIGHT, name))
            law = self._law(separation, keys)
            if law is Law.SUM and role == MEAN:
                pooling.sums.add(name)
            elif law is Law.FORMULA:
                by_formula += keys
            elif law is Law.UNKNOWN:
                unknown = [key for key in keys if separation.law(key) is Law.UNKNOWN]
                cause = separation.cause([*unknown, *keys][0])
                is_plain = function is not None and not is_objective(function)
                if source and is_plain and source not in settled.on_outputs:
                    pooling.on_outputs[source] = cause
                else:
                    pooling.inseparable[name if role == MEAN else f"output {int(name)}"] = cause
        pooling.formula = Formula(separation, by_formula) if by_formula else None
        return pooling

    def _law(self, separation: Separation, keys: list[ResultKey]) -> Law:
        """The law of a result, or of a result with its weight."""
        laws = [separation.law(key) for key in keys]
        law = laws[0]
        if len(keys) == 2:
            is_declared = self._is_evaluation and law is Law.MEAN
            if is_declared or separation.is_weighted_mean(*keys):
                return Law.MEAN
            law = Law.UNKNOWN if Law.UNKNOWN in laws else Law.FORMULA
        if law in (Law.MEAN, Law.ROWS):
            return law
        if any(map(separation.combines_devices, keys)):
            return Law.MEAN if self._has_one_batch else Law.UNKNOWN
        if not self._is_evaluation:
            return law
        if keys[0][0] == MEAN and not separation.reads_examples(keys[0]):
            return Law.MEAN  # Such as the size of a batch.
        is_unfit = law is Law.FORMULA and not Formula(separation, keys).fits_any_size
        return Law.UNKNOWN if is_unfit else law


def _flat(named: Mapping[str, Mean], outputs: PyTree) -> Results:
    results = {(MEAN, name): mean.value for name, mean in named.items()}
    for name, mean in named.items():
        if mean.weight is not None:
            results[WEIGHT, name] = mean.weight
    for index, leaf in enumerate(jax.tree.leaves(outputs)):
        results[_output_key(index)] = jnp.asarray(leaf)
    return results


def _output_key(index: int) -> ResultKey:
    return OUTPUT, str(index)


def _side_by_side(stack: PyTree, axis: int, n_sweeps: int) -> PyTree:
    """Turns `[parts, ..., sweeps * rows, ...]` into `[..., sweeps, parts * rows, ...]`."""
    n_parts, *shape = stack.shape
    before = shape[:axis]
    after = shape[axis + 1 :]
    in_sweeps = stack.reshape(n_parts, math.prod(before) * n_sweeps, -1).swapaxes(0, 1)
    return in_sweeps.reshape(*before, n_sweeps, -1, *after)
