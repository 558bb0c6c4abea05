"""Arithmetic that merges, or folds into weights."""
