"""Runs every code block of the manual, and every example in a docstring."""

import doctest
import importlib
import pkgutil

import pytest

import flax_extra
from tests.pages import ROOT, blocks, run_page
from tests.toys import run_python

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]  # test_recipes.py runs the rest.
MODULES = [found.name for found in pkgutil.walk_packages(flax_extra.__path__, "flax_extra.")]


@pytest.mark.slow
@pytest.mark.parametrize("page", [p for p in PAGES if any(blocks(p))], ids=lambda page: page.stem)
def test_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page(page)


@pytest.mark.slow
def test_docstring_examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    results = [doctest.testmod(importlib.import_module(name)) for name in MODULES]
    assert sum(result.attempted for result in results) > 20
    assert sum(result.failed for result in results) == 0


@pytest.mark.slow
def test_importing_starts_no_back_end_and_sets_no_option():
    code = """
        import importlib, os, sys
        import flax.linen, flax.nnx, jax, optax

        options, environment = dict(jax.config.values), os.environ.get("XLA_FLAGS")
        for name in sys.argv[1:]:
            importlib.import_module(name)
        assert all(jax.config.values[name] == value for name, value in options.items())
        assert os.environ.get("XLA_FLAGS") == environment
        assert not {"matplotlib", "openml", "pandas", "sklearn", "torch"} & set(sys.modules)
        os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=3"
        jax.config.update("jax_platforms", "cpu")
        print(jax.device_count("cpu"))
    """
    result = run_python(code, *[name for name in MODULES if "openml" not in name])
    assert result.stdout == "3\n", result.stderr
