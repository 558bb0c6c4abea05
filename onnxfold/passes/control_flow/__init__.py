"""The bodies of If, Loop and Scan, and sequences."""

from onnxfold.passes.control_flow import branch_ends, branches, loops, sequences

__all__ = ["branch_ends", "branches", "loops", "sequences"]
