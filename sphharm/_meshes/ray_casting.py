"""Ray casting, which converts a mesh to signals on the sphere that encloses it."""

import math
import os
import weakref
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial import ConvexHull

from orthoharm import backend
from orthoharm.backend.jit.decorators import jit_kernel
from orthoharm.backend.tables import make_readonly
from orthoharm.backend.validation import check_memory
from orthoharm.sphharm._coefficients.layout import check_vectors
from orthoharm.sphharm._meshes.readers import extract_polygons, import_mesh_extra, read_polygons
from orthoharm.sphharm._meshes.triangulation import triangulate_polygons
from orthoharm.sphharm._rotation.api import as_rotation_matrices
from orthoharm.sphharm._s2.base import Transform

CHANNEL_COUNT = 6  # three for the mesh, and three for its convex hull
_MESH_RADIUS = 0.99  # relative to the sphere on which the rays start
_MIN_FACE_ASPECT_RATIO = 1e-9  # height over length; a thinner face has no reliable normal
# Grids and man-made shapes share planes of symmetry, so many rays hit an edge exactly. An offset
# above the rounding error of float32 makes them hit the same face in any units.
_RAY_ORIGIN_OFFSET = 1e-6 * np.sqrt([2.0, 5.0, 11.0])
_rays_by_transform = weakref.WeakKeyDictionary[Transform, tuple[np.ndarray, np.ndarray]]()


def cast_rays(
    mesh: Any, s2: Transform, *, rotation: Any = None, shift: ArrayLike = (0, 0, 0)
) -> np.ndarray:
    """Cast a ray from each point x of a grid through the centre of a mesh and of its convex hull.

    The mesh is translated so that the centroid of its surface is at the origin, and scaled so that
    its farthest point is at radius 0.99. The result is therefore independent of units and position.
    It is also independent of winding, repeated faces, faces without area and unused vertices.
    Embree finds the faces that are hit, and the values are then computed in float64.

    Parameters
    ----------
    mesh : trimesh.Trimesh, trimesh.Scene or path
        A mesh, or an OFF, OBJ, PLY, STL or GLB file. It need not be closed or connected.
    s2 : Transform
        Defines the grid: a `SphereTransform`, or any other `Transform`.
    rotation : scipy.spatial.transform.Rotation or array, shape (3, 3), optional
        Rotates the mesh first.
    shift : array, shape (..., 3)
        Then translates the mesh from the centre, in units of its radius, before it is scaled. Each
        shift gives another view of the shape, for augmentation.

    Returns
    -------
    numpy.ndarray, shape ``(..., 6, *s2.shape)``
        The distance to the first hit, ``|n . x|`` and ``|n x x|`` for the unit normal n there, and
        then the same three for the hull. A ray continues past the centre. A miss gives (1, 0, 0).

    Raises
    ------
    ValueError
        With the file name and the cause, if the mesh is invalid or has no faces.
    """
    matrix, shifts = check_settings(s2, rotation, shift)
    if matrix.size != 9:
        raise ValueError(f"one mesh takes one rotation; got a batch of shape {matrix.shape[:-2]}")
    view_count = shifts.size // 3
    check_memory((48.0 * view_count + 80) * math.prod(s2.shape), f"casting {s2.shape} rays")
    path = Path(mesh) if isinstance(mesh, str | os.PathLike) else None
    try:
        polygons = read_polygons(path) if path else extract_polygons(mesh)
        vertices, faces = _remove_duplicates(*_triangulate_mesh(*polygons))
        vertices, faces, planes = _normalize_mesh(vertices @ matrix.reshape(3, 3).T, faces)
    except ValueError as error:
        raise ValueError(f"cannot cast {path or 'the mesh'}: {error}") from error
    # Qhull needs four points that are not coplanar. QJ perturbs a flat mesh by about 1e-11, and
    # the origin is the fourth point for a single triangle.
    hull = ConvexHull(np.vstack([vertices, np.zeros(3)]), qhull_options="QJ")
    surfaces = (
        (_build_scene(vertices, faces), planes),
        (_build_scene(*_remove_unused_vertices(hull.points, hull.simplices)), hull.equations),
    )
    points, directions = _get_rays(s2)
    channels = np.empty((view_count, 2, 3, len(points)))
    for offset, view in zip(shifts.reshape(-1, 3), channels, strict=True):
        # Translating and scaling the sphere instead of the mesh lets all views share the scenes.
        radius = np.linalg.norm(vertices + offset, axis=1).max() / _MESH_RADIUS
        origins = _compute_ray_origins(points, radius, _RAY_ORIGIN_OFFSET - offset)
        for (scene, equations), out in zip(surfaces, view, strict=True):
            scaled_planes = np.c_[equations[:, :3], equations @ np.r_[-offset, 1] / radius]
            _compute_hit_channels(points, scene.run(origins, directions), scaled_planes, out)
    return channels.reshape(*shifts.shape[:-1], CHANNEL_COUNT, *s2.shape)


def check_settings(s2: Any, rotation: Any, shift: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Validate the arguments of `cast_rays`, and return the rotation matrices and the shifts."""
    if not isinstance(s2, Transform):
        raise TypeError(
            f"s2 must be a Transform, such as a SphereTransform; got {type(s2).__name__}"
        )
    shifts = backend.to_host(check_vectors(shift, "shift")).astype(float)
    if not (max_shift := abs(shifts).max(initial=0)) <= 1:
        raise ValueError(f"shift is in units of the mesh's radius, from -1 to 1; got {max_shift}")
    return backend.to_host(
        as_rotation_matrices(np.eye(3) if rotation is None else rotation)
    ), shifts


def _triangulate_mesh(
    vertices: np.ndarray, groups: list[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Validate the polygons in `groups`, and return the vertices and faces of their triangles."""
    vertices = np.asarray(vertices, float)
    groups = [np.asarray(group) for group in groups if len(group) and group.shape[1] > 2]
    if not groups:
        raise ValueError("it has no faces")
    corners = np.concatenate(groups, axis=None)
    if not 0 <= corners.min() <= corners.max() < len(vertices):
        raise ValueError(f"a face refers to a vertex that is not among its {len(vertices):,}")
    if corners.dtype.kind == "f" and (fractions := corners[corners % 1 != 0]).size:
        raise ValueError(f"a face refers to the vertex {fractions[0]}, which is not an integer")
    corners = corners.astype(int)
    groups = [group.astype(int) for group in groups]
    if not (is_finite := np.isfinite(vertices).all(axis=1)[corners]).all():
        vertex = vertices[corners[~is_finite][0]]
        raise ValueError(f"a face has the vertex {vertex}, which is not finite")
    return _remove_unused_vertices(
        vertices, np.vstack([triangulate_polygons(vertices, group) for group in groups])
    )


def _remove_unused_vertices(
    vertices: np.ndarray, faces: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Drop the vertices that are in no face, and renumber `faces`."""
    is_used = np.bincount(faces.ravel(), minlength=len(vertices)) > 0
    return vertices[is_used], (np.cumsum(is_used) - 1)[faces]


def _remove_duplicates(vertices: np.ndarray, faces: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Drop repeated vertices and faces. A two-sided face would count twice in the centroid."""
    vertices, new_indices = _find_unique_rows(vertices)
    return vertices, _find_unique_rows(np.sort(new_indices[faces], axis=1))[0]


def _find_unique_rows(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Compute ``np.unique(rows, axis=0, return_inverse=True)`` much faster, in another order."""
    order = np.lexsort(rows.T)
    inverse = np.empty(len(rows), int)
    rows = rows[order]
    is_new = np.r_[True, (rows[1:] != rows[:-1]).any(axis=1)]
    inverse[order] = np.cumsum(is_new) - 1
    return rows[is_new], inverse


def _normalize_mesh(vertices: np.ndarray, faces: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the vertices centred and scaled to radius 1, the faces with area, and their planes."""
    vertices = vertices / (abs(vertices).max() or 1)  # prevents overflow in the squared areas
    a, b, c = vertices[faces.T]
    normals = np.cross(b - a, c - a)
    areas = np.linalg.norm(normals, axis=1)
    has_area = areas > _MIN_FACE_ASPECT_RATIO * (np.vecdot(b - a, b - a) + np.vecdot(c - a, c - a))
    if not has_area.any():
        raise ValueError("none of its faces has any area")
    vertices, faces = _remove_unused_vertices(vertices, faces[has_area])
    vertices -= areas @ (a + b + c) / (3 * areas.sum())
    vertices /= np.linalg.norm(vertices, axis=1).max()
    normals = normals[has_area] / areas[has_area, None]
    return vertices, faces, np.c_[normals, -np.vecdot(normals, vertices[faces[:, 0]])]


def _build_scene(vertices: np.ndarray, faces: np.ndarray) -> Any:
    """Build an Embree scene in robust mode, unlike trimesh, so that no ray passes between faces."""
    scene = import_mesh_extra("embreex.rtcore_scene").EmbreeScene(robust=True)
    add_mesh = import_mesh_extra("embreex.mesh_construction").TriangleMesh
    add_mesh(scene, vertices.astype(np.float32), faces.astype(np.int32))
    return scene


def _get_rays(s2: Transform) -> tuple[np.ndarray, np.ndarray]:
    """Return the grid points and the float32 ray directions, cached for the lifetime of `s2`."""
    if s2 not in _rays_by_transform:
        points = make_readonly(s2.points.reshape(-1, 3))
        _rays_by_transform[s2] = points, -points.astype(np.float32)
    return _rays_by_transform[s2]


@jit_kernel
def _compute_ray_origins(points: np.ndarray, radius: float, center: np.ndarray) -> np.ndarray:
    origins = np.empty(points.shape, np.float32)
    for i in range(len(points)):
        for axis in range(3):
            origins[i, axis] = center[axis] + radius * points[i, axis]
    return origins


@jit_kernel
def _compute_hit_channels(
    points: np.ndarray, hits: np.ndarray, planes: np.ndarray, out: np.ndarray
) -> None:
    """Fill three channels of `out`, given the plane ``n . p + offset = 0`` that each ray hits."""
    for i, hit in enumerate(hits):
        if hit < 0:
            out[0, i], out[1, i], out[2, i] = 1, 0, 0
            continue
        x, y, z = points[i, 0], points[i, 1], points[i, 2]
        a, b, c, offset = planes[hit, 0], planes[hit, 1], planes[hit, 2], planes[hit, 3]
        cosine = a * x + b * y + c * z
        # The offset ray can graze a face whose plane the exact ray meets far away, or never.
        out[0, i] = 1 + (min(max(offset / cosine, -_MESH_RADIUS), _MESH_RADIUS) if cosine else 0)
        out[1, i] = abs(cosine)
        out[2, i] = math.sqrt((b * z - c * y) ** 2 + (c * x - a * z) ** 2 + (a * y - b * x) ** 2)
