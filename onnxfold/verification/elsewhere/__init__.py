"""Run a candidate in the runtime that it is meant for, and find the node that fails there."""
