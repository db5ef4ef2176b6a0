"""Saving and loading models in the checkpoint format."""
