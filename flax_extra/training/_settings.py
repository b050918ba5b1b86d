"""The settings of the script that is running, against those that a checkpoint was trained with."""

from collections.abc import Callable

import jax
import numpy as np

from flax_extra._internal.batch import Batch
from flax_extra.training._fingerprints import changed_parts, fingerprints_of
from flax_extra.training._loop_state import LoopState
from flax_extra.training._start import Source, Starter
from flax_extra.training._template import RunArrays


class Settings:
    """What the script asks for that a checkpoint would otherwise override or hide.

    Attributes:
        hyperparameters: Those that live in the optimizer's state.
        loop_state: The script's settings, as each checkpoint records them.
    """

    def __init__(
        self, starter: Starter, source: Source, key: jax.Array, announce: Callable[[str], None]
    ) -> None:
        self._step = starter.step
        self._template = starter.template
        self._announce = announce
        self.hyperparameters = starter.hyperparameters
        values = self.hyperparameters.values(list(starter.hyperparameter_values.values()))
        bits = np.asarray(jax.random.key_data(key)).tolist()
        # The stored fingerprints hold until a step is trained with others.
        then = LoopState.of(source.checkpoint) if source.checkpoint else LoopState()
        self.loop_state = LoopState(
            bits, values, starter.splits or None, then.fingerprints, init_call=starter.init_call
        )

    def compare_step(self, traced: jax.stages.Traced, batch: Batch) -> None:
        """Announces a model, a loss or an optimizer other than the one the run was trained with."""
        then = self.loop_state.fingerprints or {}
        now = fingerprints_of(self._step, self._template, traced, batch, then)
        for part in changed_parts(then, now):
            self._announce(
                f"The script has changed the {part} since the checkpoint: using the new one."
            )
        self.loop_state = self.loop_state._replace(fingerprints=now)

    def changes(self, source: Source, arrays: RunArrays) -> dict[int, object]:
        """Announces what has changed, and returns new values for the optimizer's leaves."""
        if source.checkpoint is None:
            return {}
        then = LoopState.of(source.checkpoint)
        now = self.loop_state
        if then.key not in (None, now.key):
            self._announce(
                "The run was started with another random key: from here on, dropout and other "
                "random draws follow the new rnkey."
            )
        # With no record to compare, a checkpoint that the user hands over may be their own edit.
        if then.hyperparameters is None and source.stored is None:
            return {}
        values = then.hyperparameters or {}, now.hyperparameters or {}
        return self.hyperparameters.changes(arrays.state.optimizer_state, *values, self._announce)
