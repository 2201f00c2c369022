site_name: steerx
site_dir: build/site
strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme: readthedocs

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false  # read the source, and import nothing
            docstring_options:
              warn_missing_types: false
              warn_unknown_params: false  # one entry may describe several arguments
            docstring_section_style: list
            filters: ["!^_", "!^join"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_source: false

nav:
  - index.md
  - tutorial.md
  - Guides:
      - guides/instruction.md
      - guides/examples.md
      - guides/detoxify.md
      - guides/classifier.md
      - guides/sae.md
      - guides/vectors.md
      - guides/strength.md
      - guides/reports.md
      - guides/gates.md
      - guides/reading.md
      - guides/conversations.md
      - guides/pipeline.md
      - guides/fast-guidance.md
      - guides/bulk.md
      - guides/serve.md
      - guides/vllm.md
      - guides/export.md
      - guides/share.md
      - guides/own-control.md
      - guides/steerability.md
  - concepts.md
  - Reference:
      - reference/cli.md
      - reference/server.md
      - reference/data.md
      - reference/files.md
      - reference/controls.md
      - reference/fitting.md
      - reference/vectors.md
      - reference/processors.md
      - reference/probes.md
      - reference/saes.md
      - reference/measuring.md
      - reference/ops.md
  - Results:
      - results/instructions.md
      - results/examples.md
      - results/fits.md
      - results/gates.md
      - results/experiments.md
      - results/saes.md
      - results/export.md
      - results/exact-sasa.md
      - results/heads.md
      - results/serving.md
      - results/ops.md
      - results/gpu.md
      - results/speed.md
  - Internals:
      - internals/architecture.md
      - internals/generation.md
      - internals/kernels.md
      - internals/cuda.md
  - contributing.md
