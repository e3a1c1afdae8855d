site_name: gxflow
theme:
  name: material
  font: false
nav:
  - Concepts: index.md
  - Choosing a method: methods.md
  - Tasks:
      - Densities: densities.md
      - Simulation-based inference: inference.md
      - Sampling a density: sampling.md
      - Spaces: spaces.md
      - Categories and conditionals: joint.md
      - Images: images.md
      - Few-step sampling: few-step.md
      - Paths and couplings: transport.md
      - Tables and commands: tables.md
      - The Trainer: training.md
      - GPUs and several devices: devices.md
      - Files and export: files.md
  - Extending gxflow: extending.md
  - API: api.md
  - Troubleshooting: troubleshooting.md
  - From other libraries: names.md
  - Performance: performance.md
validation:
  links:
    anchors: warn
markdown_extensions:
  - pymdownx.superfences
  - pymdownx.arithmatex:
      generic: true
extra_javascript:
  - https://cdnjs.cloudflare.com/ajax/libs/mathjax/3.2.2/es5/tex-chtml.min.js
exclude_docs: "*.py"
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            heading_level: 3
            separate_signature: true
            members_order: source
