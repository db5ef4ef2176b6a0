"""A convolution as a matrix-free linear operator. Its matrix is doubly block-Toeplitz."""

import math
from collections.abc import Callable

import numpy as np
import scipy.sparse
from scipy.sparse.linalg import LinearOperator

from orthoharm import backend
from orthoharm.backend import Array
from orthoharm.backend.arrays import as_float, cast_precision
from orthoharm.backend.validation import check_memory, move_to_device_of
from orthoharm.layers._conv import primitives
from orthoharm.layers._conv.layer import check_grouped_kernel
from orthoharm.layers._conv.window import (
    Mode,
    Padding,
    Pair,
    Window,
    build_source_table,
    make_window,
)

_WORKSPACE_BYTES_PER_ENTRY = 48.0  # while a sparse matrix is built


def check_convolution(
    kernel: Array,
    image: tuple[int, ...],
    stride: Pair,
    padding: Padding,
    mode: Mode,
    dilation: Pair,
    groups: int,
) -> tuple[Array, Window]:
    """Validate the arguments of `conv_operator`, and return the kernel and its window."""
    kernel, groups = check_grouped_kernel(kernel, groups)
    if np.ndim(image) != 1 or tuple(image[2:]) not in ((), (groups * kernel.shape[2],)):
        raise ValueError(
            f"image={image} does not match a kernel of shape {kernel.shape} with "
            f"groups={groups}: image is (height, width) or (height, width, in), and kernels "
            "are (height, width, in / groups, out)"
        )
    return kernel, make_window(image[:2], kernel.shape[:2], stride, padding, mode, dilation, groups)


class ConvOperator(LinearOperator):  # type: ignore[misc, unused-ignore]
    """A convolution as a SciPy ``LinearOperator`` on raveled images. `conv_operator` creates one.

    Attributes
    ----------
    input_shape, output_shape : (int, int, int)
        The (height, width, channels) of the input and output images.
    """

    def __init__(self, kernel: Array, window: Window) -> None:
        self._kernel = kernel.copy()
        self._window = window
        self.input_shape = (*window.image_shape, window.groups * kernel.shape[2])
        self.output_shape = (*window.output_shape, kernel.shape[3])
        shape = math.prod(self.output_shape), math.prod(self.input_shape)
        super().__init__(kernel.dtype, shape)  # type: ignore[call-arg, unused-ignore]

    def _apply_primitive(
        self, primitive: Callable[..., Array], columns: Array, image_shape: tuple[int, ...]
    ) -> Array:
        """Apply the convolution or its transpose to `columns`, which are raveled images."""
        columns = as_float(columns, "the raveled images")
        if columns.dtype.kind == "c":
            real = self._apply_primitive(primitive, columns.real, image_shape)
            return real + 1j * self._apply_primitive(primitive, columns.imag, image_shape)
        dtype = np.result_type(self.dtype, columns.dtype)
        check_memory(dtype.itemsize * sum(self.shape) * columns.shape[1], "the product")
        images = np.ascontiguousarray(columns.T, dtype).reshape(-1, *image_shape)
        kernel = cast_precision(self._kernel, dtype)
        result = primitive(move_to_device_of(images, kernel, "images"), kernel, self._window)
        out = backend.to_host(result)
        return out.reshape(len(out), math.prod(out.shape[1:])).T

    def _matmat(self, columns: Array) -> Array:
        return self._apply_primitive(primitives.convolve_images, columns, self.input_shape)

    def _rmatmat(self, columns: Array) -> Array:
        return self._apply_primitive(primitives.compute_input_gradient, columns, self.output_shape)

    def _rmatvec(self, vector: Array) -> Array:
        return self._rmatmat(vector.reshape(-1, 1))

    def dot(self, x: Array) -> Array:
        """Multiply the operator by `x`, as ``operator @ x`` does.

        Parameters
        ----------
        x : (n,) array, (n, k) array or LinearOperator
            A raveled image, a matrix with such columns, or an operator; n is ``shape[1]``.

        Returns
        -------
        (m,) array, (m, k) array or LinearOperator
            The product; m is ``shape[0]``.
        """
        if isinstance(x, np.ndarray) and x.ndim and (x.ndim > 2 or len(x) != self.shape[1]):
            raise ValueError(
                f"the operator of a kernel of shape {self._kernel.shape} takes raveled images of "
                f"(height, width, in) = {self.input_shape}, so x needs {self.shape[1]} rows; got "
                f"shape {x.shape}"
            )
        return super().dot(x)

    def tocsr(self) -> scipy.sparse.csr_array:
        """Build the sparse matrix.

        Returns
        -------
        scipy.sparse.csr_array
            The matrix, with at most ``kh * kw * in / groups`` entries per row.
        """
        entry_count = self._window.position_count * self._kernel.size
        description = f"a sparse matrix of {entry_count:,} entries"
        check_memory(_WORKSPACE_BYTES_PER_ENTRY * entry_count, description)
        group_size, out_channels = self._kernel.shape[2:]
        pixels = build_source_table(self._window)
        position, tap = np.nonzero(pixels >= 0)
        in_channel, out_channel = np.indices((group_size, out_channels))
        in_channel += out_channel // (out_channels // self._window.groups) * group_size
        rows = out_channels * position[:, None, None] + out_channel
        columns = self.input_shape[2] * pixels[position, tap, None, None] + in_channel
        entries = backend.to_host(self._kernel).reshape(-1, group_size, out_channels)[tap]
        # The constructor sums the entries of taps that wrap onto the same pixel.
        return scipy.sparse.csr_array(
            (entries.ravel(), (rows.ravel(), columns.ravel())), self.shape
        )

    def toarray(self) -> np.ndarray:
        """Build the dense matrix.

        Returns
        -------
        (prod(output_shape), prod(input_shape)) ndarray
        """
        rows, columns = self.shape
        check_memory(self.dtype.itemsize * rows * columns, f"a {rows:,} x {columns:,} matrix")
        return np.asarray(self.tocsr().toarray())


def conv_operator(
    kernel: Array,
    image: tuple[int, ...],
    stride: Pair = 1,
    padding: Padding = 0,
    mode: Mode = "zeros",
    *,
    dilation: Pair = 1,
    groups: int = 1,
) -> ConvOperator:
    """Create the SciPy ``LinearOperator`` of `conv2d` with a fixed kernel.

    A product costs one convolution. Vectors are NumPy arrays, as SciPy's solvers require. The
    operator keeps a copy of `kernel`, and the convolution runs on its device.

    Parameters
    ----------
    kernel : (kh, kw, in / groups, out) array
    image : tuple of int
        The shape of an input image: (height, width) or (height, width, in). Vectors are such
        images, raveled.
    stride, padding, mode, dilation, groups
        As in `conv2d`.

    Returns
    -------
    ConvOperator
        The operator, which also has an adjoint, ``tocsr`` and ``toarray``.

    Examples
    --------
    >>> conv_operator(np.array([1.0, 2.0]).reshape(1, 2, 1, 1), (1, 3)).toarray()
    array([[1., 2., 0.],
           [0., 1., 2.]])
    """
    return ConvOperator(*check_convolution(kernel, image, stride, padding, mode, dilation, groups))
