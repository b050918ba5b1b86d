"""A Griffe extension that keeps private names out of the API reference's types."""

import dataclasses

import griffe

DOCUMENTED_ALIASES = "flax_extra.typing."
# What users know a private class as.
STAND_INS = {
    "Curvature": "flax_extra.typing.PyTree",
    "Every": "flax_extra.typing.Stage",
    "Factors": "flax_extra.typing.PyTree",
    "Plan": "typing.Hashable",
    "Reader": "flax_extra.checkpoint.CheckpointFileReader",
    "Splitter": "sklearn.model_selection.BaseCrossValidator",
}
MADE_BY_THE_LIBRARY = ["checkpoint.Runs", "cross_validation.FittedLearner"]


class PublicTypes(griffe.Extension):
    def on_package(self, *, pkg, **kwargs):
        for path in MADE_BY_THE_LIBRARY:
            pkg[path].final_target.del_member("__init__")
        spell_out_members(pkg, pkg)


def spell_out_members(scope, package):
    for member in scope.members.values():
        if member.is_alias:
            continue
        if member.is_function:
            member.returns = spelled_out(member.returns, package)
            for parameter in member.parameters:
                parameter.annotation = spelled_out(parameter.annotation, package)
        elif member.is_attribute:
            member.annotation = spelled_out(member.annotation, package)
        else:
            spell_out_members(member, package)


def spelled_out(annotation, package, inside=()):
    """Replaces each private alias by its definition. `inside` has those being replaced."""
    if isinstance(annotation, list | tuple):
        return [spelled_out(part, package, inside) for part in annotation]
    if not isinstance(annotation, griffe.Expr):
        return annotation
    if not isinstance(annotation, griffe.ExprName | griffe.ExprAttribute):
        parts = {
            field.name: spelled_out(getattr(annotation, field.name), package, inside)
            for field in dataclasses.fields(annotation)
        }
        return dataclasses.replace(annotation, **parts)
    path = annotation.canonical_path
    if not path.startswith(f"{package.name}.") or path.startswith(DOCUMENTED_ALIASES):
        return annotation
    if ".jax_internals." in path:  # JAX's own names, which Griffe has not loaded.
        return annotation
    if path in inside:
        return "..."
    try:
        target = package.modules_collection[path]
    except KeyError:  # A name that Griffe cannot follow, such as a ParamSpec's `args`.
        return annotation
    if target.name in STAND_INS:
        module, _, name = STAND_INS[target.name].rpartition(".")
        return griffe.ExprName(name, module)
    if not target.is_attribute or isinstance(target.value, griffe.ExprCall):  # A class or TypeVar.
        return annotation
    return spelled_out(target.value, package, (*inside, path))
