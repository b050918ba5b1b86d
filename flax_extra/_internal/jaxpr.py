"""Traces a function, and evaluates it again with chosen equations replaced.

This is the one file that knows how JAX lays out its control flow. An equation is addressed by
its site: its index, after the indices of the equations and bodies that enclose it.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.typing import ArrayLike

from flax_extra._internal.jax_internals import (
    MISSING,
    JaxprEqn,
    Literal,
    Var,
    current_name_stack,
    dce_jaxpr,
    jaxprs_in_params,
    new_name_stack,
    user_context,
)
from flax_extra.typing import PyTree

P = ParamSpec("P")
T = TypeVar("T")
Site = tuple[int, ...]
Jaxpr: TypeAlias = Any
"""An open or a closed jaxpr. JAX's releases differ on whether those are one class or two."""
Rule = Callable[..., Sequence[jax.Array]]
"""Stands in for an equation: takes the equation and its operands, and returns its results."""

PRODUCTS = frozenset({"dot_general", "conv_general_dilated", "ragged_dot_general"})
CUSTOM_DERIVATIVES = frozenset({"custom_jvp_call", "custom_vjp_call"})
UPDATE_SCOPE = "flax_extra_update"
"""The named scope of the optimizer's update, or of all of a user's own step."""
_TRANSPARENT = "flax_extra.transparent"
_HOLE = object()


class Traced(NamedTuple):
    """A jaxpr, and the function that turns its flat results back into what was returned."""

    jaxpr: Jaxpr
    rebuild: Callable[[Sequence[jax.Array]], PyTree]


def trace(fn: Callable[..., PyTree], *arrays: PyTree) -> Traced:
    """Traces `fn` once. It may close over tracers, and return leaves that are not arrays."""
    kept: list[object] = []
    structure: Any = None

    def flat(*arrays: PyTree) -> list[jax.Array]:
        nonlocal structure
        leaves, structure = jax.tree.flatten(fn(*arrays))
        kept.extend(_HOLE if isinstance(leaf, jax.Array) else leaf for leaf in leaves)
        return [leaf for leaf in leaves if isinstance(leaf, jax.Array)]

    def rebuild(results: Sequence[jax.Array]) -> PyTree:
        # A constant result comes back as a literal, which is not yet a JAX array.
        rest = map(jnp.asarray, results)
        return structure.unflatten([next(rest) if leaf is _HOLE else leaf for leaf in kept])

    return Traced(jax.make_jaxpr(flat)(*arrays), rebuild)


def transparent(primal_fn: Callable[P, T]) -> Callable[P, T]:
    """Marks the primal of a `jax.custom_vjp` whose rules are only a faster way to its gradient.

    Rewrites then use the primal in place of the rules, wherever they need to see inside.
    """

    @functools.wraps(primal_fn)
    def marked(*args: P.args, **kwargs: P.kwargs) -> T:
        result: T = checkpoint_name(primal_fn(*args, **kwargs), _TRANSPARENT)
        return result

    return marked


def is_opaque(eqn: JaxprEqn) -> bool:
    """Whether the equation has derivative rules of its own, which inlining it would lose."""
    if eqn.primitive.name not in CUSTOM_DERIVATIVES:
        return False
    inner = bodies(eqn)[0].eqns
    return not any(e.primitive.name == "name" and e.params["name"] == _TRANSPARENT for e in inner)


def computes_in(program: Jaxpr, dtype: jax.typing.DTypeLike) -> bool:
    """Whether any operation, at any depth, has a result of this type."""
    for equation in program.eqns:
        types = [getattr(type_of(result), "dtype", None) for result in equation.outvars]
        if dtype in types or any(computes_in(body, dtype) for body in bodies(equation)):
            return True
    return False


def bodies(eqn: JaxprEqn) -> list[Jaxpr]:
    """The jaxprs inside an equation, if `evaluate` knows how to enter it."""
    name = eqn.primitive.name
    if name == "cond":
        return list(eqn.params["branches"])
    if name == "while":
        return [eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"]]
    if name in CUSTOM_DERIVATIVES or name in ("jit", "closed_call", "remat2", "scan"):
        return [eqn.params["call_jaxpr" if "call_jaxpr" in eqn.params else "jaxpr"]]
    return []


def opened(jaxpr: Jaxpr) -> Jaxpr:
    """The part of a jaxpr that has `invars` and `outvars`, whether or not it is closed."""
    return getattr(jaxpr, "jaxpr", jaxpr)


def type_of(atom: Var | Literal) -> Any:
    """The shape and dtype of an equation's operand or result."""
    return atom.aval


def scan_counts(eqn: JaxprEqn) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many after those are carried."""
    if "num_consts" in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    constants, carry, _ = eqn.params["ft_in"].unpack()
    return len(constants), len(carry)


def holds_product(eqn: JaxprEqn) -> bool:
    """Whether the equation is a matrix product or a convolution, or has one at any depth."""
    inner = (e for jaxpr in jaxprs_in_params(eqn.params) for e in jaxpr.eqns)
    return eqn.primitive.name in PRODUCTS or any(map(holds_product, inner))


def scopes_of(eqn: JaxprEqn) -> list[str]:
    """The named scopes that the equation was traced in, such as the names of Flax modules."""
    [scope] = new_name_stack().extend("any").stack
    return [entry.name for entry in eqn.source_info.name_stack.stack if type(entry) is type(scope)]


def is_under(eqn: JaxprEqn, transformation: str) -> bool:
    """Whether a transformation, such as "transpose", is in the equation's name stack."""
    [wanted] = new_name_stack().transform(transformation).stack
    entries = eqn.source_info.name_stack.stack
    return any(type(entry) is type(wanted) and entry == wanted for entry in entries)


def has_effects(eqn: JaxprEqn) -> bool:
    """Whether the equation does more than give results, as a callback or a write to a ref does."""
    return any(type(effect).__name__ != "NamedAxisEffect" for effect in eqn.effects)


def bind(eqn: JaxprEqn, *operands: ArrayLike, **changes: object) -> list[jax.Array]:
    """Applies the equation's primitive to new operands, with some of its parameters changed."""
    params = eqn.primitive.get_bind_params({**eqn.params, **changes})
    result = eqn.primitive.bind(*operands, **params)
    return list(result) if eqn.primitive.multiple_results else [result]


def bind_in_context(eqn: JaxprEqn, *operands: ArrayLike) -> list[jax.Array]:
    """As `bind`, with the settings and the source line that the equation was traced with."""
    with context_of(eqn):
        return bind(eqn, *operands)


@contextlib.contextmanager
def context_of(eqn: JaxprEqn) -> Iterator[None]:
    """Traces as the equation was, so that profiles and errors point at the model's own lines."""
    names = current_name_stack() + eqn.source_info.name_stack
    origin = user_context(eqn.source_info.traceback, name_stack=names)
    with origin, eqn.ctx.manager:
        yield


def rewrite(fn: Callable[[], T], choose: Callable[[JaxprEqn], Rule | None]) -> T:
    """Calls `fn`, with every equation for which `choose` gives a rule replaced by that rule."""
    jaxpr, rebuild = trace(fn)
    result: T = rebuild(evaluate(jaxpr, [], rules_for(jaxpr, choose)))
    return result


def rules_for(jaxpr: Jaxpr, choose: Callable[[JaxprEqn], Rule | None]) -> dict[Site, Rule]:
    """The rule that `choose` gives for each equation, at any depth that `evaluate` can enter."""
    return dict(_choices(jaxpr, choose, ()))


def _choices(
    jaxpr: Jaxpr, choose: Callable[[JaxprEqn], Rule | None], site: Site
) -> Iterator[tuple[Site, Rule]]:
    for index, eqn in enumerate(jaxpr.eqns):
        if rule := choose(eqn):
            yield (*site, index), rule
        else:
            for which, body in enumerate(bodies(eqn)):
                yield from _choices(body, choose, (*site, index, which))


def evaluate(
    jaxpr: Jaxpr,
    args: Sequence[jax.Array],
    rules: Mapping[Site, Rule],
    extras: Mapping[Site, PyTree] | None = None,
) -> list[jax.Array]:
    """Evaluates a jaxpr with `rules` in place of the equations at their sites.

    A rule's results must have the types of the equation's. Where its site is in `extras`, it
    gets that pytree as a last operand, less one leading axis for each scan around it.
    """
    extras = extras or {}
    inner = opened(jaxpr)
    values = dict(zip(inner.constvars, getattr(jaxpr, "consts", ()), strict=True))
    values.update(zip(inner.invars, args, strict=True))
    entered = {site[0] for site in rules}

    def read(atom: Var | Literal) -> Any:
        return atom.val if isinstance(atom, Literal) else values[atom]

    for index, eqn in enumerate(inner.eqns):
        operands = [read(atom) for atom in eqn.invars]
        with context_of(eqn):
            if (index,) in rules:
                extra = [extras[index,]] if (index,) in extras else []
                results = rules[index,](eqn, *operands, *extra)
            elif index in entered:
                results = _enter(eqn, operands, _below(rules, index), _below(extras, index))
            else:
                results = bind(eqn, *operands)
        values.update(zip(eqn.outvars, results, strict=True))
    return [read(atom) for atom in inner.outvars]


def run_needed(fn: Callable[..., T], *args: PyTree) -> T:
    """Calls `fn` uncompiled, without the operations that its result does not depend on."""
    if MISSING:
        return jax.jit(fn)(*args)  # type: ignore[no-any-return]
    jaxpr, rebuild = trace(fn, *args)
    inner = opened(jaxpr)
    needed, _ = dce_jaxpr(inner, [True] * len(inner.outvars), instantiate=True)
    # Unlike `evaluate`, this frees each value after its last use.
    result: T = rebuild(jax.core.eval_jaxpr(needed, jaxpr.consts, *jax.tree.leaves(args)))
    return result


def needed_leaves(fn: Callable[[T], PyTree], tree: T) -> T:
    """Returns `tree` with `None` for each leaf that the result of `fn` does not depend on."""
    leaves, structure = jax.tree.flatten(tree)
    jaxpr = jax.make_jaxpr(fn)(tree).jaxpr
    _, used = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    pairs = zip(leaves, used[len(used) - len(leaves) :], strict=True)
    kept = [leaf if is_used else None for leaf, is_used in pairs]
    needed: T = jax.tree.unflatten(structure, kept)
    return needed


def _below(by_site: Mapping[Site, T], index: int) -> dict[Site, T]:
    return {site[1:]: value for site, value in by_site.items() if site[0] == index}


def _enter(
    eqn: JaxprEqn,
    operands: list[jax.Array],
    rules: Mapping[Site, Rule],
    extras: Mapping[Site, PyTree],
) -> Sequence[jax.Array]:
    """Builds the equation again through JAX's public API, around its rewritten bodies."""

    def run(
        which: int, *args: jax.Array, extras: Mapping[Site, PyTree] = extras
    ) -> list[jax.Array]:
        return evaluate(bodies(eqn)[which], args, _below(rules, which), _below(extras, which))

    match eqn.primitive.name:
        case "scan":
            return _scan(eqn, operands, functools.partial(run, 0), extras)
        case "while":
            return _while(eqn, operands, run)
        case "cond":
            branches = [functools.partial(run, which) for which in range(len(bodies(eqn)))]
            if platforms := eqn.params.get("branches_platforms"):
                return _by_platform(platforms, branches, operands[1:])
            return list(lax.switch(operands[0], branches, *operands[1:]))
        case "remat2":
            options = {
                "policy": eqn.params["policy"],
                "prevent_cse": bool(eqn.params["prevent_cse"]),
            }
            return list(jax.checkpoint(functools.partial(run, 0), **options)(*operands))
    return run(0, *operands)


def scan_with_body(eqn: JaxprEqn, operands: Sequence[jax.Array], body: Rule) -> list[jax.Array]:
    """Runs a scan with `body`, which takes and returns what the scan's own jaxpr does."""
    with context_of(eqn):
        return _scan(eqn, list(operands), lambda *args, extras: body(*args), {})


def _scan(
    eqn: JaxprEqn, operands: list[jax.Array], body: Rule, extras: Mapping[Site, PyTree]
) -> list[jax.Array]:
    n_constants, n_carried = scan_counts(eqn)
    constants = operands[:n_constants]
    rest = operands[n_constants:]

    def step(carry: PyTree, sliced: PyTree) -> tuple[PyTree, PyTree]:
        results = body(*constants, *carry, *sliced[0], extras=sliced[1])
        return results[:n_carried], results[n_carried:]

    options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
    carry, stacked = lax.scan(step, rest[:n_carried], (rest[n_carried:], extras), **options)
    return [*carry, *stacked]


def _while(eqn: JaxprEqn, operands: list[jax.Array], run: Rule) -> Sequence[jax.Array]:
    first = eqn.params["cond_nconsts"]
    second = first + eqn.params["body_nconsts"]

    def go_on(carry: Sequence[jax.Array]) -> jax.Array:
        return run(0, *operands[:first], *carry)[0].any()

    def step(carry: Sequence[jax.Array]) -> Sequence[jax.Array]:
        stepped = run(1, *operands[first:second], *carry)
        if not bodies(eqn)[0].out_avals[0].shape:
            return stepped
        # Under vmap each element has its own condition, and waits once that is false.
        [active] = run(0, *operands[:first], *carry)
        masks = (lax.broadcast_in_dim(active, x.shape, range(active.ndim)) for x in carry)
        return list(map(lax.select, masks, stepped, carry))

    return lax.while_loop(go_on, step, operands[second:])


def _by_platform(
    platforms: Sequence[Sequence[str] | None], branches: Sequence[Rule], operands: list[jax.Array]
) -> Sequence[jax.Array]:
    pairs = zip(platforms, branches, strict=True)
    by_name = {name: branch for names, branch in pairs for name in names or ["default"]}
    return list(lax.platform_dependent(*operands, **by_name))


def canonical_convolutions(fn: Callable[P, T]) -> Callable[P, T]:
    """Returns `fn` with its convolutions in channels-last form, between explicit transposes.

    XLA's fast CPU kernels take only that form, and XLA converts to it only outside loops and
    branches. `fn` must already hold its backward pass: custom derivative rules are dropped.
    """

    def choose(eqn: JaxprEqn) -> Rule | None:
        return _channels_last if eqn.primitive.name == "conv_general_dilated" else None

    @functools.wraps(fn)
    def canonical(*args: P.args, **kwargs: P.kwargs) -> T:
        return rewrite(lambda: fn(*args, **kwargs), choose)

    return canonical


def _channels_last(eqn: JaxprEqn, image: jax.Array, kernel: jax.Array) -> list[jax.Array]:
    (n, c, *space), (o, i, *window), out_spec = eqn.params["dimension_numbers"]
    last = len(out_spec) - 1
    image_spec = (0, last, *range(1, last))
    numbers = lax.ConvDimensionNumbers(image_spec, (last, last - 1, *range(last - 1)), image_spec)
    image = lax.transpose(image, (n, *space, c))
    kernel = lax.transpose(kernel, (*window, i, o))
    [result] = bind(eqn, image, kernel, dimension_numbers=numbers)
    return [jnp.moveaxis(result, image_spec, out_spec)]
