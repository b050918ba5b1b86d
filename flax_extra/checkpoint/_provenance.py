"""What a run was started with. None of it tells who ran it, or where."""

import collections
import datetime
import functools
import platform
import subprocess
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

import jax

from flax_extra import __version__
from flax_extra._internal.json_values import Json
from flax_extra._internal.output import in_notebook

_PACKAGES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")
_GIT_SECONDS = 10


def provenance(devices: Json) -> dict[str, Json]:
    """Returns the time, the versions, the commit, and the `devices` of a checkpoint's layout."""
    if isinstance(devices, jax.sharding.Mesh):
        devices = devices.devices.flat
    if in_notebook():
        _git_state.cache_clear()
    return {
        "time": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "versions": _versions(),
        "devices": dict(collections.Counter(device.device_kind for device in devices)),
        "n_processes": jax.process_count(),
        "git": _git_state(_script()),
    }


@functools.cache
def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "flax_extra": __version__}
    for name in _PACKAGES:
        try:
            versions[name] = metadata.version(name)
        except metadata.PackageNotFoundError:  # It is run from its source.
            continue
    return versions


@functools.cache  # A sweep runs the code that it has loaded, whatever is committed meanwhile.
def _git_state(script: Path | None) -> dict[str, Json] | None:
    """Returns None if the script is in no repository, or git cannot tell."""
    folder = script.parent if script else Path()
    # Other untracked files do not count, since the runs' own folders would be among them.
    status = _git(folder, "status", "--porcelain=v2", "--branch", "--untracked-files=no") or []
    heads = [line.split()[-1] for line in status if line.startswith("# branch.oid ")]
    if heads in ([], ["(initial)"]):
        return None
    is_edited = any(not line.startswith("#") for line in status)
    is_untracked = script is not None and not _git(folder, "ls-files", "--", script.name)
    return {"commit": heads[0], "dirty": is_edited or is_untracked}


def _script() -> Path | None:
    """Returns the user's script, which a notebook's kernel or an installed command is not."""
    name = getattr(sys.modules.get("__main__"), "__file__", None)
    if name is None:
        return None
    script = Path(name).resolve()
    installed = [Path(sysconfig.get_path(kind)).resolve() for kind in ("purelib", "scripts")]
    if not script.is_file() or any(map(script.is_relative_to, installed)):
        return None
    return script


def _git(folder: Path, *arguments: str) -> list[str] | None:
    # With no lock, so that the jobs of a sweep get in the way of no commit.
    command = ["git", "--no-optional-locks", "--literal-pathspecs", "-C", str(folder), *arguments]
    try:
        result = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_GIT_SECONDS, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return result.stdout.decode(errors="replace").splitlines()
