"""Records what a fitted model computes, which the shapes of its weights do not show."""

from collections.abc import Mapping

import jax
import numpy as np

from flax_extra._internal.trees import to_host
from flax_extra.cross_validation._features import NumpyArray
from flax_extra.cross_validation._fit import Trained
from flax_extra.cross_validation._programs import apply_with_key, lower, program_digest
from flax_extra.precision import Policy, allowing_fused_attention, as_policy
from flax_extra.step import modes
from flax_extra.typing import PyTree, Variables

_N_ROWS = 16
# Large inputs reach where activations such as relu and relu6 part.
_MAGNITUDES = (1, 16)
# Tolerances are shares of the largest output. This one is for float32 on any device.
_TOLERANCE = 1e-4
_HALF_PRECISION_TOLERANCE = 0.05
# Format 1 has outputs at the device's default precision, which on a GPU is TF32.
_FORMAT_1_TOLERANCE = 2e-3
_FORMAT_1_ROWS = 4


def behaviour_of(trained: Trained) -> dict[str, PyTree]:
    """Returns the digest of the model's program, and its outputs on made-up rows."""
    model = _Evaluation(trained, _made_up_rows(trained))
    return {"platform": _platform(), "program": model.digest, "outputs": model.outputs()}


def behaves_as(trained: Trained, saved: Mapping[str, PyTree]) -> bool:
    """Whether `saved` is the `behaviour_of` this model, on this platform or on another."""
    model = _Evaluation(trained, _made_up_rows(trained))
    if model.digest == saved["program"]:
        return True
    # Another program may compute the same: after a refactoring, or under another JAX.
    tolerance = _TOLERANCE
    if model.has_half_precision and saved["platform"] != _platform():
        tolerance = _HALF_PRECISION_TOLERANCE
    found_parts = np.split(model.outputs(), len(_MAGNITUDES))
    saved_parts = np.split(saved["outputs"], len(_MAGNITUDES))
    parts = zip(found_parts, saved_parts, strict=True)
    return all(_distance(found, expected) <= tolerance for found, expected in parts)


def gives_format_1_outputs(trained: Trained, saved: NumpyArray) -> bool:
    """As `behaves_as`, for a file that has a few outputs, in a precision that it does not name."""
    rows = trained.encoder.sample(_FORMAT_1_ROWS)
    model = _Evaluation(trained, rows)
    exact = model.outputs()
    tolerance = _HALF_PRECISION_TOLERANCE if model.has_half_precision else _FORMAT_1_TOLERANCE
    if _distance(exact, saved) <= tolerance:
        return True
    policy = as_policy(trained.learner.precision)
    rounded = _Evaluation(trained, rows, policy or Policy("bfloat16")).outputs()
    if policy is not None:  # Another device rounds about as much, but differently.
        tolerance = max(tolerance, 2 * _distance(rounded, exact))
    return _distance(rounded, saved) <= tolerance


class _Evaluation:
    """The model on some rows, on one device, and with no rounding but its own and `policy`'s."""

    def __init__(self, trained: Trained, rows: NumpyArray, policy: Policy | None = None) -> None:
        apply = modes(trained.learner.model).eval_apply
        self._apply = apply if policy is None else policy.autocast(apply)
        self._matmul_precision = "highest" if policy is None else None
        self._attention_policy = as_policy(trained.learner.precision)
        self._arguments = (jax.tree.map(to_host, trained.variables), rows)
        self._program = lower(self._run, *self._arguments)
        self.digest = program_digest(self._program)
        self.has_half_precision = "f16>" in self._program.as_text()

    def outputs(self) -> NumpyArray:
        return np.asarray(self._program.compile()(*self._arguments), np.float32)

    def _run(self, variables: Variables, rows: NumpyArray) -> PyTree:
        with (
            jax.default_matmul_precision(self._matmul_precision),
            allowing_fused_attention(self._attention_policy),
        ):
            return apply_with_key(self._apply, variables, rows, jax.random.key(0), mutable=False)


def _made_up_rows(trained: Trained) -> NumpyArray:
    return np.concatenate([trained.encoder.sample(_N_ROWS, size) for size in _MAGNITUDES])


def _platform() -> str:
    return f"JAX {jax.__version__} on {jax.default_backend()}"


def _distance(found: NumpyArray, saved: NumpyArray) -> float:
    """The largest difference, as a share of the largest saved output."""
    is_finite = np.isfinite(saved)
    if found.shape != saved.shape or not np.isfinite(found[is_finite]).all():
        return np.inf
    difference = np.abs(found[is_finite] - saved[is_finite]).max(initial=0)
    return float(difference / np.abs(saved[is_finite]).max(initial=1e-30))
