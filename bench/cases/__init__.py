"""The cases of `everything.py`, in one module for each subject.

A case is a function that adds the calls to time to a `Job`, and is decorated with `register_case`.
Its default arguments are the typical size, and the decorator lists other values for them.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

CASES = {}
_ALTERNATIVES = {
    "dtype": {np.float32: np.float64, np.float64: np.float32},
    "basis": {"real": "complex"},
}


@dataclass
class Case:
    """A function ``build(job, **arguments)``, with the options of `register_case`."""

    build: Callable
    subjects: tuple
    gradients: tuple
    strided: bool
    exponents: dict
    other_values: dict

    @property
    def typical(self):
        """The default arguments of `build`."""
        parameters = list(inspect.signature(self.build).parameters.values())[1:]
        return {parameter.name: parameter.default for parameter in parameters}

    def iterate_variants(self):
        """Yield the (parameter, value) in which each variant differs from the typical case."""
        yield "typical", None
        for name, default in self.typical.items():
            alternatives = [_ALTERNATIVES[name][default]] if name in _ALTERNATIVES else []
            for value in self.other_values.get(name, alternatives):
                yield name, value
        if self.strided:
            yield "strided", None


def register_case(
    *subjects, name=None, gradient=(False, True), strided=True, exponents=None, **other_values
):
    """Return a decorator that registers a case for the public callables `subjects`.

    `gradient` says whether to time the backward pass too, and may list both values. `strided` adds
    a variant with non-contiguous inputs. `exponents` maps a parameter to its exponent in the
    documented cost. Parameters named `dtype` and `basis` take both their values by default.
    """

    def register_builder(build):
        key = f"{build.__module__.split('.')[-1]}/{name or subjects[0].__qualname__}"
        assert key not in CASES, key
        gradients = (gradient,) if isinstance(gradient, bool) else gradient
        CASES[key] = Case(build, subjects, gradients, strided, exponents or {}, other_values)
        return build

    return register_builder


def register_plain_case(*subjects, **options):
    """Like `register_case`, without a backward pass and without strided inputs."""
    return register_case(*subjects, gradient=False, strided=False, **options)
