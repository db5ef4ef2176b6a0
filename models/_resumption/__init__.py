"""Identifying a run of `fit`, and resuming it from its checkpoint."""
