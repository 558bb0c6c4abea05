"""`--tune`: time exact alternatives as whole plans, and keep those that win."""
