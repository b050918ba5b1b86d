site_name: flax_extra
site_description: A training library for JAX and Flax

theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]

nav:
  - Tour: index.md
  - Guides:
      - training.md
      - data.md
      - evaluation.md
      - checkpoints.md
      - reporting.md
      - stages.md
      - combinators.md
      - devices.md
      - precision.md
      - singd.md
      - nnx.md
      - cross-validation.md
      - openml.md
      - models.md
      - benchmarking.md
      - demo.md
      - coming-from.md
  - Reference:
      - reference/loops.md
      - reference/stages.md
      - reference/optimizers.md
      - reference/data.md
      - reference/experiments.md
      - checkpoint-format.md
  - About:
      - performance.md
      - limits.md
      - architecture.md

validation:
  omitted_files: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            show_bases: false
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            members_order: source
            filters: ["!^_", "^__call__$"]
