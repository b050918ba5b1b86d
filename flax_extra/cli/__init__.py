"""The `flax-extra` command."""

from flax_extra.cli._main import main

__all__ = ["main"]
