"""Load, rewrite, export, verify."""
