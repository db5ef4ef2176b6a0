"""Calls of a network's sublayers, which a user may replace by any layer or function."""

from collections.abc import Callable
from typing import Any

from orthoharm.backend import Array
from orthoharm.layers._base import Layer
from orthoharm.layers._basic.activations import relu


def call_sublayer(layer: Callable[..., Any], x: Any, training: bool | None) -> Any:
    """Return ``layer(x)``, passing `training` unless `layer` is a plain function."""
    return layer(x, training=training) if isinstance(layer, Layer) else layer(x)


def call_rectified(layer: Any, x: Array, skip: Array | None, training: bool | None) -> Array:
    """Return ``relu(layer(x) + skip)``, by the layer's fused ``rectified`` if it has a valid one.

    `layer` and `skip` are omitted if they are None.
    """
    if isinstance(layer, Layer) and layer.has_fast_path("rectified"):
        return layer.rectified(x, skip, training=training)  # type: ignore[attr-defined]
    y = x if layer is None else call_sublayer(layer, x, training)
    return relu(y if skip is None else y + skip)
