site_name: onnxval
theme:
  name: readthedocs
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
extra_css: [tables.css]
nav:
  - Overview: index.md
  - Tutorial: tutorial.md
  - Reading the answer: answer.md
  - Glossary: glossary.md
  - Guides:
      - CPU against GPU: cpu-and-gpu.md
      - Float16 and int8 models: conversions.md
      - Exports from PyTorch: exports.md
      - Your own kernels: your-kernels.md
      - Testing operators: operator-tests.md
      - Data sets: data-sets.md
      - In CI: ci.md
      - Runtimes: runtimes.md
      - Preprocessing: preprocessing.md
      - Recordings: recordings.md
      - Reproducers: reproducers.md
      - Extending: extending.md
  - Reference:
      - Command line: command-line.md
      - Python API: python-api.md
      - Inputs: inputs.md
      - Detections and flips: detections.md
      - The JSON report: report.md
      - The method: method.md
      - Allowances: allowances.md
      - Operators: operators.md
      - The triton provider: triton-provider.md
      - Exact kernels: kernels.md
      - Custom operators: custom-operators.md
      - Benchmarks: benchmarks.md
      - Real models: models.md
      - Architecture: architecture.md
      - Workers and taps: workers.md
