"""Looks inside jaxprs."""

from jax.extend.core import jaxprs_in_params


def equations(jaxpr):
    """Every equation, at any depth."""
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in jaxprs_in_params(eqn.params):
            yield from equations(inner)


def products_in(jaxpr):
    """The matrix products and convolutions, at any depth."""
    names = ("dot_general", "conv_general_dilated")
    return [eqn for eqn in equations(jaxpr) if eqn.primitive.name in names]


def operand_types(jaxpr):
    """The names of the types that matrix products and convolutions take."""
    return {var.aval.dtype.name for eqn in products_in(jaxpr) for var in eqn.invars}


def product_types(jaxpr):
    """The names of the types that matrix products and convolutions take and give."""
    products = products_in(jaxpr)
    return {var.aval.dtype.name for eqn in products for var in (*eqn.invars, *eqn.outvars)}
