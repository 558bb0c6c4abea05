"""A report as text in each format, from the blocks that `content.py` gives."""
