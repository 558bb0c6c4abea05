"""Patterns that one standard operator expresses."""
