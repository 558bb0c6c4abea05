"""Seeded random graphs, made of the patterns that rules look for and of their near misses."""
