"""The built-in passes, by topic."""
