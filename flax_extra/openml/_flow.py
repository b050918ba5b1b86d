"""A learner as an OpenML flow, within the limits of the server's schema."""

import importlib.metadata
import itertools
import re
from collections import OrderedDict

import openml

import flax_extra
from flax_extra.cross_validation import Learner
from flax_extra.openml._describe import describe, fields_of, short_hash, shortened, source_hash

_DESCRIPTION = "A Flax model, trained afresh on each fold by flax_extra.cross_validation.Learner."
# To look a set-up up, the server joins a table for each parameter, and MySQL joins at most 61.
_MAX_PARAMETERS = 30


def versions() -> dict[str, str]:
    """The packages that decide a run's result."""
    found = {name: importlib.metadata.version(name) for name in ("jax", "flax", "optax")}
    return {"flax_extra": flax_extra.__version__, **found}


def parameters(learner: Learner) -> dict[str, str]:
    """The learner's settings and the model's fields, as text."""
    settings = fields_of(learner)
    del settings["on_step"], settings["metrics"]  # They watch a run, and do not change it.
    fields = {f"model.{_name(name)}": value for name, value in fields_of(learner.model).items()}
    # The setting "model" describes every field, so those left out still tell set-ups apart.
    kept = itertools.islice((settings | fields).items(), _MAX_PARAMETERS)
    values = {name: shortened(describe(value), 2048) for name, value in kept}
    # These hold one of this library's own words, and so need no hiding.
    values["task"] = repr(learner.task)
    if isinstance(learner.precision, str):
        values["precision"] = repr(learner.precision)
    return values


def to_flow(learner: Learner, extension: openml.extensions.Extension) -> openml.OpenMLFlow:
    """Returns the flow. Nothing is sent."""
    kind = type(learner.model)
    values = parameters(learner)
    packages = [f"{name}=={version}" for name, version in versions().items()]
    # The server holds one flow for a name and a version, so edited code needs another version.
    code = short_hash(f"{source_hash(kind)}{list(values)}".encode())
    return openml.flows.OpenMLFlow(
        name=f"flax_extra.Learner({shortened(_name(f'{kind.__module__}.{kind.__name__}'), 900)})",
        class_name="flax_extra.cross_validation.Learner",
        description=_DESCRIPTION,
        model=learner,
        components=OrderedDict(),
        parameters=values,
        parameters_meta_info={name: {"description": None, "data_type": None} for name in values},
        external_version=shortened(",".join([*packages, f"model=={code}"]), 128),
        tags=["openml-python", "flax_extra", "flax", "jax"],
        language="English",
        dependencies="\n".join(packages),
        extension=extension,
    )


def _name(text: str) -> str:
    """Keeps to the characters that the schemas allow in a name."""
    return re.sub(r"[^A-Za-z0-9_.-]", lambda match: f"_{ord(match[0]):x}", text)
