"""Operators that a device lacks, rewritten into those it has."""
