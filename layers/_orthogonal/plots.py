"""Matplotlib plots of the orthogonality of a model's convolutions."""

from typing import Any

import numpy as np

from orthoharm import autodiff, backend
from orthoharm.backend.arrays import is_array
from orthoharm.backend.plotting import create_axes
from orthoharm.layers._conv.layer import Conv2d, check_kernel
from orthoharm.layers._conv.window import Pair, as_pair
from orthoharm.layers._orthogonal.layer import OrthogonalConv2d
from orthoharm.layers._orthogonal.spectra import conv_singular_values

_HISTOGRAM_STYLE = {
    "bins": 101,
    "range": (-1, 1),
    "histtype": "step",
    "log": True,
    "linewidth": 1.5,
}


def _collect_convolutions(
    source: Any, stride: Pair = 1
) -> list[tuple[np.ndarray, tuple[int, int], Pair, int]]:
    """Return (kernel, stride, dilation, groups) for a kernel, or each convolution of a model."""
    if is_array(source):
        return [(backend.to_host(check_kernel(source)), as_pair(stride, "stride"), 1, 1)]
    convolutions = [
        layer
        for layer in autodiff.tree_modules(source)
        if isinstance(layer, Conv2d | OrthogonalConv2d)
    ]
    if not convolutions:
        raise ValueError(
            f"source ({type(source).__name__}) is not a kernel and contains no convolution"
        )
    return [(backend.to_host(c.kernel), c.stride, c.dilation, c.groups) for c in convolutions]


def plot_filter_similarity(source: Any, *, ax: Any = None, **options: Any) -> Any:
    """Plot a histogram of the cosine similarities between filters.

    Each pair of nonzero filters in the same layer and group counts once.

    Parameters
    ----------
    source
        A model, or a kernel (kh, kw, in, out).
    ax : matplotlib.axes.Axes, optional
        The axes to draw on; by default, those of a new figure. Reuse them to compare models.
    **options
        Passed to ``ax.hist``, for example ``label`` and ``bins``.

    Returns
    -------
    matplotlib.axes.Axes
    """
    group_cosines = []
    for kernel, _, _, groups in _collect_convolutions(source):
        for filters in np.split(kernel.reshape(-1, kernel.shape[3]).T, groups):
            norms = np.linalg.norm(filters, axis=1)
            unit_filters = filters[norms > 0] / norms[norms > 0, None]
            gram = unit_filters @ unit_filters.T
            group_cosines.append(gram[np.triu_indices(len(gram), 1)].clip(-1, 1))
    cosines = np.concatenate(group_cosines)
    if not cosines.size:
        raise ValueError("source has no group with two nonzero filters to compare")
    ax = create_axes() if ax is None else ax
    ax.hist(cosines, weights=np.full(len(cosines), 1 / len(cosines)), **_HISTOGRAM_STYLE | options)
    ax.set(xlabel="Cosine between two filters", ylabel="Fraction of pairs")
    return ax


def plot_conv_spectra(
    source: Any,
    *,
    stride: Pair = 1,
    size: int = 8,
    relative: bool = False,
    ax: Any = None,
    **options: Any,
) -> Any:
    """Plot the singular values of convolutions with circular padding.

    For one convolution, the plot is its spectrum in descending order. For several, it is the median
    of each spectrum against depth, with a dark band between the quartiles and a light band between
    the extremes.

    Parameters
    ----------
    source
        A model, or a kernel (kh, kw, in, out).
    stride : int or (int, int)
        The stride, if `source` is a kernel.
    size : int
        The height and width of each layer's output.
    relative : bool
        Whether to divide each spectrum by its largest value. Use it for layers that are followed by
        a batch norm.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on; by default, those of a new figure. Reuse them to compare models.
    **options
        Passed to ``ax.plot``, for example ``label``.

    Returns
    -------
    matplotlib.axes.Axes
    """
    spectra = []
    for kernel, layer_stride, dilation, groups in _collect_convolutions(source, stride):
        image_shape = size * layer_stride[0], size * layer_stride[1]
        values = conv_singular_values(
            kernel, image_shape, layer_stride, mode="circular", dilation=dilation, groups=groups
        )
        spectra.append(values / values[0] if relative and values[0] else values)
    ax = create_axes() if ax is None else ax
    if len(spectra) == 1:
        ax.plot(np.arange(len(spectra[0])) + 1, spectra[0], **options)
    else:
        depths = np.arange(len(spectra)) + 1
        quartiles = np.transpose([np.quantile(values, np.linspace(0, 1, 5)) for values in spectra])
        (line,) = ax.plot(depths, quartiles[2], **{"marker": "."} | options)
        for low, high in (quartiles[[0, 4]], quartiles[[1, 3]]):
            ax.fill_between(depths, low, high, color=line.get_color(), alpha=0.2, linewidth=0)
    ax.set_xlabel("Index" if len(spectra) == 1 else "Convolution, by depth")
    ax.set_ylabel("Singular value" + (" over the largest" if relative else ""))
    ax.locator_params(axis="x", integer=True)
    return ax
