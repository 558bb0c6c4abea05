"""The rule registry, the builder and the worklist driver."""
