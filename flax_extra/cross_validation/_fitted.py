"""A model that was trained on all the rows, to use on new ones."""

import dataclasses
import functools
import io
import json
import os
import zipfile
from collections.abc import Hashable, Sequence

import jax
import numpy as np

from flax_extra._internal.files import local_folder, whole_copy, write_whole
from flax_extra._internal.json_values import Arrays, from_json, to_json
from flax_extra._internal.output import short_name
from flax_extra._internal.trees import by_name, to_host, with_leaves
from flax_extra._runtime.processes import on_first
from flax_extra.cross_validation._behaviour import behaves_as, behaviour_of, gives_format_1_outputs
from flax_extra.cross_validation._encoders import Encoder, Scaler
from flax_extra.cross_validation._features import (
    NumpyArray,
    Table,
    as_table,
    columns_by_name,
)
from flax_extra.cross_validation._fit import Trained
from flax_extra.cross_validation._problems import (
    Classification,
    Predictions,
    Regression,
)
from flax_extra.cross_validation._programs import initial_variables
from flax_extra.cross_validation._recipe import Recipe
from flax_extra.step import modes
from flax_extra.typing import PyTree, Variables

_FILE = "fitted.npz"
_FORMAT = 2
_READABLE_FORMATS = (1, 2)


class FittedLearner:
    """A trained model with its preprocessing. `Learner.fit` and `Learner.load` return one."""

    def __init__(self, trained: Trained, columns: Sequence[Hashable] | None) -> None:
        self._trained = trained
        self._columns = columns

    @property
    def classes(self) -> NumpyArray | None:
        """The sorted labels, or `None` in regression."""
        return self._trained.problem.classes

    @property
    def variables(self) -> Variables:
        """The trained variables. The model's `apply` takes them with preprocessed inputs."""
        return self._trained.variables

    def predict(self, x: Table) -> NumpyArray:
        """Returns a label, or numbers in the targets' units, for each row.

        Args:
            x: Rows like those that were fitted. A DataFrame's columns are matched by name, and
                those that were not fitted are ignored.
        """
        return self._predictions(x).values

    def predict_proba(self, x: Table) -> NumpyArray:
        """Returns `[rows, classes]` probabilities, in the order of `classes`.

        Args:
            x: Rows like those that were fitted, as for `predict`.
        """
        if (probabilities := self._predictions(x).probabilities) is None:
            raise ValueError(
                "a regression has no probabilities: use predict, or fit a Learner with "
                "task='classification'"
            )
        return probabilities

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes the weights and the preprocessing, without pickle, for `Learner.load`.

        Args:
            folder: Gets the file `fitted.npz`, which replaces an earlier one in one move.
        """
        path = local_folder("folder", folder) / _FILE
        trained = self._trained
        if path.parent.is_file():
            raise ValueError(f"folder {path.parent} is a file: name a folder")
        problem = trained.problem
        fields = {
            "columns": self._columns,
            "encoder": dataclasses.asdict(trained.encoder),
            "classes": problem.classes,
            "target_shape": problem.row_shape if isinstance(problem, Regression) else None,
            "target_scaler": trained.target_scaler and dataclasses.asdict(trained.target_scaler),
            "variables": by_name(trained.variables),
            "behaviour": behaviour_of(trained),
        }
        content = _pack(fields)
        on_first(lambda: write_whole(path, content))

    def __repr__(self) -> str:
        task = "regression" if self.classes is None else f"{len(self.classes)} classes"
        shape = self._trained.encoder.row_shape
        rows = (
            f"rows of shape {shape}" if self._columns is None else f"{len(self._columns)} columns"
        )
        return f"<FittedLearner of {short_name(self._trained.learner.model)}: {rows}, {task}>"

    def _predictions(self, x: Table) -> Predictions:
        encoder = self._trained.encoder
        if self._columns is not None:
            x = columns_by_name(x, self._columns)
        if not encoder.columns:
            x = as_table(x, preprocess=False, may_miss=encoder.scaler is not None)
        else:
            x = as_table(x, preprocess=True)
        return self._trained.problem.predictions(self._trained.outputs(encoder.conform(x)))


def load_fitted(learner: Recipe, folder: str | os.PathLike[str]) -> FittedLearner:
    """Implements `Learner.load`."""
    path = local_folder("folder", folder) / _FILE
    path = whole_copy(path) or path
    if not path.is_file():
        raise FileNotFoundError(f"there is no {path}: pass the folder that was given to save")
    try:
        fields = _unpack(path.read_bytes())
    except (zipfile.BadZipFile, EOFError, KeyError, RuntimeError, ValueError) as error:
        raise ValueError(f"{path} cannot be read ({error}): save the model again") from None
    encoder = Encoder.from_dict(fields["encoder"])
    scaler = fields["target_scaler"]
    problem = (
        Regression(learner, fields["target_shape"])
        if fields["classes"] is None
        else Classification(learner, fields["classes"])
    )
    advice = "load it with a Learner of the model that was fitted"
    stored = fields["variables"]
    like = _shapes(learner, encoder, fields["variables"])
    if (difference := _first_difference(stored, by_name(like))) is not None:
        raise ValueError(f"{path} holds another model's weights: {difference}; {advice}")
    variables = with_leaves(like, stored)
    trained = Trained(learner, problem, encoder, scaler and Scaler(**scaler), variables)
    if "behaviour" in fields:
        is_same = behaves_as(trained, fields["behaviour"])
    else:
        is_same = gives_format_1_outputs(trained, fields["sample_outputs"])
    if not is_same:
        raise ValueError(
            f"with the weights in {path}, this model gives other outputs than the saved one did, "
            f"as after a change of activation: {advice}. To try them in another "
            "model on purpose, pass that result's .variables to the other's apply"
        )
    return FittedLearner(trained, fields["columns"])


def _shapes(learner: Recipe, encoder: Encoder, stored: Variables) -> Variables:
    """Returns the shapes of the model's variables, without the collections that training drops."""
    init = functools.partial(initial_variables, modes(learner.model))
    shapes = jax.eval_shape(init, jax.random.key(0), encoder.sample(1))
    kept = {"params", "batch_stats", *(name.partition("/")[0] for name in stored)}
    return {name: collection for name, collection in shapes.items() if name in kept}


def _first_difference(stored: Variables, wanted: Variables) -> str | None:
    for name in {**wanted, **stored}:
        there, here = (
            f"has shape {t[name].shape}" if name in t else "is absent" for t in (stored, wanted)
        )
        if there != here:
            return f"{name} {there} in the file, but {here} in the model"
    return None


def _pack(fields: PyTree) -> bytes:
    arrays: Arrays = {}
    header = json.dumps({"format": _FORMAT, "fields": to_json(fields, (), arrays)})
    content = io.BytesIO()
    named: PyTree = {"/".join(location): to_host(array) for location, array in arrays.items()}
    np.savez(content, header=np.bytes_(header), **named)
    return content.getvalue()


def _unpack(content: bytes) -> PyTree:
    with np.load(io.BytesIO(content), allow_pickle=False) as stored:
        header = json.loads(stored["header"].item())
        if header["format"] not in _READABLE_FORMATS:
            raise ValueError(f"it has format {header['format']}, from a later version")
        # NumPy's format stores bfloat16 as plain bytes.
        return from_json(header["fields"], lambda ref: stored["/".join(ref.at)].view(ref.dtype))
