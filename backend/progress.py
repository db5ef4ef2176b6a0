"""A progress bar that is drawn only on a terminal, and changes nothing else in the process."""

import functools
import threading
from typing import Any


@functools.cache
def _get_bar_class() -> Any:
    from tqdm.auto import tqdm  # slow to import

    # tqdm's default lock sets multiprocessing's start method, and its monitor starts a thread.
    bar_class: Any = type("Bar", (tqdm,), {"monitor_interval": 0})
    bar_class.set_lock(threading.RLock())
    return bar_class


def make_progress_bar(items: Any = None, *, shown: bool, **options: Any) -> Any:
    """Return a ``tqdm`` bar, which is drawn if `shown` is true and stderr is a terminal."""
    disable = None if shown else True  # with None, tqdm tests for a terminal
    return _get_bar_class()(items, leave=False, miniters=1, disable=disable, **options)
