"""Runs the code blocks of a page of the manual."""

import re
import sys
import textwrap
import types
from pathlib import Path

ROOT = Path(__file__).parent.parent


def blocks(page):
    """Yields each block's code, padded so that a traceback gives the page's own line numbers."""
    text = page.read_text()
    for match in re.finditer(r"^ *```python\n(.*?)^ *```", text, re.MULTILINE | re.DOTALL):
        yield "\n" * text[: match.start(1)].count("\n") + textwrap.dedent(match[1])


def run_page(page):
    """Returns a module with the page's variables."""
    script = sys.modules["page"] = types.ModuleType("page")  # Dataclasses look their module up.
    for code in blocks(page):
        exec(compile(code, str(page), "exec"), vars(script))
    return script
