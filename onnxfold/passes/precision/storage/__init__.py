"""Weights in fewer bytes, with no loss. `--shrink` turns these passes on."""
