"""Finds whole checkpoints, for a loop to resume from or for the user to evaluate."""

import os
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from flax_extra._internal.checks import whole_number
from flax_extra._internal.files import local_folder
from flax_extra._internal.processes import on_every
from flax_extra.checkpoint import _folder, _format
from flax_extra.checkpoint._format import DamagedCheckpointError
from flax_extra.checkpoint._structure import conform
from flax_extra.state import Checkpoint

Target = Callable[..., Any] | Mapping[str, Any] | None


class Reader:
    """Reads one shelf of a run's folder, and never changes it."""

    def __init__(
        self, dir: str | os.PathLike[str], target: Target = None, *, required: bool = False
    ) -> None:
        if not (target is None or callable(target) or isinstance(target, Mapping)):
            kind = type(target).__name__
            raise ValueError(f"target must be a model's init or its variables, but got a {kind}")
        self.dir = local_folder("dir", dir)
        self.target = target
        self.required = required
        self._shelf = self.dir

    def steps(self) -> list[int]:
        """Returns the steps that are stored, from the oldest, without checking them."""
        return [_folder.step_of(folder) for folder in _folder.steps(self._shelf)]

    def read(self, step: int | None = None) -> Checkpoint:
        """Returns the checkpoint of `step`, or the newest whole one, with NumPy arrays.

        Raises:
            FileNotFoundError: If there is no such checkpoint.
            DamagedCheckpointError: If `step` is damaged or, without `step`, if all are.
        """
        if step is not None:
            return self._read_step(whole_number("step", step, minimum=0))
        if checkpoint := _newest_whole([self._shelf]):
            return checkpoint
        raise FileNotFoundError(self._absence())

    def variables(self, step: int | None = None) -> dict[str, Any]:
        """Returns the weights of `read(step)`, as `model.apply` and `init=` take them."""
        return self.read(step).variables

    def _read_step(self, step: int) -> Checkpoint:
        if step not in (stored := self.steps()):
            raise FileNotFoundError(
                f"there is no checkpoint of step {step} in {self._shelf}: its steps are {stored}"
            )
        return _format.read(self._shelf / str(step))

    def _find(self) -> Checkpoint | None:
        """Returns the checkpoint to resume from, or None. Every process must call it."""
        found: Checkpoint | None = None

        def look() -> str:
            nonlocal found
            found = self._find_here()
            return f"step {found.step} of run {found.run_id}" if found else "nothing"

        if len(set(seen := on_every(look))) > 1:
            raise RuntimeError(
                f"the processes find different checkpoints in {self.dir} ({', '.join(seen)}): "
                "put the folder on a file system that they all share"
            )
        return found

    def _find_here(self) -> Checkpoint | None:
        if checkpoint := _newest_whole([self._shelf]):
            return checkpoint
        if self.required or (self.dir / _format.DOCUMENT).exists():
            raise FileNotFoundError(self._absence())
        # A kill between two writers' first saves leaves only the other writer's checkpoint.
        if checkpoint := _newest_whole([self.dir, *_folder.best_shelves(self.dir)]):
            self._accept_substitute(checkpoint)
            message = f"{self._absence()}: resuming from step {checkpoint.step} instead"
            warnings.warn(message, stacklevel=2)
        elif (aside := self.dir / _folder.SET_ASIDE).exists():
            warnings.warn(f"{self._absence()}, but {aside} holds earlier ones", stacklevel=2)
        return checkpoint

    def _accept_substitute(self, checkpoint: Checkpoint) -> None:
        """Raises if another writer's checkpoint cannot stand in for the missing one."""

    def _sought(self) -> str:
        return "checkpoint"

    def _absence(self) -> str:
        message = f"there is no {self._sought()} in {self.dir}"
        if (self.dir / _format.DOCUMENT).exists():
            return f"{message}, which is one step's folder: pass its parent, and use read(step)"
        others = [shelf.name for shelf in _folder.best_shelves(self.dir) if _folder.steps(shelf)]
        others += ["regular checkpoints"] if _folder.steps(self.dir) else []
        return f"{message} (it has only {', '.join(others)})" if others else message


class CheckpointFileReader(Reader):
    """Reads what a `CheckpointFileWriter` saved. As a loop's `init`, it resumes the run.

    It takes the newest whole checkpoint, and warns about damaged ones on the way. If there are
    checkpoints and none is whole, it raises `DamagedCheckpointError`.

    Args:
        dir: The writer's `output_dir`.
        target: A model's `init` or a variables dict. A loop starts from it when there is no
            checkpoint, and checks a checkpoint against it. `read` and `variables` need none.
        required: Whether a loop that finds no checkpoint raises `FileNotFoundError`.
    """


class BestReader(Reader):
    """Reads the shelf of a best writer."""

    _mode: ClassVar[str]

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
        self._shelf = self._criterion.shelf(self.dir)

    def _accept_substitute(self, checkpoint: Checkpoint) -> None:
        try:
            checkpoint.metric(self._criterion.metric, self._criterion.group)
        except ValueError as error:
            raise ValueError(f"{self._absence()}, and {error}") from None

    def _sought(self) -> str:
        return f"checkpoint with the {self._criterion}"


class LowestCheckpointFileReader(BestReader):
    """Reads what a `LowestCheckpointFileWriter` saved. As a loop's `init`, it goes back to it.

    If the folder has no best yet but has other checkpoints with this metric, a loop resumes from
    the newest of them, with a warning. `read` and `variables` give the best or raise.

    Args:
        dir: The writer's `output_dir`.
        target: As for `CheckpointFileReader`.
        metric: The writer's `metric`.
        group: The writer's `group`.
        required: Whether a loop that finds no best raises `FileNotFoundError`.
    """

    _mode = "lowest"


class HighestCheckpointFileReader(BestReader):
    """Reads what a `HighestCheckpointFileWriter` saved, like `LowestCheckpointFileReader`."""

    _mode = "highest"


class Stored(NamedTuple):
    """A checkpoint that a loop can resume from.

    Attributes:
        outline: The checkpoint. Rely on nothing of its arrays but their shapes and dtypes.
    """

    outline: Checkpoint

    def restore(self, template: Checkpoint) -> Checkpoint:
        """Returns the checkpoint in the tree structures of `template`. All processes must call it.

        The leaves of `template` are `jax.ShapeDtypeStruct`s with shardings. An array comes back
        either on the host, or on the devices in that sharding and in a buffer of its own.
        """
        return conform(self.outline, template)


def find_stored(reader: Reader) -> Stored | None:
    """Returns the checkpoint to resume from, if there is one. All processes must call it."""
    found = reader._find()
    return None if found is None else Stored(found)


def _newest_whole(shelves: list[Path]) -> Checkpoint | None:
    damage: dict[Path, str] = {}
    # Listed anew each time, because a live writer deletes old steps as it adds new ones.
    while untried := [f for shelf in shelves for f in _folder.steps(shelf) if f not in damage]:
        folder = max(untried, key=_folder.step_of)
        try:
            checkpoint = _format.read(folder)
        except DamagedCheckpointError as error:
            if folder.exists():
                damage[folder] = str(error)
            continue
        for reason in damage.values():
            warnings.warn(f"{reason}: using step {checkpoint.step} instead", stacklevel=2)
        return checkpoint
    if damage:
        raise DamagedCheckpointError(
            f"no whole checkpoint is left: {'; '.join(damage.values())}. "
            "Restore a backup, or move them away to start from scratch"
        )
    return None
