"""Optimisers, their update kernel, learning-rate schedules and gradient clipping."""
