site_name: flax_extra
site_description: A training library for JAX and Flax

theme:
  name: material
  font: false
  # With the contents in the left column, a code block has room for 100 characters.
  features: [navigation.sections, toc.integrate, content.code.copy]

nav:
  - Start:
      - Tour: index.md
      - coming-from.md
      - demo.md
  - Train:
      - training.md
      - data.md
      - custom-steps.md
      - fine-tuning.md
      - language-models.md
      - evaluation.md
      - nnx.md
  - Watch and keep a run:
      - reporting.md
      - checkpoints.md
      - preemption.md
      - divergence.md
      - stages.md
      - combinators.md
  - Scale up:
      - memory.md
      - accumulation.md
      - devices.md
      - processes.md
      - precision.md
      - singd.md
  - Experiment:
      - runs.md
      - cross-validation.md
      - openml.md
      - models.md
      - benchmarking.md
  - Recipes:
      - Overview: recipes/index.md
      - GAN: recipes/gan.md
      - SAM: recipes/sam.md
      - VAE: recipes/vae.md
      - Diffusion: recipes/diffusion.md
      - Distillation: recipes/distillation.md
      - Physics-informed loss: recipes/physics.md
      - Graph network: recipes/graphs.md
      - Reduce on plateau: recipes/plateau.md
      - Instruction-tuning: recipes/instruction-tuning.md
      - DPO: recipes/dpo.md
      - Token budget: recipes/token-budget.md
      - Large token file: recipes/token-file.md
      - LoRA on your own model: recipes/lora.md
      - Learning-rate finder: recipes/rate-finder.md
      - Sweep with pruning: recipes/sweep.md
      - Transfer learning: recipes/transfer.md
      - Equinox, Keras and plain functions: recipes/other-libraries.md
      - ONNX: recipes/onnx.md
  - Reference:
      - reference/loops.md
      - reference/stages.md
      - reference/optimizers.md
      - reference/data.md
      - reference/experiments.md
      - reference/types.md
      - singd-paper.md
      - storage.md
      - data-position.md
      - log-files.md
      - checkpoint-format.md
  - About:
      - performance.md
      - optimizers-compared.md
      - limits.md
      - architecture.md

extra_css: [tables.css]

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
            extensions: [scripts/public_types.py]
            show_root_heading: true
            show_source: false
            show_bases: false
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_signature_annotations: true
            signature_crossrefs: true
            line_length: 80
            members_order: source
            filters: ["!^_", "^__call__$"]
