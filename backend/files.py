"""Atomic file writes, which are safe with concurrent readers and if the writer is killed."""

import functools
import glob
import os
import secrets
import stat
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

PathLike: TypeAlias = str | os.PathLike[str]

_DEFAULT_MODE = 0o666  # as in `open`, before the umask


def write_atomically(path: PathLike, data: Any) -> None:
    """Write the bytes `data` to `path`, which has either its old or its new content at all times.

    They are written to ``.NAME.XXXXXXXX.partial`` in the same directory, which is flushed to disk
    and then renamed.
    """
    target = Path(path).resolve()  # replaces the target of a symbolic link, not the link
    if target.exists() and not target.is_file():
        raise ValueError(f"{os.fspath(path)} is a directory or a device; give the path of a file")
    partial = target.with_name(f".{target.name}.{secrets.token_hex(4)}.partial")
    try:
        mode = stat.S_IMODE(target.stat().st_mode) if target.is_file() else None
        opener = functools.partial(os.open, mode=_DEFAULT_MODE if mode is None else mode)
        with open(partial, "xb", opener=opener) as file:
            if mode is not None:
                # CIFS refuses chmod. The file then lacks only the bits that the umask cleared.
                with suppress(OSError):
                    os.chmod(partial, mode)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        with suppress(OSError):
            partial.unlink()


def remove_partial_writes(path: PathLike) -> None:
    """Delete the temporary files of killed writes to `path`. No write may be in progress."""
    target = Path(path).resolve()
    for partial in target.parent.glob(f".{glob.escape(target.name)}.{'[0-9a-f]' * 8}.partial"):
        partial.unlink(missing_ok=True)
