"""Data movement and control flow."""
