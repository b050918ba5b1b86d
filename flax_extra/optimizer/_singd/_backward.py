"""A backward pass that also measures the curvature, on the steps that refresh SINGD's factors.

On a GPU each conditional makes the host wait, so all layers share one.
"""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from flax_extra._internal import jaxpr as _jaxpr
from flax_extra.optimizer._singd import _auto_factors, _factors, _statistics
from flax_extra.optimizer._singd import _taps as taps
from flax_extra.optimizer._singd._curvature import Curvature
from flax_extra.optimizer._singd._discovery import discover_layers
from flax_extra.optimizer._singd._flow import Flow, follow
from flax_extra.optimizer._singd._kernels import Layer
from flax_extra.optimizer._singd._layers import leaves_by_name
from flax_extra.optimizer._singd._transform import SINGDState
from flax_extra.optimizer._singd._use_checks import check_uses, require_layers
from flax_extra.optimizer._singd._uses import Use, survey
from flax_extra.typing import Params, PyTree


class Result(NamedTuple):
    """What a loss function returned."""

    loss: jax.Array
    weight: ArrayLike | None
    aux: PyTree


Pool = Callable[[Curvature, Result], Curvature | None]
"""Combines this device's curvature with the other devices'. It runs only on a refresh."""


class Backward:
    """One traced loss, to be differentiated with or without taps.

    Args:
        run: The loss, as a function of the parameters.
        params: Where to differentiate it.
        groups: The state of each SINGD in the optimizer.
        scale: The loss scale, if there is one.
        vary: Marks arrays as each device's own, under `shard_map`.
        counted: The values of `loss_average` for which the caller counts the terms of the loss.
    """

    def __init__(
        self,
        run: Callable[[Params], Result],
        params: Params,
        groups: Sequence[SINGDState],
        scale: jax.Array | None,
        vary: Callable[[PyTree], PyTree],
        *,
        counted: Sequence[str],
    ) -> None:
        self._params = params
        self._groups = groups
        self._vary = vary
        self._counted = counted
        self._is_scaled = scale is not None
        self._scale = 1.0 if scale is None else scale
        self._owners = {name: group for group in groups for name in group.factors}
        leaves = leaves_by_name(params)
        structure = jax.tree.structure(params)
        _check_params(groups, leaves)
        self._jaxpr, self._rebuild = _jaxpr.trace(
            lambda *flat: run(jax.tree.unflatten(structure, flat)), *leaves.values()
        )
        flow = follow(self._jaxpr, {name: jnp.ndim(leaf) for name, leaf in leaves.items()})
        self._survey = survey(flow, _layers_of(groups, leaves, flow))
        self._uses = [use for use in self._survey.uses if self._is_measured(use)]
        require_layers([group.plan for group in groups], self._uses)

    def run(self, pool: Pool) -> tuple[Result, Params, Curvature]:
        """Returns the result, the gradients, and a curvature that is zero between refreshes."""
        schedules = defaultdict(list)
        for index, group in enumerate(self._groups):
            # Groups whose interval is not known at compile time cannot share a conditional.
            schedules[group.plan.update_every or -index].append(group)

        def tapped_pass(conditional: bool) -> tuple[list[jax.Array], Params, Curvature]:
            outputs, grads, tapped = self._differentiate(self._probes())
            result = self._checked(outputs)
            curvature: Curvature = {}
            for groups in schedules.values():
                measure = functools.partial(self._pooled, groups, tapped, result, pool)
                curvature |= _statistics.or_zeros(not conditional or _any_refresh(groups), measure)
            return outputs, grads, curvature

        refreshes = _any_refresh(self._groups)
        if any(use.is_tap_costly or _statistics.is_in_layer_scan(use) for use in self._uses):
            # With a conditional after the pass, every step would hold all layers' recordings and
            # do without the model's tuned gradients. So the whole pass goes inside it.
            both = self._either_pass(refreshes, lambda: tapped_pass(len(schedules) > 1))
        else:
            both = tapped_pass(conditional=True)
        outputs, grads, curvature = both
        return self._rebuild(outputs), grads, curvature

    def _either_pass(
        self,
        refreshes: jax.Array | bool,
        tapped_pass: Callable[[], tuple[list[jax.Array], Params, Curvature]],
    ) -> tuple[list[jax.Array], Params, Curvature]:
        if not isinstance(refreshes, jax.core.Tracer) and refreshes:
            return tapped_pass()

        def fast(branch: Callable[[], PyTree]) -> Callable[[], PyTree]:
            on_cpu = jax.default_backend() == "cpu"
            return _jaxpr.canonical_convolutions(branch) if on_cpu else branch

        def plain_pass() -> tuple[list[jax.Array], Params, Curvature]:
            outputs, grads, _ = self._differentiate({})
            return outputs, grads, _statistics.zeros(jax.eval_shape(traced_once)[2])

        traced_once = jax.jit(fast(tapped_pass), inline=True)
        both: tuple[list[jax.Array], Params, Curvature]
        both = _factors.when(refreshes, traced_once, fast(plain_pass))
        return both

    def _differentiate(
        self, probes: Mapping[_jaxpr.Site, taps.Probe]
    ) -> tuple[list[jax.Array], Params, dict[_jaxpr.Site, PyTree]]:
        """Returns the loss function's flat outputs, the gradients, and what each tap gave."""

        def scaled(params: Params, dummies: PyTree) -> tuple[jax.Array, list[jax.Array]]:
            outputs = taps.run_tapped(self._jaxpr, jax.tree.leaves(params), probes, dummies)
            loss = self._rebuild(outputs).loss
            return loss * self._scale if self._is_scaled else loss, outputs

        dummies = self._vary({site: probe.dummy for site, probe in probes.items()})
        (grads, tapped), outputs = jax.grad(scaled, (0, 1), has_aux=True)(self._params, dummies)
        return outputs, grads, tapped

    def _probes(self) -> dict[_jaxpr.Site, taps.Probe]:
        n_layers = Counter(use.site for use in self._uses)
        return {
            use.site: _statistics.probe(
                self._owners[use.layer.name], use, self._scale, shared=n_layers[use.site] > 1
            )
            for use in self._uses
        }

    def _pooled(
        self, groups: Sequence[SINGDState], tapped: PyTree, result: Result, pool: Pool
    ) -> Curvature:
        curvature: Curvature = {name: None for group in groups for name in group.factors}
        for group in groups:
            for name in group.factors:
                if uses := [use for use in self._uses if use.layer.name == name]:
                    curvature[name] = _statistics.of_layer(
                        group, uses, tapped, self._scale, result.weight
                    )
        return pool(curvature, result) or {}

    def _is_measured(self, use: Use) -> bool:
        """`auto_singd` gives AdamW a layer for whose factors it kept too little room."""
        group = self._owners[use.layer.name]
        stored = group.factors[use.layer.name]
        plan = group.plan
        return not plan.is_scale_free or _auto_factors.fits(
            stored, use.layer, use.layout, plan.structures
        )

    def _checked(self, outputs: Sequence[jax.Array]) -> Result:
        result: Result = self._rebuild(outputs)
        for group in self._groups:
            average = group.plan.loss_average
            is_by_batch = average in ("auto", "batch") and average not in self._counted
            counts_examples = is_by_batch and result.weight is None
            check_uses(group.plan, self._survey, counts_examples=counts_examples)
        return result


def _any_refresh(groups: Sequence[SINGDState]) -> jax.Array | bool:
    if any(group.plan.always_refreshes for group in groups):
        return True
    return functools.reduce(jnp.logical_or, [group.refreshes for group in groups])


def _layers_of(
    groups: Sequence[SINGDState], leaves: Mapping[str, jax.Array], flow: Flow
) -> dict[str, Layer]:
    layers: dict[str, Layer] = {}
    for group in groups:
        if group.plan.is_scale_free:
            shapes = {name: jnp.shape(leaves[name]) for name in group.plan.arrays & leaves.keys()}
            layers |= discover_layers(flow, group.factors, shapes)
        else:
            layers |= {layer.name: layer for layer in group.plan.layers}
    return layers


def _check_params(groups: Sequence[SINGDState], leaves: Mapping[str, jax.Array]) -> None:
    names: set[str] = set()
    for layer in (layer for group in groups for layer in group.plan.layers):
        if layer.name in names:
            raise ValueError(f"two SINGDs precondition {layer.name}: put it in one group only")
        if layer.name not in leaves or jnp.shape(leaves[layer.name]) != layer.shape:
            raise ValueError(
                f"the optimizer's state is for a {layer.name} of shape {layer.shape}, which the "
                "first argument lacks: pass the same tree of parameters as to optimizer.init"
            )
        names.add(layer.name)
