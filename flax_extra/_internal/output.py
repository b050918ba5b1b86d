"""Where this process's output goes, and how names, numbers and tables are shown there."""

import functools
import html
import inspect
import re
import sys
from collections.abc import Iterable, Sequence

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


def short_name(value: object) -> str:
    """Names a function, a module or a stage inside another `repr`: one line, with no address."""
    if isinstance(value, functools.partial):
        arguments = [short_name(given) for given in (value.func, *value.args)]
        arguments += [f"{name}={short_name(given)}" for name, given in value.keywords.items()]
        return f"partial({', '.join(arguments)})"
    if inspect.ismethod(value):
        return f"{type(value.__self__).__name__}.{value.__name__}"
    name = getattr(value, "__name__", None)
    if isinstance(name, str):
        return name
    text = repr(value)
    if len(text) <= 200 and "\n" not in text and " at 0x" not in text:
        return text
    call = re.match(r"(\w+)\(", text)
    return f"{call[1] if call else type(value).__name__}(...)"


def text_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Returns a table for a terminal, in which every cell stays text."""
    lines = [list(map(printable, cells)) for cells in [header, *rows]]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, cells, widths)).rstrip() for cells in lines)


def html_table(header: Sequence[str], rows: Iterable[Sequence[str]], caption: str = "") -> str:
    """Returns a table for a notebook, in which every cell stays text."""

    def line(tag: str, cells: Sequence[str]) -> str:
        content = "".join(f"<{tag}>{_escaped(cell)}</{tag}>" for cell in cells)
        return f"<tr>{content}</tr>"

    title = f'<caption style="white-space: nowrap">{_escaped(caption)}</caption>' if caption else ""
    body = "".join(line("td", row) for row in rows)
    # The classes keep MathJax from reading dollar signs as TeX.
    return (
        f'<table class="tex2jax_ignore mathjax_ignore">{title}'
        f"<thead>{line('th', header)}</thead><tbody>{body}</tbody></table>"
    )


def _escaped(text: str) -> str:
    return html.escape(printable(text))
