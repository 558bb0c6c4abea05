"""Shape arithmetic, and operators that provably do nothing."""
