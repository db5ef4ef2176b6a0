"""The figures of the plot functions. Matplotlib is imported when the first one is created."""

from typing import Any

from orthoharm.backend.validation import import_extra


def create_axes(figure_inches: tuple[float, float] | None = None, **options: Any) -> Any:
    """Return the axes of a new figure of size `figure_inches`. `options` go to ``add_subplot``."""
    pyplot = import_extra("matplotlib.pyplot", "plot")
    return pyplot.figure(figsize=figure_inches, layout="constrained").add_subplot(**options)
