"""The reference for inverse square roots."""

import numpy as np


def compute_reference_root(covariance, iterations):
    """Run the textbook coupled Newton-Schulz iteration, or use the eigenvalues if given None."""
    if iterations is None:
        values, vectors = np.linalg.eigh(covariance)
        return vectors / np.sqrt(values) @ vectors.T
    norm = np.linalg.norm(covariance)
    y = covariance / norm
    z = np.eye(len(covariance))
    for _ in range(iterations):
        t = (3 * np.eye(len(y)) - z @ y) / 2
        y = y @ t
        z = t @ z
    return z / np.sqrt(norm)
