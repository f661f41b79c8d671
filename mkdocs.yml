# `make docs` builds the manual and the API reference into site/.
# There is no `nav`, so every page under docs/ appears, under its first heading.
site_name: idag-jax
strict: true
use_directory_urls: false # The pages open from disk, with no server.

theme:
  name: readthedocs
  highlightjs: false # It would load from another host.
  navigation_depth: 2

validation:
  absolute_links: warn
  anchors: warn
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
