"""Where this process's output goes, and how a name is made safe to show there."""

import sys

import jax


def is_main_process() -> bool:
    """Whether this is the one process that prints, plots, sends and writes."""
    return jax.process_index() == 0


def in_notebook() -> bool:
    """Whether the code runs in a Jupyter kernel."""
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def printable(name: str) -> str:
    """Spells out line breaks, terminal escapes and other control characters."""
    if name.isprintable():
        return name
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in name)
