# The hooks that other repositories can use. This repository's own are in .pre-commit-config.yaml.
- id: onnxfold
  name: onnxfold
  description: Check that ONNX models load, optimize, verify, and meet their targets and budgets. Writes nothing.
  entry: onnxfold optimize --check --quiet
  language: python
  files: (?i)\.onnx$
  require_serial: true  # A batch chooses its own number of processes, by cores and memory.

- id: onnxfold-write
  name: onnxfold (write)
  description: Keep NAME.opt.onnx up to date beside each ONNX model.
  entry: onnxfold optimize --quiet
  language: python
  files: (?i)(?<!\.opt)\.onnx$
  require_serial: true
