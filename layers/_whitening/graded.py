"""The eigendecomposition of a covariance whose features differ widely in scale, on the host.

An ordinary solver has errors relative to the largest eigenvalue, so it loses a feature in small
units. Here the rank comes from the correlation matrix, and the eigenvalues from a Jacobi SVD of a
factor, whose accuracy does not depend on the scaling of the rows.
"""

import numpy as np
from scipy.linalg import lapack

_FACTOR_PRECISION = 2.0**-48  # of a row of the factor, relative to its feature's deviation
# SciPy's codes for JOBA='F' (full pivoting), JOBU='F' (a complete basis) and JOBP='N'
_JACOBI_OPTIONS = {"joba": 2, "jobu": 1, "jobp": 0}


def decompose_graded(
    covariance: np.ndarray, noise: np.ndarray, relative_floor: float, tolerance: float
) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the ascending eigenvalues and the eigenvectors of a float64 `covariance` (d, d).

    `noise` (d,) is the variance that rounding adds to each feature. Directions whose eigenvalue in
    the correlation matrix is below `relative_floor` times the largest are null, and get 0. If one
    is below ``-tolerance`` times the largest, the small entries are themselves rounding errors, and
    the result is None.
    """
    size = len(covariance)
    variances = covariance.diagonal()
    is_varying = variances > noise
    deviations = np.sqrt(variances * is_varying)
    scales = is_varying / np.where(is_varying, deviations, 1)
    values, vectors = np.linalg.eigh(scales[:, None] * covariance * scales)
    kept = values > relative_floor * values[-1] + (noise * scales * scales) @ vectors**2
    if values[0] < -tolerance * values[-1] or not kept.any():
        return None
    factor = deviations[:, None] * vectors[:, kept] * np.sqrt(values[kept])
    workspace_size = 2 * size * (size + 4)
    singular_values, axes, _, scaling, _, status = lapack.dgejsv(
        factor, lwork=workspace_size, **_JACOBI_OPTIONS
    )
    if status:
        raise np.linalg.LinAlgError(f"the Jacobi SVD of a covariance failed with info={status}")
    values = np.pad((scaling[0] / scaling[1] * singular_values) ** 2, (0, size - kept.sum()))
    values *= values > (noise + _FACTOR_PRECISION**2 * deviations**2) @ axes**2
    return values[::-1], axes[:, ::-1]
