"""The bodies of If, Loop and Scan, and sequences."""

from onnxfold.passes.control_flow import definitions
