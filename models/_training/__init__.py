"""The training loop, its steps and batches, and evaluation."""
