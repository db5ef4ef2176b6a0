"""The transforms of Winograd's method, between tiles and their values at 6x6 points.

A tile is evaluated as a polynomial along each axis. The points here lose fewer digits than the
usual 0, +-1 and +-2. Channels fill the SIMD lanes.

Every transform is inlined into kernels, and takes these arguments:

``x``
    The images (batch, pixels, channels), which a transform reads and its adjoint writes.
``pixels``
    The pixel indices of each tile of one image, with -1 for padding.
``first``, ``count``
    The range of tiles, indexed over the whole batch.
``values``
    The transformed tiles (points, tiles, channels).
``first_row``, or ``bias`` for an adjoint
    The index in ``values`` of the first tile; a vector to add to each pixel, or None.
``scratch``
    A lane array of `POINT_COUNT` vectors.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from orthoharm.backend import simd
from orthoharm.backend.jit.decorators import jit_inline
from orthoharm.backend.simd import blocks

_TransformPair: TypeAlias = tuple[Callable[..., None], Callable[..., None]]

TILE_SIDE = 6  # pixels
POINT_COUNT = TILE_SIDE**2
KERNEL_SIDES = (3, 5)  # taps

_FINITE_POINTS = np.array([0, 5 / 8, -5 / 8, 3 / 2, -3 / 2])  # the sixth point is infinity
_OTHER_POINTS = np.array([np.delete(_FINITE_POINTS, i) for i in range(len(_FINITE_POINTS))])


def get_output_side(kernel_side: int) -> int:
    """Return the side of the output tile that one input tile gives."""
    return TILE_SIDE + 1 - kernel_side


def _build_evaluation_matrix(coefficient_count: int, scales: np.ndarray | float = 1) -> np.ndarray:
    """Return the matrix that evaluates a polynomial at the six points."""
    finite_rows = np.vander(_FINITE_POINTS, coefficient_count, increasing=True) * scales
    return np.vstack([finite_rows, np.eye(coefficient_count)[-1]])


@jit_inline
def _get_strides(values: np.ndarray) -> tuple[int, int]:
    """Return the strides of `values` between points and between tiles, in vectors."""
    tile_stride = values.shape[2] // simd.get_lane_count(values)
    return values.shape[1] * tile_stride, tile_stride


@jit_inline
def _locate_tile(
    x: np.ndarray, tiles_per_image: int, index: int, vector: int
) -> tuple[int, tuple[int, int, int]]:
    """Return a tile's index in its image, and the (offset, stride, length) of a channel vector."""
    image = index // tiles_per_image
    lanes = simd.get_lane_count(x)
    offset = image * x.shape[1] * x.shape[2] + vector * lanes
    length = min(lanes, x.shape[2] - vector * lanes)
    return index - image * tiles_per_image, (offset, x.shape[2], length)


def _inline_pair(pair: _TransformPair, suffix: int) -> _TransformPair:
    """Compile two closures, with a `suffix` that tells them apart from other instances."""
    for function in pair:
        function.__qualname__ += f"_{suffix}"
    return jit_inline(pair[0]), jit_inline(pair[1])


def _make_transforms(matrix: np.ndarray, accumulate: bool) -> _TransformPair:
    """Return the transform by `matrix` along both axes, and its adjoint, which may `accumulate`."""
    side = matrix.shape[1]
    apply_matrix = blocks.make_linear_map(matrix)
    apply_transpose = blocks.make_linear_map(matrix.T)

    def evaluate_tiles(
        x: Any, pixels: Any, first: int, count: int, values: Any, first_row: int, scratch: Any
    ) -> None:
        point_stride, tile_stride = _get_strides(values)
        for i in range(count):
            for vector in range(-(-x.shape[2] // simd.get_lane_count(x))):
                tile, spans = _locate_tile(x, len(pixels), first + i, vector)
                for j in range(side):
                    line = blocks.gather(x, pixels, (tile * side + j) * side, spans, side)
                    blocks.store(scratch, TILE_SIDE * j, apply_matrix(line))
                for j in range(TILE_SIDE):
                    line = apply_matrix(blocks.load_matrix(scratch, j, TILE_SIDE, side, 1))
                    offset = j * point_stride + (first_row + i) * tile_stride + vector
                    blocks.store_matrix(values, offset, TILE_SIDE * point_stride, 1, line)

    def interpolate_tiles(
        x: Any, pixels: Any, first: int, count: int, values: Any, bias: Any, scratch: Any
    ) -> None:
        point_stride, tile_stride = _get_strides(values)
        for i in range(count):
            for vector in range(-(-x.shape[2] // simd.get_lane_count(x))):
                tile, spans = _locate_tile(x, len(pixels), first + i, vector)
                for j in range(TILE_SIDE):
                    offset = j * point_stride + i * tile_stride + vector
                    line = blocks.load_matrix(
                        values, offset, TILE_SIDE * point_stride, TILE_SIDE, 1
                    )
                    blocks.store_matrix(scratch, j, TILE_SIDE, 1, apply_transpose(line))
                for j in range(side):
                    line = apply_transpose(blocks.load(scratch, TILE_SIDE * j, TILE_SIDE))
                    if bias is not None:
                        line = (
                            simd.load_masked(bias, vector * simd.get_lane_count(x), spans[2]) + line
                        )
                    blocks.scatter(x, pixels, (tile * side + j) * side, spans, accumulate, line)

    return _inline_pair((evaluate_tiles, interpolate_tiles), side)


def _make_dispatching_transforms(matrix: np.ndarray, other_matrix: np.ndarray) -> _TransformPair:
    """Like `_make_transforms`, but select one of two matrices by the tile size, at run time."""
    evaluate, interpolate = _make_transforms(matrix, accumulate=False)
    evaluate_other, interpolate_other = _make_transforms(other_matrix, accumulate=False)
    area = matrix.shape[1] ** 2

    def evaluate_tiles(
        x: Any, pixels: Any, first: int, count: int, values: Any, first_row: int, scratch: Any
    ) -> None:
        if pixels.shape[1] == area:
            evaluate(x, pixels, first, count, values, first_row, scratch)
        else:
            evaluate_other(x, pixels, first, count, values, first_row, scratch)

    def interpolate_tiles(
        x: Any, pixels: Any, first: int, count: int, values: Any, bias: Any, scratch: Any
    ) -> None:
        if pixels.shape[1] == area:
            interpolate(x, pixels, first, count, values, bias, scratch)
        else:
            interpolate_other(x, pixels, first, count, values, bias, scratch)

    return _inline_pair((evaluate_tiles, interpolate_tiles), area)


# The Lagrange basis polynomials. Their denominators go into the transform of the kernel.
_INPUT_MATRIX = np.array(
    [*(np.r_[np.poly(roots)[::-1], 0] for roots in _OTHER_POINTS), np.poly(_FINITE_POINTS)[::-1]]
)
_KERNEL_SCALES = 1 / np.prod(_FINITE_POINTS[:, None] - _OTHER_POINTS, axis=1, keepdims=True)

# Input tiles overlap, so that adjoint accumulates.
evaluate_input, accumulate_input = _make_transforms(_INPUT_MATRIX, accumulate=True)
evaluate_kernel, interpolate_kernel = _make_dispatching_transforms(
    *(_build_evaluation_matrix(side, _KERNEL_SCALES) for side in KERNEL_SIDES)
)
evaluate_output, interpolate_output = _make_dispatching_transforms(
    *(_build_evaluation_matrix(get_output_side(side)) for side in KERNEL_SIDES)
)
