"""Records which parameters were drawn without a seed, and so differ in each run of a script.

`models.fit` rejects a checkpoint whose run had other initial parameters, unless both were unseeded.
"""

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from orthoharm import autodiff, backend

_HASHED_ELEMENTS = 32
_MIN_ENTROPY = 2**96  # an unseeded generator has 128 bits of entropy from the operating system

# Arrays are identified by a hash of their values, which copies, casts and GPU transfers preserve.
_unseeded_keys: set[int] = set()
_unseeded_layers = weakref.WeakValueDictionary[int, Any]()


def _hash_array(array: np.ndarray) -> int:
    return hash((array.shape, array.flat[:_HASHED_ELEMENTS].real.astype(np.float32).tobytes()))


def _is_unseeded_rng(rng: Any) -> bool:
    if not isinstance(rng, np.random.Generator):
        return rng is None
    entropy = getattr(rng.bit_generator.seed_seq, "entropy", None)
    return isinstance(entropy, int) and entropy >= _MIN_ENTROPY


def _collect_arrays(tree: Any) -> list[np.ndarray]:
    """Return the host arrays in the parameters and state of `tree` that may be random."""
    leaves = autodiff.tree_leaves([tree, [cell.value for cell in autodiff.tree_states(tree)]])
    arrays = [x for x in leaves if type(x) is np.ndarray and x.dtype.kind in "biufc"]
    # Zeros, ones and identity matrices would also match the arrays of unrelated layers.
    return [x for x in arrays if not {0, 1}.issuperset(x.flat[:_HASHED_ELEMENTS].tolist())]


def track_unseeded(initializer: Callable[..., None]) -> Callable[..., None]:
    """Wrap a layer's ``__init__`` to record the arrays that it creates when `rng` has no seed."""
    signature = inspect.signature(initializer)
    if "rng" not in signature.parameters:
        return initializer
    default = signature.parameters["rng"].default

    @functools.wraps(initializer)
    def initialize_layer(layer: Any, /, *args: Any, **kwargs: Any) -> None:
        initializer(layer, *args, **kwargs)
        if _is_unseeded_rng(signature.bind(layer, *args, **kwargs).arguments.get("rng", default)):
            argument_keys = set(map(_hash_array, _collect_arrays((args, kwargs))))
            _unseeded_keys.update(set(map(_hash_array, _collect_arrays(layer))) - argument_keys)
            _unseeded_layers[id(layer)] = layer

    return initialize_layer


def is_unseeded_layer(layer: autodiff.Module) -> bool:
    """Return whether `layer` itself, not a copy of it, was built without a seed."""
    return id(layer) in _unseeded_layers


def is_unseeded_array(array: backend.Array) -> bool:
    """Return whether an unseeded layer of this process created the values in `array`."""
    return _hash_array(backend.to_host(array)) in _unseeded_keys
