"""Writing a model file, so that no failure loses one."""
