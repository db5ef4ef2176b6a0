"""Objects whose settings cannot change after construction."""

from typing import Any

import numpy as np


class ReadOnlySettings:
    """A base class for objects whose tables and kernel arguments derive from their attributes.

    Attributes that a subclass adds after the last call of `_freeze_attributes` stay assignable.
    """

    _frozen_names: frozenset[str] = frozenset()

    def _freeze_attributes(self) -> None:
        """Make the attributes that exist now read-only, and the elements of their arrays too."""
        vars(self)["_frozen_names"] = frozenset(vars(self)) | {"_frozen_names"}
        self._freeze_arrays()

    def _freeze_arrays(self) -> None:
        for name in self._frozen_names:
            value = getattr(self, name)
            for element in value if isinstance(value, tuple) else (value,):
                if isinstance(element, np.ndarray):
                    element.flags.writeable = False

    def _check_assignable(self, name: str) -> None:
        if name in self._frozen_names:
            class_name = type(self).__name__
            raise AttributeError(
                f"{class_name}.{name} is read-only; construct a new {class_name} to change it"
            )

    def __setattr__(self, name: str, value: Any) -> None:
        self._check_assignable(name)
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        self._check_assignable(name)
        super().__delattr__(name)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._freeze_arrays()  # pickle and deepcopy return writeable arrays
