"""Network deconvolution (Ye et al. 2020): layers that whiten their input through their weights."""

import dataclasses
import math
from typing import Any, TypeVar

import numpy as np

from orthoharm import backend
from orthoharm.backend import Array, Seed
from orthoharm.backend.arrays import as_real, cast_precision
from orthoharm.backend.validation import check_count
from orthoharm.layers._base import Layer, cast_parameter_like, check_features
from orthoharm.layers._basic.dense import Dense, FrozenDense
from orthoharm.layers._conv.layer import Conv2d, check_channels, check_grouped_kernel
from orthoharm.layers._conv.window import Mode, Padding, Pair, make_window
from orthoharm.layers._whitening.folding import Whitener
from orthoharm.layers._whitening.moments import PIXEL_WINDOW

_LayerT = TypeVar("_LayerT", bound=Layer)


def _add_bias(shift: Array, bias: Array | None) -> Array:
    return shift if bias is None else shift + cast_parameter_like(as_real(bias, "bias"), shift)


def _check_foldable(layer: Layer) -> None:
    if not layer.has_fast_path("fold"):
        raise TypeError(
            f"{type(layer).__name__} overrides __call__, which the inherited fold() would ignore; "
            "override fold() as well"
        )


def _copy_as_base(layer: Layer, base_class: type[_LayerT], **parameters: Array) -> _LayerT:
    """Return a `base_class` layer with the options of `layer`, new `parameters` and no whitener."""
    result = object.__new__(base_class)
    vars(result).update(vars(layer), **parameters)
    del vars(result)["whitener"]
    return result


class Deconv2d(Conv2d):
    """A `Conv2d` of whitened patches, which replaces a convolution and its batch norm.

    The output is ``(patch - mean) @ (covariance + eps) ** -0.5 @ kernel + bias``, computed by one
    convolution with a transformed kernel. Training uses the statistics of the batch, and gradients
    flow through them. Evaluation uses running averages of the mean and of the whitening matrix, as
    does a training batch with a single patch. Patches are centred even without a bias.

    Parameters
    ----------
    in_channels, out_channels, kernel_size, stride, padding, mode, dilation, groups, bias
        As in `Conv2d`.
    block : int
        Channels are whitened in contiguous blocks of this size, or of the next smaller size that
        divides the channels of a group. A refresh of the whitening matrix costs about
        ``(kh * kw * block) ** 3`` operations per iteration.
    shared : bool
        Whether the blocks of a group pool their patches for one mean and one matrix. If false, each
        block has its own.
    sampling : int
        The statistics use every `sampling`-th row and column of patches, or a smaller step if the
        images are small.
    iterations : int or None
        The number of Newton-Schulz steps, or None for the exact root. Five steps whiten only the
        directions of large variance.
    eps : float
        Added to the eigenvalues of the covariance.
    momentum : float
        The weight of a new batch in the running averages.
    interval, warmup : int
        The matrix is refreshed on the first `warmup` training calls, then on every `interval`-th.
        Other calls reuse it, with the mean and the overall scale of their own batch.
    dtype, rng
        As in `Conv2d`.

    Attributes
    ----------
    kernel, bias
        As in `Conv2d`, but they act on whitened patches. The initial kernel has variance
        1 / (3 fan-in): the next layer undoes its scale, so a larger one only slows learning.

    References
    ----------
    Ye et al., "Network Deconvolution", 2020.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Pair,
        *,
        stride: Pair = 1,
        padding: Padding = 0,
        mode: Mode = "zeros",
        dilation: Pair = 1,
        groups: int = 1,
        bias: bool = True,
        block: int = 64,
        shared: bool = True,
        sampling: int = 3,
        iterations: int | None = 5,
        eps: float = 1e-5,
        momentum: float = 0.1,
        interval: int = 1,
        warmup: int = 20,
        dtype: Any = np.float32,
        rng: Seed = None,
    ) -> None:
        super().__init__(
            in_channels,
            out_channels,
            kernel_size,
            stride=stride,
            padding=padding,
            mode=mode,
            dilation=dilation,
            groups=groups,
            bias=bias,
            dtype=dtype,
            rng=rng,
        )
        self.kernel = self.kernel / math.sqrt(6)  # from variance 2 to 1/3, over the fan-in
        options = block, shared, sampling, iterations, eps, momentum, interval, warmup
        self.whitener = Whitener(self.kernel, self.groups, *options)

    def __call__(self, x: Array, /, *, training: bool | None = None) -> Array:
        """Whiten the patches of images, and convolve them.

        Parameters
        ----------
        x : (..., height, width, in_channels) array
        training : bool, optional
            Whether to use the statistics of `x` and update the running averages.

        Returns
        -------
        (..., rows, columns, out_channels) array
        """
        x = as_real(x, "the images")
        kernel = self._check_kernel()
        check_channels(x, kernel, self.groups)
        options = self.stride, self.padding, self.mode, self.dilation
        window = make_window(x.shape[-3:-1], kernel.shape[:2], *options)
        images = x if x.ndim == 4 else x.reshape(-1, *x.shape[-3:])
        images, kernel, shift = self.whitener(
            images, cast_parameter_like(kernel, x), window, self.is_training(training)
        )
        images = images if x.ndim == 4 else images.reshape(x.shape)
        return self.convolve(images, kernel, _add_bias(shift, self.bias))

    def fold(self) -> Conv2d:
        """Fold the running whitening statistics into the kernel and the bias.

        Returns
        -------
        Conv2d
            A layer equal to this one in evaluation. It always has a bias.
        """
        _check_foldable(self)
        kernel, shift = self.whitener.fold(self._check_kernel())
        return _copy_as_base(self, Conv2d, kernel=kernel, bias=_add_bias(shift, self.bias))

    def _check_kernel(self) -> Array:
        kernel, groups = check_grouped_kernel(self.kernel, self.groups)
        self.whitener.check_kernel(kernel.shape, groups)
        return kernel


class DeconvDense(Dense):
    """A `Dense` layer of whitened features: `Deconv2d` for images of one pixel.

    Every example is one sample of the statistics.

    Parameters
    ----------
    in_features, out_features, bias, dtype, rng
        As in `Dense`.
    block, shared, iterations, eps, momentum, interval, warmup
        As in `Deconv2d`. By default blocks have their own statistics, because the features of one
        block need not resemble those of the next.

    Attributes
    ----------
    weight, bias
        As in `Dense`, but they act on whitened features.

    References
    ----------
    Ye et al., "Network Deconvolution", 2020.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        bias: bool = True,
        block: int = 512,
        shared: bool = False,
        iterations: int | None = 5,
        eps: float = 1e-5,
        momentum: float = 0.1,
        interval: int = 1,
        warmup: int = 20,
        dtype: Any = np.float32,
        rng: Seed = None,
    ) -> None:
        check_count(in_features, "in_features", 1)
        check_count(out_features, "out_features", 1)
        super().__init__(in_features, out_features, bias=bias, dtype=dtype, rng=rng)
        self.weight = self.weight / math.sqrt(3)
        options = block, shared, 1, iterations, eps, momentum, interval, warmup
        self.whitener = Whitener(self.weight[None, None], 1, *options)

    def __call__(self, x: Array, /, *, training: bool | None = None) -> Array:
        """Whiten features, and apply the affine map.

        Parameters
        ----------
        x : (..., in_features) array
        training : bool, optional
            Whether to use the statistics of `x` and update the running averages.

        Returns
        -------
        (..., out_features) array
        """
        kernel = self._check_kernel()
        x = check_features(x, kernel.shape[2], self)
        pixels = x.reshape(-1, 1, 1, x.shape[-1])
        kernel = cast_parameter_like(kernel, x)
        pixels, kernel, shift = self.whitener(
            pixels, kernel, PIXEL_WINDOW, self.is_training(training)
        )
        return self._build_dense(kernel, shift)(pixels.reshape(x.shape))

    def fold(self) -> Dense:
        """Fold the running whitening statistics into the weight and the bias.

        Returns
        -------
        Dense
            A layer equal to this one in evaluation. It always has a bias.
        """
        _check_foldable(self)
        return self._build_dense(*self.whitener.fold(self._check_kernel()))

    def _build_frozen(self, dtype: np.dtype) -> FrozenDense:
        """Centre the input first, unlike `fold`, so that a large offset costs no digits."""
        kernel = cast_precision(self._check_kernel(), dtype)
        zeros = np.zeros((1, 1, 1, kernel.shape[2]), dtype, like=kernel)
        centred_zeros, kernel, shift = self.whitener(zeros, kernel, PIXEL_WINDOW, False)
        centre = -backend.to_host(centred_zeros).ravel()
        frozen = self._build_dense(kernel, shift)._build_frozen(dtype)
        return dataclasses.replace(frozen, centre=centre)

    def _check_kernel(self) -> Array:
        kernel = self._check_parameters()[0][None, None]
        self.whitener.check_kernel(kernel.shape, 1)
        return kernel

    def _build_dense(self, kernel: Array, shift: Array) -> Dense:
        weight = kernel.reshape(kernel.shape[2:])
        return _copy_as_base(self, Dense, weight=weight, bias=_add_bias(shift, self.bias))
