"""Finished folds on disk, so that an interrupted cross-validation can go on."""

import io
import itertools
import json
import os
import warnings
import zipfile
from pathlib import Path

import numpy as np

from flax_extra._internal.files import local_folder, write_whole
from flax_extra._internal.output import is_main_process
from flax_extra._runtime.processes import on_first
from flax_extra.cross_validation._features import NumpyArray
from flax_extra.cross_validation._fit import Fold
from flax_extra.cross_validation._setup import Setup

_FORMAT = 1
_SETUP_FILE = "setup.json"


class FoldStore:
    """A folder with `setup.json`, and the model's test outputs for each finished fold.

    `setup.json` keeps the set-up that the folder began with, and every fold is stamped with that.

    Args:
        folder: The folder.
        setup: The current set-up. A folder that holds folds of another is refused. Where an
            upgrade may be all that has changed, its files are moved aside instead.
    """

    def __init__(self, folder: str | os.PathLike[str], setup: Setup) -> None:
        self._folder = local_folder("output_dir", folder)
        if self._folder.exists() and not self._folder.is_dir():
            raise ValueError(f"output_dir {self._folder} is a file: name a folder")
        self._record = on_first(lambda: self._open(setup))

    def read(self, fold: Fold) -> NumpyArray | None:
        """Returns a fold's outputs, or `None` if it has to be trained."""
        path = self._path(fold)
        if not path.exists():
            return None
        try:
            with np.load(io.BytesIO(path.read_bytes()), allow_pickle=False) as stored:
                if str(stored["stamp"]) == self._stamp(fold):
                    return np.asarray(stored["outputs"])
            damage = "it belongs to another fold or set-up"
        except (zipfile.BadZipFile, EOFError, KeyError, RuntimeError, ValueError) as error:
            damage = type(error).__name__
        warnings.warn(f"{path} is damaged ({damage}): training that fold again", stacklevel=3)
        return None

    def write(self, fold: Fold, outputs: NumpyArray) -> None:
        if is_main_process():
            content = io.BytesIO()
            np.savez(content, outputs=outputs, stamp=self._stamp(fold))
            write_whole(self._path(fold), content.getvalue())

    def _path(self, fold: Fold) -> Path:
        return self._folder / f"repeat_{fold.repeat}_fold_{fold.fold}.npz"

    def _stamp(self, fold: Fold) -> str:
        """Ties a file to its place, should it be copied, or two runs share the folder."""
        return json.dumps([*fold, self._record], sort_keys=True)

    def _open(self, setup: Setup) -> dict[str, object]:
        """Readies the folder for `setup`, and returns the record that stamps its folds."""
        fold_files = sorted(self._folder.glob("repeat_*_fold_*.npz"))
        # Until a fold has finished there is nothing to mix up, and the set-up may change.
        if fold_files:
            stored, later_programs = self._stored_setup()
            changed = self._doubtful_programs(setup, stored, later_programs)
            if not changed:
                return stored
            self._set_aside(fold_files, changed[0])
        record = {"format": _FORMAT, **setup.settings, **setup.versions, **setup.programs}
        write_whole(self._folder / _SETUP_FILE, json.dumps(record, indent=2).encode())
        return record

    def _stored_setup(self) -> tuple[dict[str, object], dict[str, object]]:
        """Returns the record, and the programs under which an earlier release added folds."""
        try:
            stored = dict(json.loads((self._folder / _SETUP_FILE).read_bytes()))
            return stored, dict(stored.pop("verified", {}))
        except (FileNotFoundError, RecursionError, TypeError, ValueError):
            raise ValueError(
                f"output_dir {self._folder} holds folds, but its setup.json is missing or "
                "damaged: restore the file, or choose another output_dir"
            ) from None

    def _doubtful_programs(
        self, setup: Setup, stored: dict[str, object], later_programs: dict[str, object]
    ) -> list[str]:
        """Raises if the set-up has surely changed. Returns the programs that may have."""
        for name, value in {"format": _FORMAT, **setup.settings}.items():
            if stored.get(name) != value:
                raise self._refusal(name)
        # A folder from an earlier release lacks some of the entries.
        changed = [
            name
            for name, digest in setup.programs.items()
            if stored.get(name, digest) != digest or later_programs.get(name, digest) != digest
        ]
        upgraded = {name for name, version in setup.versions.items() if stored.get(name) != version}
        if changed and not upgraded:
            raise self._refusal(changed[0])
        # No upgrade of this library alone changes the program of one of Optax's optimizers.
        has_same_packages = not (upgraded & stored.keys()) - {"flax_extra version"}
        if changed == ["optimizer"] and setup.has_plain_optimizer and has_same_packages:
            digest = setup.programs["optimizer"]
            # Earlier releases stored the hash of the text, without that of the constants.
            if not digest.startswith(str(stored["optimizer"])):
                raise self._refusal("optimizer")
        return changed

    def _refusal(self, name: str) -> ValueError:
        hint = " (a splitter that shuffles needs a random_state)" if name == "splits" else ""
        return ValueError(
            f"output_dir {self._folder} holds folds of a different set-up, with changed "
            f"{name}{hint}: undo the change, or choose another output_dir"
        )

    def _set_aside(self, fold_files: list[Path], program: str) -> None:
        candidates = (self._folder / f"earlier_{number}" for number in itertools.count(1))
        aside = next(folder for folder in candidates if not folder.exists())
        # All is copied before anything is deleted, so that a kill loses no fold.
        for path in [self._folder / _SETUP_FILE, *fold_files]:
            write_whole(aside / path.name, path.read_bytes())
        for path in fold_files:
            path.unlink()
        warnings.warn(
            f"the folds in {self._folder} were stored before an upgrade, and their {program} "
            f"cannot be shown to be this one: training all again, with the old files in {aside}",
            stacklevel=8,
        )
