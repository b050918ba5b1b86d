"""Finished folds on disk, so that an interrupted cross-validation can go on."""

import io
import json
import os
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from flax_extra._internal.files import local_folder, write_whole
from flax_extra._internal.output import is_main_process
from flax_extra.cross_validation._features import Array

_FORMAT = 1


class FoldStore:
    """A folder with `setup.json`, and the model's test outputs for each finished fold."""

    def __init__(self, folder: str | os.PathLike[str], setup: Mapping[str, Any]) -> None:
        self._folder = local_folder("output_dir", folder)
        self._setup = {"format": _FORMAT, **setup}
        if self._folder.exists() and not self._folder.is_dir():
            raise ValueError(f"output_dir {self._folder} is a file: name a folder")
        # Until a fold has finished there is nothing to mix up, and the set-up may change.
        if any(self._folder.glob("repeat_*_fold_*.npz")):
            self._check_setup()
        else:
            self._write(self._folder / "setup.json", json.dumps(self._setup, indent=2).encode())

    def read(self, repeat: int, fold: int) -> Array | None:
        """Returns a fold's outputs, or `None` if it has to be trained."""
        path = self._path(repeat, fold)
        if not path.exists():
            return None
        try:
            with np.load(io.BytesIO(path.read_bytes()), allow_pickle=False) as stored:
                if str(stored["stamp"]) == self._stamp(repeat, fold):
                    return np.asarray(stored["outputs"])
            reason = "it belongs to another fold or set-up"
        except (zipfile.BadZipFile, EOFError, KeyError, RuntimeError, ValueError) as error:
            reason = type(error).__name__
        warnings.warn(f"{path} is damaged ({reason}): training that fold again", stacklevel=4)
        return None

    def write(self, repeat: int, fold: int, outputs: Array) -> None:
        content = io.BytesIO()
        np.savez(content, outputs=outputs, stamp=self._stamp(repeat, fold))
        self._write(self._path(repeat, fold), content.getvalue())

    def _path(self, repeat: int, fold: int) -> Path:
        return self._folder / f"repeat_{repeat}_fold_{fold}.npz"

    def _stamp(self, repeat: int, fold: int) -> str:
        """Ties a file to its place, should it be copied, or two runs share the folder."""
        return json.dumps([repeat, fold, self._setup], sort_keys=True)

    def _check_setup(self) -> None:
        stored = self._stored_setup()
        for name, value in self._setup.items():
            if stored.get(name) != value:
                hint = (
                    " (a splitter that shuffles needs a random_state)" if name == "splits" else ""
                )
                raise ValueError(
                    f"output_dir {self._folder} holds folds of a different set-up, with changed "
                    f"{name}{hint}: undo the change, or choose another output_dir"
                )

    def _stored_setup(self) -> dict[str, Any]:
        try:
            return dict(json.loads((self._folder / "setup.json").read_bytes()))
        except (FileNotFoundError, TypeError, ValueError):
            raise ValueError(
                f"output_dir {self._folder} holds folds, but its setup.json is missing or "
                "damaged: restore the file, or choose another output_dir"
            ) from None

    def _write(self, path: Path, content: bytes) -> None:
        if is_main_process():
            write_whole(path, content)
