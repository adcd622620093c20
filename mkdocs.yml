site_name: keepstep
site_description: Checkpointing that lets model training survive interruption
site_dir: build/site
use_directory_urls: false

theme:
  name: material
  font: false  # The site loads nothing from other hosts.
  features: [content.code.copy, navigation.footer, navigation.tabs, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default, primary: teal}
    - {media: "(prefers-color-scheme: dark)", scheme: slate, primary: teal}

extra_css: [extra.css]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - toc: {permalink: true, toc_depth: 4}
  - pymdownx.highlight
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_section_style: list
            group_by_category: false
            heading_level: 3
            line_length: 80
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_heading: true
            show_root_full_path: false
            show_overloads: false
            show_source: false

nav:
  - Home: index.md
  - Tutorial:
      - tutorial/resume.md
      - tutorial/best-model.md
  - How-to:
      - how-to/from-torch-save.md
      - how-to/lightning.md
      - how-to/transformers.md
      - how-to/accelerate.md
      - how-to/deepspeed.md
      - how-to/mindspore.md
      - how-to/several-gpus.md
      - how-to/clusters.md
      - how-to/s3.md
      - how-to/hydra.md
      - how-to/notebooks.md
      - how-to/rollback-and-export.md
      - how-to/interval.md
      - how-to/cheaper-saves.md
      - how-to/drill.md
      - how-to/troubleshooting.md
  - Concepts:
      - concepts/saving.md
      - concepts/exact-resume.md
      - concepts/interval.md
      - concepts/failures.md
      - concepts/distributed.md
  - Reference:
      - reference/api.md
      - reference/cli.md
      - reference/supported.md
      - reference/loops.md
      - reference/loaders.md
      - reference/changed-settings.md
      - reference/policies.md
      - reference/trainers.md
      - reference/mindspore.md
      - reference/distributed.md
      - reference/storage.md
      - reference/recovery.md
      - reference/memory-and-gpus.md
      - reference/existing-files.md
      - reference/report.md
      - reference/planning.md
      - reference/drill.md
      - reference/format.md
      - reference/benchmarks.md
      - reference/glossary.md
  - Contributing:
      - contributing/architecture.md
      - contributing/extending.md
      - contributing/tests.md
