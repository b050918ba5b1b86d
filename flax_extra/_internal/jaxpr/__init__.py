"""All the code that reads jaxpr equations, and so depends on JAX's internals."""
