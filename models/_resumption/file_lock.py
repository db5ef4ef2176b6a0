"""An advisory lock that prevents two jobs from using the same checkpoint."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path


def _acquire_lock(lock_path: Path, stack: ExitStack) -> bool:
    """Lock the file `lock_path` until `stack` closes. Raise BlockingIOError if it is locked."""
    if sys.platform == "win32":
        return False
    import fcntl

    while True:
        file = stack.enter_context(lock_path.open("ab"))
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if not isinstance(error, BlockingIOError):  # no job can be holding it
                lock_path.unlink(missing_ok=True)
            raise
        # The previous holder may have deleted this file between the open and the flock.
        with suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(file.fileno()), lock_path.stat()):
                stack.callback(lock_path.unlink, missing_ok=True)
                return True


@contextmanager
def lock_checkpoint(path: str) -> Iterator[bool]:
    """Hold ``.NAME.lock`` in the directory of `path`, or raise RuntimeError if it is locked.

    Yields False where the directory is read-only or the file system refuses locks. The operating
    system releases the lock of a killed process.
    """
    target = Path(path).resolve()
    with ExitStack() as stack:
        try:
            is_locked = _acquire_lock(target.with_name(f".{target.name}.lock"), stack)
        except BlockingIOError:
            raise RuntimeError(
                f"{path} is in use by another call of fit; give each job its own checkpoint, and "
                "give the ranks of one job comm="
            ) from None
        except OSError:
            is_locked = False
        yield is_locked
