"""Finds intact checkpoints, for a loop to resume from or for the user to evaluate."""

import errno
import os
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from flax_extra._internal.checks import whole_number
from flax_extra._internal.files import local_folder
from flax_extra._runtime.processes import on_every
from flax_extra.checkpoint import _folder, _frozen, _integrity
from flax_extra.checkpoint._format import StoredStep
from flax_extra.checkpoint._integrity import DamagedCheckpointError
from flax_extra.checkpoint._retention import Inventory
from flax_extra.checkpoint._structure import conform, require_fit, with_classes_of
from flax_extra.state import Checkpoint
from flax_extra.typing import Init, PyTree, Variables

T = TypeVar("T")
Target = Init | Variables | None

_NONE_IS_INTACT = (
    "no intact checkpoint is left: {}. Restore a backup, or move them away to start from scratch"
)


@dataclass(frozen=True)
class Stored:
    """A checkpoint that a loop can resume from. It has been verified, and no array has been read.

    Attributes:
        outline: The checkpoint. Rely on nothing of its arrays but their shapes and dtypes.
    """

    outline: Checkpoint
    _step: StoredStep

    def restore(self, template: Checkpoint) -> Checkpoint:
        """Returns the checkpoint in the tree structures of `template`. All processes must call it.

        The leaves of `template` are `jax.ShapeDtypeStruct`s with shardings. An array comes back
        on the devices in that sharding and in a buffer of its own, and each process reads only
        its shards. One that has no sharding or no elements, or was a Python number, comes back
        on the host.
        """
        require_fit(self.outline, template)
        restored: list[Checkpoint] = []

        def read() -> None:
            checkpoint, arrays = self._step.read(template)
            _frozen.remember(self._step.bases, arrays)
            restored.append(checkpoint)

        on_every(read)
        return conform(restored[0], template)


class Reader:
    """Reads one series of a run's folder, and never changes it."""

    def __init__(
        self, dir: str | os.PathLike[str], target: Target = None, *, required: bool = False
    ) -> None:
        if not (target is None or callable(target) or isinstance(target, Mapping)):
            kind = type(target).__name__
            raise ValueError(f"target must be a model's init or its variables, but got a {kind}")
        self.dir = local_folder("dir", dir)
        self.target = target
        self.required = required
        self._series = self.dir

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self.dir)!r})"

    def steps(self) -> list[int]:
        """Returns the steps that are stored, from the oldest, without checking them."""
        return sorted(set(map(_folder.step_of, Inventory(self.dir).steps(self._series))))

    def read(self, step: int | None = None) -> Checkpoint:
        """Returns the checkpoint of `step`, or the first choice, with NumPy arrays.

        The first choice is the newest intact checkpoint, or for a best reader the best one.

        Raises:
            FileNotFoundError: If there is no such checkpoint.
            DamagedCheckpointError: If `step` is damaged or, without `step`, if all are.
        """
        if step is not None:
            step = whole_number("step", step, minimum=0)
            return with_classes_of(self.target, self._read_step(step))
        if checkpoint := _first_intact(self._choices, _read):
            return with_classes_of(self.target, checkpoint)
        raise FileNotFoundError(self._absence())

    def variables(self, step: int | None = None) -> dict[str, PyTree]:
        """Returns the weights of `read(step)`, as `model.apply` and `init=` take them."""
        return self.read(step).variables

    def _read_step(self, step: int) -> Checkpoint:
        def versions() -> list[Path]:
            return [f for f in _newest_first([self._series]) if _folder.step_of(f) == step]

        if checkpoint := _first_intact(versions, _read, failure="{}"):
            return checkpoint
        raise FileNotFoundError(
            f"there is no checkpoint of step {step} in {self._series}: its steps are {self.steps()}"
        )

    def _choices(self) -> list[Path]:
        """Returns the steps in the order in which to try them."""
        return _newest_first([self._series])

    def _find(self) -> Stored | None:
        """Returns the checkpoint to resume from, or None. Every process must call it."""
        if found := _first_intact(lambda: self._agreed(self._choices), self._verify_together):
            return found
        if self.required or (self.dir / _folder.DOCUMENT).exists():
            raise FileNotFoundError(self._absence())

        def substitutes() -> list[Path]:
            return _newest_first([self.dir, *_folder.best_series(self.dir)])

        # A kill between two writers' first saves leaves only the other writer's checkpoint.
        if found := _first_intact(lambda: self._agreed(substitutes), self._verify_together):
            self._accept_substitute(found.outline)
            message = f"{self._absence()}: resuming from step {found.outline.step} instead"
            warnings.warn(message, stacklevel=2)
        elif (aside := self.dir / _folder.SET_ASIDE).exists():
            warnings.warn(f"{self._absence()}, but {aside} holds earlier ones", stacklevel=2)
        return found

    def _agreed(self, choices: Callable[[], list[Path]]) -> list[Path]:
        """Returns the steps to try, once every process has found the same."""
        seen = on_every(lambda: [str(folder.relative_to(self.dir)) for folder in choices()])
        if any(names != seen[0] for names in seen):
            raise self._disagreement([f"step {names[0]}" if names else "nothing" for names in seen])
        return [self.dir / name for name in seen[0]]

    def _verify_together(self, folder: Path) -> Stored:
        """Verifies a step, each process a part of it. If one finds damage, all raise."""
        found: list[Stored] = []

        def verify_part() -> tuple[str, str]:
            try:
                step = StoredStep.open(folder)
                step.verify(jax.process_index(), jax.process_count())
                found.append(Stored(step.outline(), step))
            except DamagedCheckpointError as error:
                return "", str(error)
            return f"step {step.summary.step} of run {step.summary.run_id}", ""

        names, damage = zip(*on_every(verify_part), strict=True)
        if len(set(filter(None, names))) > 1:
            raise self._disagreement([name or "damage" for name in names])
        if any(damage):
            raise DamagedCheckpointError(next(filter(None, damage)))
        return found[0]

    def _disagreement(self, seen: list[str]) -> RuntimeError:
        return RuntimeError(
            f"the processes find different checkpoints in {self.dir} ({', '.join(seen)}): "
            "put the folder on a file system that they all share"
        )

    def _accept_substitute(self, checkpoint: Checkpoint) -> None:
        """Raises if another writer's checkpoint cannot stand in for the missing one."""

    def _sought(self) -> str:
        return "checkpoint"

    def _absence(self) -> str:
        message = f"there is no {self._sought()} in {self.dir}"
        if (self.dir / _folder.DOCUMENT).exists():
            return f"{message}, which is one step's folder: pass its parent, and use read(step)"
        inventory = Inventory(self.dir)
        filled = filter(inventory.steps, inventory.all_series())
        others = ["regular checkpoints" if series == self.dir else series.name for series in filled]
        return f"{message} (it has only {', '.join(others)})" if others else message


class CheckpointFileReader(Reader):
    """Reads what a `CheckpointFileWriter` saved. As a loop's `init`, it resumes the run.

    It takes the newest intact checkpoint, and warns about damaged ones on the way. If there are
    checkpoints and none is intact, it raises `DamagedCheckpointError`.

    Args:
        dir: The writer's `output_dir`.
        target: A model's `init` or a variables dict. A loop starts from it when there is no
            checkpoint, and checks a checkpoint against it. `read` and `variables` need one only
            to give weights their classes back, such as Equinox modules.
        required: Whether a loop that finds no checkpoint raises `FileNotFoundError`.
    """


class BestReader(Reader):
    """Reads the series of a best writer."""

    _mode: ClassVar[Literal["lowest", "highest"]]

    def __init__(
        self,
        dir: str | os.PathLike[str],
        target: Target = None,
        *,
        metric: str,
        group: str = "eval",
        required: bool = False,
    ) -> None:
        super().__init__(dir, target, required=required)
        self._criterion = _folder.Criterion(self._mode, metric, group)
        self._series = self._criterion.series(self.dir)

    def __repr__(self) -> str:
        _, metric, group = self._criterion
        return f"{type(self).__name__}({str(self.dir)!r}, {metric=}, {group=})"

    def variables(self, step: int | None = None) -> dict[str, PyTree]:
        """Returns the weights that earned the score: the `eval_variables` of `read(step)`."""
        variables: dict[str, PyTree] = jax.tree.map(_on_host, self.read(step).eval_variables)
        return variables

    def _choices(self) -> list[Path]:
        ranked = Inventory(self.dir).ranked(self._series, self._criterion)
        # A step whose metric cannot be read may have been the best, so its damage is reported.
        return [folder for folder in super()._choices() if folder not in ranked] + list(ranked)

    def _accept_substitute(self, checkpoint: Checkpoint) -> None:
        try:
            checkpoint.metric(self._criterion.metric, self._criterion.group)
        except ValueError as error:
            raise ValueError(f"{self._absence()}, and {error}") from None

    def _sought(self) -> str:
        return f"checkpoint with the {self._criterion}"


class LowestCheckpointFileReader(BestReader):
    """Reads what a `LowestCheckpointFileWriter` saved. As a loop's `init`, it goes back to it.

    Of the checkpoints that the writer keeps, it takes the best intact one. If the folder has no
    best yet but has other checkpoints with this metric, a loop resumes from the newest of them,
    with a warning. `read` and `variables` give the best or raise.

    Args:
        dir: The writer's `output_dir`.
        target: A model's `init` or a variables dict, which a loop starts from when there is no
            checkpoint.
        metric: The writer's `metric`.
        group: The writer's `group`.
        required: Whether a loop that finds no best raises `FileNotFoundError`.
    """

    _mode = "lowest"


class HighestCheckpointFileReader(BestReader):
    """Reads what a `HighestCheckpointFileWriter` saved, like `LowestCheckpointFileReader`."""

    _mode = "highest"


def find_stored(reader: Reader) -> Stored | None:
    """Returns the checkpoint to resume from, if there is one. All processes must call it."""
    return reader._find()


def _on_host(leaf: PyTree) -> PyTree:
    """A random key has no form in NumPy."""
    if isinstance(leaf, jax.Array) and not jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        return np.array(leaf)
    return leaf


def _newest_first(series: list[Path]) -> list[Path]:
    found = [folder for one in series for folder in _folder.steps(one)]
    return sorted(found, key=_folder.age_order, reverse=True)


def _read(folder: Path) -> Checkpoint:
    step = StoredStep.open(folder)
    step.verify()
    return step.read()[0]


def _first_intact(
    choices: Callable[[], list[Path]], read: Callable[[Path], T], failure: str = _NONE_IS_INTACT
) -> T | None:
    failed: dict[Path, str] = {}
    while True:
        # Listed anew each time, because a live writer deletes and replaces steps as it goes.
        listed = choices()
        damage = [failed[f] for f in listed if f in failed and not _folder.is_users(f)]
        folder = next((choice for choice in listed if choice not in failed), None)
        if folder is None:
            break
        identity = _identity(folder)
        try:
            found = read(folder)
        except DamagedCheckpointError as error:
            if _identity(folder) == identity:
                failed[folder] = str(error)
            continue
        if _identity(folder) in (identity, None):
            for reason in damage:
                message = f"{reason}: using step {_folder.step_of(folder)} instead"
                warnings.warn(message, stacklevel=2)
            return found
    if damage:
        raise DamagedCheckpointError(failure.format("; ".join(damage)))
    return None


def _identity(folder: Path) -> int | None:
    """Tells a step from one that has since been saved under the same name."""
    try:
        return (folder / _integrity.CHECKSUMS).stat().st_mtime_ns
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ESTALE):
            raise
        return None
