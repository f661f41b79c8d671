# `make docs` builds the manual and the API reference into site/.
site_name: idag-jax
strict: true
use_directory_urls: false # The pages open from disk, with no server.

nav:
  - Start:
      - Overview: index.md
      - choosing.md
  - Guides to the command:
      - your-data.md
      - training.md
      - tables.md
      - shortcuts.md
      - trained-model.md
      - studies.md
      - discovery.md
      - scaling.md
  - Guides to the library:
      - api.md
      - dag-layer.md
      - examples.md
  - Results:
      - results.md
  - Reference:
      - methods.md
      - settings.md
      - formats.md
      - reference/index.md
      - Changelog: changelog.md

not_in_nav: reference/*.md # The reference's index links to them.

theme:
  name: readthedocs # To search from disk, Material loads a script from another host.
  highlightjs: false # It would load from another host.
  navigation_depth: 2

validation:
  absolute_links: warn
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn

exclude_docs: |
  reference/*.py
  __pycache__/

hooks:
  - docs/reference/hooks.py

markdown_extensions:
  - pymdownx.highlight:
      noclasses: true # The theme has no style sheet for Pygments.
  - pymdownx.snippets:
      check_paths: true
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., data, benchmarks]
          options:
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
              warn_missing_types: false
            docstring_section_style: list
            extensions: [docs/reference/hooks.py:Examples]
            filters: ["!^_", "^__call__$"]
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
