"""Finished folds on disk, so that an interrupted cross-validation can go on."""

import io
import json
import os
import warnings
import zipfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np

from flax_extra._internal.files import local_folder, write_whole
from flax_extra._internal.output import is_main_process
from flax_extra.cross_validation._features import Array
from flax_extra.cross_validation._fit import Fold
from flax_extra.cross_validation._setup import Setup

_FORMAT = 1


class FoldStore:
    """A folder with `setup.json`, and the model's test outputs for each finished fold.

    `setup.json` keeps the set-up that the folder began with, and every fold is stamped with that.
    Its entry `"verified"` has the programs that a later version of the library makes of the same.

    Args:
        folder: The folder.
        setup: The current set-up. A folder that holds folds of another is refused.
        folds: All the folds of that set-up.
        reproduces: Says whether the current set-up gives a fold's stored outputs.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        setup: Setup,
        folds: Iterable[Fold],
        reproduces: Callable[[Fold, Array], bool],
    ) -> None:
        self._folder = local_folder("output_dir", folder)
        if self._folder.exists() and not self._folder.is_dir():
            raise ValueError(f"output_dir {self._folder} is a file: name a folder")
        self._original = {"format": _FORMAT, **setup.settings, **setup.programs}
        # Until a fold has finished there is nothing to mix up, and the set-up may change.
        if any(self._folder.glob("repeat_*_fold_*.npz")):
            self._original, verified = self._stored_setup()
            if not (changed := self._doubtful(setup, verified)):
                return
            intact = ((f, outputs) for f in folds if (outputs := self._load(f)[0]) is not None)
            if (finished := next(intact, None)) is not None and not reproduces(*finished):
                raise self._refusal(changed)
        record = {**self._original, "verified": {"library": setup.library, **setup.programs}}
        self._write(self._folder / "setup.json", json.dumps(record, indent=2).encode())

    def read(self, fold: Fold) -> Array | None:
        """Returns a fold's outputs, or `None` if it has to be trained."""
        outputs, damage = self._load(fold)
        if damage is not None:
            message = f"{self._path(fold)} is damaged ({damage}): training that fold again"
            warnings.warn(message, stacklevel=3)
        return outputs

    def write(self, fold: Fold, outputs: Array) -> None:
        content = io.BytesIO()
        np.savez(content, outputs=outputs, stamp=self._stamp(fold))
        self._write(self._path(fold), content.getvalue())

    def _load(self, fold: Fold) -> tuple[Array | None, str | None]:
        """Returns a fold's outputs, or what is wrong with its file."""
        if not (path := self._path(fold)).exists():
            return None, None
        try:
            with np.load(io.BytesIO(path.read_bytes()), allow_pickle=False) as stored:
                if str(stored["stamp"]) == self._stamp(fold):
                    return np.asarray(stored["outputs"]), None
            return None, "it belongs to another fold or set-up"
        except (zipfile.BadZipFile, EOFError, KeyError, RuntimeError, ValueError) as error:
            return None, type(error).__name__

    def _path(self, fold: Fold) -> Path:
        return self._folder / f"repeat_{fold.repeat}_fold_{fold.fold}.npz"

    def _stamp(self, fold: Fold) -> str:
        """Ties a file to its place, should it be copied, or two runs share the folder."""
        return json.dumps([*fold, self._original], sort_keys=True)

    def _doubtful(self, setup: Setup, verified: dict[str, str]) -> list[str]:
        """Raises if the set-up has surely changed. Returns the programs that may have."""
        for name, value in {"format": _FORMAT, **setup.settings}.items():
            if self._original.get(name) != value:
                raise self._refusal([name])
        known = verified or self._original
        changed = [name for name, digest in setup.programs.items() if known.get(name) != digest]
        if changed and verified.get("library") == setup.library:
            raise self._refusal(changed[:1])
        if "optimizer" in changed and "model" not in changed and setup.is_optimizer_foreign:
            raise self._refusal(["optimizer"])
        return changed

    def _refusal(self, names: Sequence[str]) -> ValueError:
        hint = " (a splitter that shuffles needs a random_state)" if "splits" in names else ""
        return ValueError(
            f"output_dir {self._folder} holds folds of a different set-up, with changed "
            f"{' or '.join(names)}{hint}: undo the change, or choose another output_dir"
        )

    def _stored_setup(self) -> tuple[dict[str, object], dict[str, str]]:
        try:
            stored = dict(json.loads((self._folder / "setup.json").read_bytes()))
            return stored, dict(stored.pop("verified", {}))
        except (FileNotFoundError, RecursionError, TypeError, ValueError):
            raise ValueError(
                f"output_dir {self._folder} holds folds, but its setup.json is missing or "
                "damaged: restore the file, or choose another output_dir"
            ) from None

    def _write(self, path: Path, content: bytes) -> None:
        if is_main_process():
            write_whole(path, content)
