"""An ONNX optimizer that checks its own result."""
