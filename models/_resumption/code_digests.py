"""Digests of code, for functions whose results cannot identify them."""

import functools
import hashlib
import inspect
import sys
import types
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from orthoharm import autodiff


def _iterate_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _iterate_code(constant)


def _iterate_instructions(outer_code: types.CodeType) -> Iterator[Any]:
    for code in _iterate_code(outer_code):
        yield code.co_code, code.co_names
        for constant in code.co_consts:
            if isinstance(constant, frozenset):  # its order differs between processes
                yield sorted(map(repr, constant))
            elif not isinstance(constant, types.CodeType):
                yield constant


def _collect_variables(function: types.FunctionType) -> Iterator[Any]:
    """Yield the defaults of `function`, and the values of the outer variables that it names."""
    yield from function.__defaults__ or ()
    yield from (function.__kwdefaults__ or {}).values()
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # the variable is not assigned yet
            yield cell.cell_contents
    for code in _iterate_code(function.__code__):
        yield from (function.__globals__.get(name) for name in code.co_names)


def _get_package(x: Any) -> str:
    return str(getattr(x, "__module__", None)).partition(".")[0]


def _collect_attributes(x: Any) -> list[Any]:
    """Return the values of an object's attributes. A checkpoint itself holds those of a module."""
    is_skipped = isinstance(x, autodiff.Module | type)
    return [] if is_skipped else list(getattr(x, "__dict__", {}).values())


class _Tokenizer:
    """Yields the bytecode, names and constants of callables, and their values of `value_types`."""

    def __init__(self, value_types: tuple[type, ...]) -> None:
        self._value_types = value_types
        self._visited: set[int] = set()

    def iterate_tokens(self, x: Any, package: str | None = None) -> Iterator[Any]:
        """Yield the tokens of `x`. A callable from outside any `package` gives only its name."""
        parts: list[Any] = []
        if isinstance(x, self._value_types):
            yield x
        elif isinstance(x, tuple):
            parts = list(x)
        elif not callable(x) or id(x) in self._visited:
            return
        elif isinstance(x, functools.partial):
            yield sorted(x.keywords)
            parts = [x.func, *x.args, *(x.keywords[name] for name in sorted(x.keywords))]
        elif inspect.ismethod(x):
            parts = [x.__func__, *_collect_attributes(x.__self__)]
        elif package not in (None, _get_package(x)):
            yield getattr(x, "__name__", type(x).__name__)
        elif isinstance(x, types.FunctionType):
            yield from _iterate_instructions(x.__code__)
            package = _get_package(x)
            parts = list(_collect_variables(x))
        else:
            yield getattr(x, "__name__", None)
            members = (member for base in type(x).__mro__ for member in vars(base).values())
            package = _get_package(x)
            parts = [*filter(inspect.isfunction, members), *_collect_attributes(x)]
        self._visited.add(id(x))
        for part in parts:
            yield from self.iterate_tokens(part, package)


def digest_code(function: Any, value_types: tuple[type, ...]) -> dict[str, str]:
    """Hash the code of a callable, or a tuple of them, without calling it.

    It covers the functions of its package that it refers to, and those of its defaults, bound
    arguments, outer variables and attributes that are instances of `value_types`.
    """
    tokens = list(_Tokenizer(value_types).iterate_tokens(function))
    digest = hashlib.sha256(repr(tokens).encode())
    return {"python": sys.implementation.cache_tag, "digest": digest.hexdigest()}


def is_same_code(first: dict[str, str], second: dict[str, str]) -> bool:
    """Compare two results of `digest_code`. Bytecode is comparable within one Python version."""
    return first["python"] != second["python"] or first["digest"] == second["digest"]
