"""Inputs for a model, worked out from how its graph uses them."""
