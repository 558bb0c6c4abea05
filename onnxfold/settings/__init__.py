"""Options, the config file and the names of outputs. Importing this loads neither numpy nor onnx."""
