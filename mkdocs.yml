site_name: sb3_arena
site_dir: build/manual
use_directory_urls: false
theme: readthedocs
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
not_in_nav: source/**
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn
markdown_extensions: [tables, fenced_code]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: sphinx
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            merge_init_into_class: true
            show_root_heading: true
            show_root_full_path: false
            show_bases: false
            show_source: false

nav:
  - Overview: index.md
  - Start here:
      - tutorial.md
      - own-env.md
      - policies.md
      - multi-agent.md
      - self-play.md
  - Algorithms:
      - cem.md
      - reinforce.md
      - maddpg.md
      - models.md
      - symmetry.md
  - Envs:
      - envs.md
      - pong.md
      - tennis.md
      - unity.md
      - udacity.md
  - Experiments:
      - commands.md
      - evaluating.md
      - results.md
      - configs.md
      - run-folders.md
      - tuning.md
      - ray.md
      - export.md
      - rl-zoo.md
  - Reference:
      - api.md
      - benchmarks.md
      - code-map.md
      - changelog.md
