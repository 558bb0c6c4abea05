"""Numeric comparison of two models."""
