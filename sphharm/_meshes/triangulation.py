"""Triangulation of polygons in space, including concave ones."""

import numpy as np
import scipy.linalg

_AREA_TOLERANCE = 1e-12  # smaller areas count as zero, in a polygon scaled to size 1


def triangulate_polygons(vertices: np.ndarray, polygons: np.ndarray) -> np.ndarray:
    """Return triangles ``(n (k-2), 3)`` for `polygons` ``(n, k)``; both index `vertices`.

    A polygon becomes a fan about its first corner. If a triangle of that fan would have the
    opposite orientation, ear clipping is used instead.
    """
    triangles = polygons[:, _make_fan_indices(polygons.shape[1])]
    if polygons.shape[1] > 3:
        offsets = vertices[polygons] - vertices[polygons[:, :1]]
        offsets /= abs(offsets).max(axis=(1, 2), keepdims=True, initial=np.finfo(float).tiny)
        triangle_normals = np.cross(offsets[:, 1:-1], offsets[:, 2:])
        normals = triangle_normals.sum(axis=1)
        for i in np.flatnonzero(
            (np.matvec(triangle_normals, normals) < -_AREA_TOLERANCE).any(axis=1)
        ):
            # Project onto the polygon's plane, with axes that make it anticlockwise.
            x, y = scipy.linalg.null_space(normals[i, None]).T
            y = y * np.sign(np.cross(x, y) @ normals[i])
            triangles[i] = polygons[i, _clip_ears(offsets[i] @ (x + 1j * y))]
    return triangles.reshape(-1, 3)


def _make_fan_indices(corner_count: int) -> np.ndarray:
    return np.arange(1, corner_count - 1)[:, None] * [0, 1, 1] + [0, 0, 1]


def _clip_ears(z: np.ndarray) -> np.ndarray:
    """Triangulate the anticlockwise polygon `z` of the complex plane, usually in O(len(z)^2)."""
    remaining = np.arange(len(z))
    ears = []
    failure_count = 0
    while len(remaining) > 3 and failure_count < len(remaining):
        if _is_ear(z[remaining[:3]], z[remaining[3:]]):
            ears.append(remaining[:3])
            remaining = np.delete(remaining, 1)
            failure_count = 0
        else:
            failure_count += 1
        remaining = np.roll(remaining, -1)
    # A self-intersecting polygon can be left with more than three corners and no ear.
    return np.vstack([*ears, remaining[_make_fan_indices(len(remaining))]])


def _is_ear(corners: np.ndarray, others: np.ndarray) -> bool:
    """Whether three consecutive `corners` are collinear, or convex and enclose none of `others`."""
    edges = np.roll(corners, -1) - corners
    signed_area = (edges[0].conj() * edges[1]).imag
    offsets = others[:, None] - corners
    inside = ((edges.conj() * offsets).imag > -_AREA_TOLERANCE).all(axis=1)
    # Ignore duplicates of the corners: a polygon with a hole visits each end of its bridge twice.
    is_empty = not (inside & offsets.all(axis=1)).any()
    return bool(abs(signed_area) < _AREA_TOLERANCE or (signed_area > 0 and is_empty))
