site_name: poptorch_like
strict: true
nav:
  - index.md
  - guide.md
  - torch-compile.md
  - models.md
  - performance.md
  - precision.md
  - apex.md
  - parallelism.md
  - executables.md
  - gpu.md
  - debugging.md
  - limits.md
  - methods.md
  - compatibility.md
  - extending.md
  - operators.md
  - architecture.md
  - reference.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            filters: ["!^_"]
            inherited_members: true
            merge_init_into_class: true
            show_if_no_docstring: true
            show_root_heading: true
            show_source: false
