"""Chooses the cheapest exact way to each loss and metric."""

from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from flax_extra._internal.batch import Batch, row_arrays
from flax_extra._internal.whole_set import is_per_batch
from flax_extra.step._dependence import TraceMismatchError
from flax_extra.step._objective import is_objective
from flax_extra.step._pooling._analysis import (
    MEAN,
    OUTPUT,
    SIZE,
    WEIGHT,
    Analysis,
    Found,
    Key,
    NoWholeError,
    Results,
)
from flax_extra.step._pooling._formula import Formula
from flax_extra.step._scores import Mean
from flax_extra.step._scoring import Scoring
from flax_extra.typing import Metric, PyTree

T = TypeVar("T")
Scored = tuple[Scoring, dict[str, Mean]]

SOWN = "the sown losses"
"""The name of a result that stays with the parts, even if its function moves to all the outputs."""
_COLLECTIVE = "a collective"


@dataclass
class Pooling:
    """The plan. A result that it does not name is the mean of the parts', by rows or by weight.

    Attributes:
        formula: Gives the results that are functions of sums, and the outputs for `on_outputs`.
        on_outputs: The plain functions that must see all the outputs at once, each with the cause.
        inseparable: The results that cannot be had from parts, each with the cause.
        proven: The results that are known to be the whole's. Others are averaged on trust.
    """

    formula: Formula | None = None
    on_outputs: dict[str, str] = field(default_factory=dict)
    inseparable: dict[str, str] = field(default_factory=dict)
    proven: set[str] = field(default_factory=set)

    @property
    def pooled(self) -> set[str]:
        """The functions and results that no part can compute alone."""
        keys = self.formula.keys if self.formula else ()
        return {*self.on_outputs, *(name for role, name in keys if role == MEAN)}

    def measure(
        self, score: Callable[[], tuple[Scored, T]]
    ) -> tuple[Mapping[str, Mean], list[PyTree], T]:
        """Runs `score` on a part. Returns the part's own results, its statistics, and the rest."""

        def run() -> tuple[Results, tuple[Mapping[str, Mean], T]]:
            (scoring, named), rest = score()
            # Unlike a dict, it keeps its order through JAX's transformations.
            own = OrderedDict(item for item in named.items() if item[0] not in self.pooled)
            return self._by_key(scoring, named), (own, rest)

        statistics, (own, rest) = self.formula.measure(run) if self.formula else ([], run()[1])
        return own, statistics, rest

    def measure_data(self, score: Callable[[], Scored]) -> list[PyTree]:
        """The statistics of a part that need no weights, and `None` for each of the others."""
        assert self.formula is not None
        return self.formula.measure(lambda: (self._by_key(*score()), None), only_data=True)[0]

    def _by_key(self, scoring: Scoring, named: Mapping[str, Mean]) -> Results:
        return Found(named, scoring.outputs if self.on_outputs else ()).by_key()


@dataclass
class Planner:
    """Analyses losses and metrics.

    Attributes:
        score: Calls some of the functions, as `score(weights, batch, functions)`.
        functions: The losses and metrics, by name.
        weights: The arrays that training changes.
        batch: The batch that is to be split, or one of the batches of a set.
        is_whole: Whether it is the former. The size of a set is not yet known.
    """

    score: Callable[[PyTree, Batch, Mapping[str, Metric]], Scored]
    functions: Mapping[str, Metric]
    weights: PyTree
    batch: Batch
    is_whole: bool
    _sources: dict[str, str] = field(default_factory=dict)

    def analysis(self, names: Collection[str], *, with_outputs: bool = False) -> Analysis:
        def function(weights: PyTree, batch: Batch) -> Found:
            scoring, named = self.score(weights, batch, {n: self.functions[n] for n in names})
            self._sources |= scoring.sources
            return Found(named, scoring.outputs if with_outputs else ())

        return Analysis(function, self.weights, self.batch, is_whole=self.is_whole)

    def plan(self, *, trusts_collectives: bool, all_on_outputs: bool = False) -> Pooling:
        """Returns the plan.

        Args:
            trusts_collectives: Whether a result that combines the devices is whole by that.
            all_on_outputs: Whether to give every plain function all the outputs.
        """
        names = [name for name, fn in self.functions.items() if not is_per_batch(fn)]
        plain = [name for name in names if not is_objective(self.functions[name])]
        if not (names and row_arrays(self.batch)):
            return Pooling()
        unseen = plain if all_on_outputs else []
        seen = [name for name in names if name not in unseen]
        try:
            analysis = self.analysis(seen, with_outputs=bool(plain))
        except (NoWholeError, TraceMismatchError):
            seen, unseen = self._tried_alone(names)
            try:
                analysis = self.analysis(seen, with_outputs=bool(plain))
            except (NoWholeError, TraceMismatchError):  # The model itself is the cause.
                return Pooling(inseparable=dict.fromkeys(unseen, SIZE))

        pooling = Pooling()
        for name in unseen:
            causes = pooling.on_outputs if name in plain else pooling.inseparable
            causes[name] = SIZE
        for role, name in analysis.results:
            if role == MEAN and self._sources[name] in [*seen, *unseen]:
                self._classify(analysis, name, pooling, trusts_collectives)
        self._add_formula(analysis, pooling)
        pooling.proven.update(pooling.on_outputs)
        return pooling

    def _tried_alone(self, names: list[str]) -> tuple[list[str], list[str]]:
        """Returns the functions that can be analysed, and the others that have a whole value."""
        seen = []
        unseen = []
        for name in names:
            try:
                self.analysis([name])
                seen.append(name)
            except TraceMismatchError:
                unseen.append(name)
            except NoWholeError:
                continue
        return seen, unseen

    def _classify(self, analysis: Analysis, name: str, pooling: Pooling, trusts: bool) -> None:
        """Notes a result as proven, or says in the plan what keeps it from the parts."""
        source = self._sources[name]
        is_mean = self._is_mean(analysis, name)
        cause = None if is_mean else self._obstacle(analysis, _keys_of(analysis, name))
        if cause == _COLLECTIVE and trusts and source not in pooling.on_outputs:
            return
        if cause is None:
            pooling.proven.add(name)
        elif name == SOWN or is_objective(self.functions[source]):
            pooling.inseparable[name] = cause
        else:
            pooling.on_outputs[source] = cause

    def _is_mean(self, analysis: Analysis, name: str) -> bool:
        if self.is_whole:
            return analysis.is_mean(name)
        # The batches of a set may differ in shape, and only a mean's weight can say what each
        # counts for. A result that reads no example, such as a batch's size, is averaged too.
        is_declared = analysis.has_degree((MEAN, name), 0)
        return is_declared or not analysis.reads_examples((MEAN, name)) or analysis.is_mean(name)

    def _obstacle(self, analysis: Analysis, keys: list[Key]) -> str | None:
        """Names what keeps a formula from giving these results, if anything does."""
        if any(map(analysis.combines_devices, keys)):
            return _COLLECTIVE
        cause = next(filter(None, map(analysis.obstacle, keys)), None)
        if cause or self.is_whole:
            return cause
        return None if Formula(analysis, keys).fits_any_size else SIZE

    def _add_formula(self, analysis: Analysis, pooling: Pooling) -> None:
        keys: list[Key] = []
        if pooling.on_outputs:
            keys = [key for key in analysis.results if key[0] == OUTPUT]
            cause = self._obstacle(analysis, [k for k in keys if not analysis.has_degree(k, 0)])
            if cause:
                pooling.inseparable |= dict.fromkeys(pooling.on_outputs, cause)
                pooling.on_outputs = {}
                return
        for name in sorted(pooling.proven):
            if self._sources[name] in pooling.on_outputs:
                is_wanted = name == SOWN
            else:
                is_wanted = not self._is_mean(analysis, name)
            if is_wanted:
                keys += _keys_of(analysis, name)
        if keys or pooling.on_outputs:
            pooling.formula = Formula(analysis, keys)


def _keys_of(analysis: Analysis, name: str) -> list[Key]:
    return [key for key in [(MEAN, name), (WEIGHT, name)] if key in analysis.results]
