# The manual as a site, which `make docs` builds. It loads nothing from any other host.
site_name: Feedline
site_dir: build/docs
use_directory_urls: false
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      # The anchors that GitHub gives to headings.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

hooks: [scripts/mkdocs_hooks.py]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [client, server]
          options:
            allow_inspection: false
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Overview: index.md
  - Tutorial:
      - tutorial.md
      - migrating.md
  - Recipes:
      - recipes/pretraining.md
      - recipes/alpaca.md
      - recipes/tools.md
      - recipes/translation.md
      - recipes/classification.md
      - recipes/preferences.md
      - recipes/images.md
      - recipes/callback.md
  - Reference:
      - Describing data:
          - jobs.md
          - data.md
          - modes.md
          - tokens.md
          - chats.md
          - supervised.md
          - media.md
          - hub.md
          - remote.md
          - streaming.md
      - Training:
          - load.md
          - loader.md
          - trainers.md
          - Other frameworks: parallel.md
          - errors.md
          - api.md
      - Changing and watching:
          - changes.md
          - cli.md
          - dashboard.md
          - monitoring.md
      - Running a server:
          - server.md
          - security.md
          - cache.md
          - docker.md
          - production.md
          - proxy.md
          - kubernetes.md
          - scaling.md
          - backup.md
          - upgrading.md
  - Internals:
      - architecture.md
      - guarantees.md
      - performance.md
      - Contributing: repository/CONTRIBUTING.md
