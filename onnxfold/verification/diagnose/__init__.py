"""Where two models part on one feed, and whether rounding explains it. `diagnosis.py` calls the others."""
