"""Find out what an installed runtime computes rightly, and write that as a target."""
