# The linters of .ci/run. They come from the active environment, since mypy and lint-imports
# need the project's own dependencies.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: ruff check
        language: system
        pass_filenames: false
      - id: ruff-format
        name: ruff format
        entry: ruff format --check
        language: system
        pass_filenames: false
      - id: mypy
        name: mypy
        entry: mypy
        language: system
        files: ^(flax_extra/|pyproject\.toml$)
        pass_filenames: false
      - id: lint-imports
        name: lint-imports
        entry: lint-imports
        language: system
        files: ^(flax_extra/|pyproject\.toml$)
        pass_filenames: false
