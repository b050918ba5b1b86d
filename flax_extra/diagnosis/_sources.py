"""Says where an equation comes from: its module, its operation and the user's line."""

import itertools
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import CodeType
from typing import NamedTuple

import flax
import jax
import optax

from flax_extra._internal import jaxpr as core
from flax_extra._internal.jax_internals import JaxprEqn, jaxprs_in_params

_PACKAGE = Path(__file__).parents[1]
_JAX = Path(jax.__file__).parent
_LIBRARIES = (_JAX, Path(flax.__file__).parent, Path(optax.__file__).parent, _PACKAGE)
# The parts of JAX that are written as a user's code is, out of other operations.
_JAX_FUNCTIONS = tuple(_JAX / "_src" / name for name in ("numpy", "nn", "scipy"))
_INSTALLED = tuple(Path(sysconfig.get_path(name)) for name in ("purelib", "platlib"))
_STANDARD = Path(sysconfig.get_path("stdlib"))
_JAX_SCOPES = ("checkpoint", "rematted_computation")
_PREPARATIONS = ("convert_element_type", "broadcast_in_dim", "reshape")


class Frame(NamedTuple):
    """A call that was under way when an equation was traced."""

    code: CodeType
    offset: int

    @property
    def line(self) -> int:
        lines = (line for start, end, line in self.code.co_lines() if start <= self.offset < end)
        return next(lines, None) or self.code.co_firstlineno

    def is_in(self, *folders: Path) -> bool:
        return any(map(Path(self.code.co_filename).is_relative_to, folders))


def is_transposed(eqn: JaxprEqn) -> bool:
    """Whether the equation belongs to a backward pass."""
    return core.is_under(eqn, "transpose")


def module_of(equations: Sequence[JaxprEqn]) -> str:
    """Returns the named scopes of nested equations, which is the path of a Flax module."""
    path: list[str] = []
    for eqn in equations:
        names = [name for name in core.scopes_of(eqn) if name != core.UPDATE_SCOPE]
        # A backward pass names the scopes again, from the root, after those of its own call.
        root = (path or names)[:1]
        path += [name for name in names if name not in _JAX_SCOPES and "->" not in name]
        path = path[max((i for i, name in enumerate(path) if [name] == root), default=0) :]
    return "/".join(path)


def users_frame(equations: Sequence[JaxprEqn]) -> Frame | None:
    """Returns the innermost call in the user's code, or failing that in a package of theirs."""
    frames = [
        frame
        for frame in _calls(equations)
        if not frame.is_in(*_LIBRARIES) and not frame.code.co_filename.startswith("<frozen")
    ]
    own = (frame for frame in frames if not frame.is_in(_STANDARD, *_INSTALLED))
    return next(itertools.chain(own, (f for f in frames if f.is_in(*_INSTALLED))), None)


def library_function(equations: Sequence[JaxprEqn]) -> str | None:
    """Names the innermost public function of Flax, optax or this package around an equation."""
    for frame in _calls(equations):
        name = frame.code.co_qualname.partition(".<locals>")[0]
        library = next(filter(frame.is_in, _LIBRARIES[1:]), None)
        if library and not name.startswith("_") and not frame.is_in(_PACKAGE / "_internal"):
            return f"{library.name}'s {name}"
    return None


def jax_function(equations: Sequence[JaxprEqn]) -> str | None:
    """Names the outermost compiled function of JAX's own around an equation, such as `norm`."""
    name = None
    for eqn, inner in reversed(list(itertools.pairwise(equations))):
        if not all(frame.is_in(_JAX, _STANDARD) for frame in _own(inner) if _is_code(frame)):
            break
        name = eqn.params["name"].lstrip("_") if eqn.primitive.name == "jit" else name
    return name


def forward_operation(jaxpr: core.Jaxpr, eqn: JaxprEqn) -> str:
    """Names the operation that an equation helps to differentiate: the first of the same call."""

    def call_of(eqn: JaxprEqn) -> list[Frame]:
        return list(itertools.islice(filter(_is_model_code, _frames(eqn)), 2))

    call = call_of(eqn)
    alike = (e for e in _operations(jaxpr) if e.primitive.name not in _PREPARATIONS)
    return str(next((e for e in alike if call and call_of(e) == call), eqn).primitive.name)


def _operations(jaxpr: core.Jaxpr) -> Iterator[JaxprEqn]:
    for eqn in jaxpr.eqns:
        if core.bodies(eqn):
            yield from itertools.chain(*map(_operations, jaxprs_in_params(eqn.params)))
        else:
            yield eqn


def _is_code(frame: Frame) -> bool:
    return not frame.is_in(_PACKAGE / "_internal")


def _is_model_code(frame: Frame) -> bool:
    return not frame.is_in(_JAX) or frame.is_in(*_JAX_FUNCTIONS)


def _frames(eqn: JaxprEqn) -> Iterator[Frame]:
    """Yields the calls from the innermost outward, as far as the loop that traced the step."""
    if (traceback := eqn.source_info.traceback) is not None:
        frames = map(Frame, *traceback.raw_frames())
        yield from itertools.takewhile(lambda f: not f.is_in(_PACKAGE / "training"), frames)


def _own(eqn: JaxprEqn) -> Iterator[Frame]:
    """Yields the calls inside the equation's own jaxpr.

    JAX caches a traced function, so the calls around it may be those of another use of it.
    """
    return itertools.takewhile(
        lambda frame: not frame.code.co_name.startswith("trace_to_jaxpr"), _frames(eqn)
    )


def _calls(equations: Sequence[JaxprEqn]) -> Iterator[Frame]:
    return itertools.chain(*map(_own, reversed(equations[1:])), _frames(equations[0]))
