"""Reading a model file, whose weights stay on disk."""
