"""Readers of data sets, and retrieval metrics."""
