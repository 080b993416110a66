site_name: jaxnet
theme: readthedocs
markdown_extensions: [tables, fenced_code]
hooks: [.ci/reference.py]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
            merge_init_into_class: true
            extensions: [".ci/reference.py:FenceExamples"]
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            separate_signature: true
            show_source: false
            show_bases: false
nav:
  - index.md
  - simulate.md
  - memories.md
  - capacity.md
  - attractors.md
  - trained.md
  - bifurcations.md
  - linear.md
  - balanced.md
  - own-model.md
  - extending.md
  - tuning.md
  - files.md
  - sweeps.md
  - validation.md
  - speed.md
  - benchmarks.md
  - reference.md
