"""Importing this module lets the `openml` client run and publish Flax models.

`openml.runs.run_model_on_task` then takes a `Learner`, or a bare model, which is trained as
`Learner(model)` would be.
"""

from flax_extra._internal.checks import optional_import

optional_import("openml", needed_for="flax_extra.openml")

from flax_extra.openml._extension import FlaxExtension, register  # noqa: E402

__all__ = ["FlaxExtension"]

register()
