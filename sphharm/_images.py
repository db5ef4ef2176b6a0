"""Projection of planar images onto the sphere."""

import math
from typing import Any, Literal, NamedTuple

import numpy as np

from orthoharm import autodiff, backend
from orthoharm.backend import Array
from orthoharm.backend.arrays import as_array, as_real
from orthoharm.backend.cuda import share
from orthoharm.backend.tables import cache_table, get_table_like, make_readonly
from orthoharm.backend.validation import check_choice, check_count, check_memory
from orthoharm.sphharm._coefficients.bases import change_basis
from orthoharm.sphharm._coefficients.layout import Basis, check_basis
from orthoharm.sphharm._rotation.api import as_rotation_matrices
from orthoharm.sphharm._s2.regular import SphereTransform

_MAX_CHUNK_SAMPLES = 2**22
_MAX_CHEAP_MATRIX_ELEMENTS = 2**20  # up to this size, the matrix is built for any batch
_MIN_EXTENT_RADIANS = 0.1
_MAX_STEREOGRAPHIC_EXTENT_RADIANS = 2.8
_MIN_DIVISOR = 1e-30  # avoids divisions by zero at the poles
_SOUTH_POLE_RADIUS = 1e-20  # nearer the south pole, a point has no azimuth and samples no pixel


class _Geometry(NamedTuple):
    """The placement of an image on the sphere."""

    height: int
    width: int
    pixel_scale: float
    """Pixels per unit of ``theta / 2``, or of ``tan(theta / 2)`` if stereographic."""
    is_stereographic: bool


@backend.RowKernel
def _sample_images_kernel(
    start: int,
    stop: int,
    source: Array,
    matrices: Array,
    points: Array,
    height: int,
    width: int,
    pixel_scale: float,
    is_stereographic: bool,
    is_adjoint: bool,
    out: Array,
) -> None:
    """Interpolate flattened images at the rotated `points`, or apply the adjoint of that."""
    for n in share(start, stop):
        r = matrices[n % len(matrices)]
        for i in range(out.shape[1]):
            out[n, i] = 0
        for point in range(len(points)):
            a, b, c = points[point, 0], points[point, 1], points[point, 2]
            x = r[0, 0] * a + r[1, 0] * b + r[2, 0] * c
            y = r[0, 1] * a + r[1, 1] * b + r[2, 1] * c
            z = r[0, 2] * a + r[1, 2] * b + r[2, 2] * c
            xy_length = max(math.sqrt(x * x + y * y), _MIN_DIVISOR)
            if is_stereographic:
                radius = xy_length / (1 + z + _MIN_DIVISOR)
            else:
                radius = math.acos(min(1.0, max(z, -1.0))) / 2
            column = (width - 1) / 2 + pixel_scale * radius * (x / xy_length)
            row = (height - 1) / 2 - pixel_scale * radius * (y / xy_length)
            is_in_image = -1 < row < height and -1 < column < width
            if not is_in_image or (z < 0 and xy_length < _SOUTH_POLE_RADIUS):
                continue
            top, left = int(row + 1) - 1, int(column + 1) - 1
            for i in range(max(top, 0), min(top + 2, height)):
                for j in range(max(left, 0), min(left + 2, width)):
                    weight = (1 - abs(row - i)) * (1 - abs(column - j))
                    if is_adjoint:
                        out[n, i * width + j] += weight * source[n, point]
                    else:
                        out[n, point] += weight * source[n, i * width + j]


@cache_table
def _get_sampling_grid(lmax: int, ring_count: int) -> tuple[SphereTransform, np.ndarray]:
    check_memory(200.0 * ring_count**2, f"sampling an image on {ring_count:,} rings")
    transform = SphereTransform(lmax, shape=(ring_count, 2 * ring_count))
    return transform, make_readonly(transform.points.reshape(-1, 3))


@autodiff.primitive
def _apply_projection(
    x: Array, matrices: Array, lmax: int, geometry: _Geometry, is_adjoint: bool
) -> Array:
    """Map flattened images to real coefficients in chunks, or apply the adjoint of that map."""
    # Two rings per pixel at the centre of the image keep aliasing below one per cent.
    ring_count = max(2 * lmax + 2, math.ceil(np.pi * geometry.pixel_scale))
    transform, points = _get_sampling_grid(lmax, ring_count)
    chunk_size = max(1, _MAX_CHUNK_SAMPLES // len(points))
    cost = 40 * len(points)
    results = []
    for start in range(0, max(len(x), 1), chunk_size):
        chunk = x[start : start + chunk_size]
        if is_adjoint:
            chunk = transform.synthesize(chunk) * get_table_like(transform.weights, x)[:, None]
            chunk = chunk.reshape(len(chunk), len(points))
        chunk_matrices = matrices[start : start + chunk_size] if len(matrices) > 1 else matrices
        shape = len(chunk), geometry.height * geometry.width if is_adjoint else len(points)
        inputs = chunk, chunk_matrices, points, *geometry, is_adjoint
        out = _sample_images_kernel(*inputs, like=x, shape=shape, dtype=x.dtype, cost=cost)
        if not is_adjoint:
            out = transform.analyze(out.reshape(len(out), *transform.shape))
        results.append(out)
    projected = np.concatenate(results)
    if is_adjoint:
        return projected
    # A non-finite pixel propagates even if no point samples it, as it does in the matrix product.
    return np.where(np.isfinite(x).all(axis=1, keepdims=True), projected, np.nan)


_apply_projection.define_adjoints(
    lambda g, out, x, matrices, lmax, geometry, is_adjoint: _apply_projection(
        g, matrices, lmax, geometry, not is_adjoint
    )
)


@cache_table
def _get_unrotated_matrix(lmax: int, geometry: _Geometry) -> np.ndarray:
    """Return the projection without a rotation, as a matrix (pixels, coefficients)."""
    images = _apply_projection(np.eye((lmax + 1) ** 2), np.eye(3)[None], lmax, geometry, True)
    return make_readonly(images.T)


def _broadcast_to_images(matrices: Array, batch_shape: tuple[int, ...]) -> Array:
    """Return `matrices` with shape (1, 3, 3), or with one matrix per image of the batch."""
    try:
        broadcast = (
            matrices if matrices.size == 9 else np.broadcast_to(matrices, (*batch_shape, 3, 3))
        )
    except ValueError:
        raise ValueError(
            f"rotations of shape {matrices.shape[:-2]} do not broadcast to a batch of shape "
            f"{batch_shape}; give one rotation, or one per image"
        ) from None
    return broadcast.reshape(-1, 3, 3)


def project_images(
    images: Array,
    lmax: int,
    *,
    rotation: Any = None,
    projection: Literal["equidistant", "stereographic"] = "equidistant",
    extent: float = 2.2,
    basis: Basis = "real",
) -> Array:
    """Project images onto the sphere around the north pole, and return their coefficients.

    Seen from above the pole, an image is upright, with x to the right and y up. It is interpolated
    bilinearly, is zero outside its bounds, and is sampled on a Gauss-Legendre grid that is finer
    than its pixels.

    Parameters
    ----------
    images : array, shape (..., height, width)
        uint8 is converted to float32 in [0, 1]. Other dtypes are not rescaled.
    lmax : int
        The largest degree of the result.
    rotation : scipy.spatial.transform.Rotation or array, shape (..., 3, 3), optional
        Rotates the images on the sphere before they are sampled: one rotation for all images, or
        one per image.
    projection : {"equidistant", "stereographic"}
        In ``"equidistant"``, colatitude is proportional to the distance from the image's centre.
        ``"stereographic"`` preserves angles.
    extent : float
        The colatitude of the ends of the image's longer axis, in radians. The default keeps all of
        a square image; with a larger value, the corners of an equidistant image extend past the
        south pole and are lost. Cohen et al.'s projection is stereographic with extent 1.287.
    basis : {"real", "complex"}
        The basis of the result.

    Returns
    -------
    array, shape (..., (lmax+1)**2)
        Differentiable in `images`.
    """
    lmax = check_count(lmax, "lmax")
    basis = check_basis(basis)
    check_choice(projection, "projection", ("equidistant", "stereographic"))
    is_stereographic = projection == "stereographic"
    max_extent = _MAX_STEREOGRAPHIC_EXTENT_RADIANS if is_stereographic else np.pi
    if not _MIN_EXTENT_RADIANS <= extent <= max_extent:
        raise ValueError(
            f"extent must be from {_MIN_EXTENT_RADIANS} to pi, or to "
            f"{_MAX_STEREOGRAPHIC_EXTENT_RADIANS} if stereographic; got {extent}"
        )
    images = as_array(images, "images")
    if images.ndim < 2 or 0 in images.shape[-2:]:
        raise ValueError(f"images need shape (..., height, width); got {images.shape}")
    if images.dtype == np.uint8:
        images = images.astype(np.float32) / 255
    images = as_real(images, "images")
    *batch_shape, height, width = images.shape
    pixels = images.reshape(math.prod(batch_shape), height * width)

    edge_radius = math.tan(extent / 2) if is_stereographic else extent / 2
    pixel_scale = max(height, width) / 2 / edge_radius
    geometry = _Geometry(height, width, float(pixel_scale), is_stereographic)
    size = (lmax + 1) ** 2
    # Building the matrix needs a (size, size) identity, which is the larger array for small images.
    is_cheap = size * max(size, height * width) <= _MAX_CHEAP_MATRIX_ELEMENTS
    if rotation is None and (is_cheap or len(pixels) > 2 * size):
        flat = pixels @ get_table_like(_get_unrotated_matrix(lmax, geometry), pixels)
    else:
        matrices = as_rotation_matrices(np.eye(3) if rotation is None else rotation, pixels)
        matrices = _broadcast_to_images(matrices, tuple(batch_shape))
        flat = _apply_projection(pixels, matrices, lmax, geometry, False)
    flat = flat.reshape(*batch_shape, size)
    return flat if basis == "real" else change_basis(flat, 0, "complex")
