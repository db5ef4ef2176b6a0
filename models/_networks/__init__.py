"""The ready-made networks."""
