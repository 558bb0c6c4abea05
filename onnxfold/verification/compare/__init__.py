"""The comparisons that a candidate must pass. `candidate.py` calls the others, in order."""
