"""A pretrained model's files, from a folder or through the Hugging Face hub's cache."""

import os
import re
from pathlib import Path

from flax_extra._internal.checks import optional_import

HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


class ModelFiles:
    """Gives one model's files by name. Those from the hub are all of one commit.

    Attributes:
        folder: The model's folder, unless it is on the hub.
        hub_name: Its name there, unless it is a folder.
        revision: The branch, tag or commit that was asked for.
    """

    def __init__(self, name_or_folder: str | os.PathLike[str], revision: str | None = None) -> None:
        self._name = os.fspath(name_or_folder)
        path = Path(name_or_folder).expanduser()
        self.folder = path if path.is_dir() else None
        self.hub_name = None if self.folder else self._name
        self.revision = revision
        self._commit: str | None = None
        if self.folder is None and (path.exists() or not HUB_NAME.fullmatch(self._name)):
            raise FileNotFoundError(
                f"{self} is not a folder: give the one that holds the model's config.json, "
                "or a name on the Hugging Face hub, such as distilbert/distilgpt2"
            )
        if self.folder is not None and revision is not None:
            raise ValueError(
                f"revision={revision!r} is for a name on the Hugging Face hub, but {self} is a "
                "folder: leave revision out"
            )

    def __str__(self) -> str:
        return self._name

    def get(self, filename: str) -> Path:
        """Returns a file, or says why there is none."""
        if self.folder is None:
            return self._download(filename)
        if not (self.folder / filename).is_file():
            raise FileNotFoundError(
                f"{self.folder} has no {filename}: give a folder that save_pretrained wrote"
            )
        return self.folder / filename

    def find(self, filename: str) -> Path | None:
        """Returns a file that a model need not have, and that a cache need not hold."""
        try:
            return self.get(filename)
        except (FileNotFoundError, ConnectionError):
            return None

    def _download(self, filename: str) -> Path:
        hub = optional_import("huggingface_hub", needed_for=f"downloading {self}")
        errors = optional_import("huggingface_hub.errors", needed_for=f"downloading {self}")
        absent = FileNotFoundError(
            f"{self} has no {filename} on the Hugging Face hub: check the name, or convert the "
            "model with transformers' save_pretrained and give that folder"
        )
        if self._commit is not None:
            # The cache also remembers what a commit lacks, which spares a request.
            cached = hub.try_to_load_from_cache(self._name, filename, revision=self._commit)
            if not isinstance(cached, str | None):
                raise absent
        try:
            revision = self._commit or self.revision
            file = Path(hub.hf_hub_download(self._name, filename, revision=revision))
        except errors.LocalEntryNotFoundError as error:
            raise ConnectionError(
                f"{self} is not a folder, its {filename} is not in the cache, and the Hugging Face "
                "hub cannot be reached or does not serve it: check the network connection, "
                "HF_HUB_OFFLINE and the name, or give a folder that holds the model"
            ) from error
        except errors.EntryNotFoundError as error:
            raise absent from error
        except errors.RevisionNotFoundError as error:
            raise FileNotFoundError(
                f"{self} has no revision {self.revision!r} on the Hugging Face hub: give one of "
                "its branches, tags or commits"
            ) from error
        except errors.RepositoryNotFoundError as error:
            raise FileNotFoundError(
                f"{self} is neither a folder nor a public model on the Hugging Face hub: check the "
                "name, or run `hf auth login` if the model is private or gated"
            ) from error
        self._commit = file.parent.name  # The cache names a folder after its commit.
        return file
