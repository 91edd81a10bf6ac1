"""Replaces files whole, and locks them.

A draft is written in a private folder that is locked while in use, so that stale ones can be swept.
"""

import fcntl
import glob
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from changes.client.errors import ClientError

SUFFIX = ".draft"


@contextmanager
def replacing(path: Path, mode: int = 0o600) -> Iterator[Path]:
    """Yield a draft's path. The draft replaces `path` only once it is complete and on disk."""
    sweep(path.parent, path.name)
    with draft_folder(path.parent, path.name) as folder:
        (draft := folder / "file").touch(mode=mode)
        yield draft
        _sync(draft)
        draft.replace(path)
    _sync(path.parent)


def replace(path: Path, text: str, mode: int = 0o600) -> None:
    with replacing(path, mode) as draft:
        draft.write_text(text, encoding="utf-8")


@contextmanager
def draft_folder(parent: Path, name: str) -> Iterator[Path]:
    folder = Path(tempfile.mkdtemp(SUFFIX, f".{name}.", parent))
    handle = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(handle, fcntl.LOCK_EX)
        (folder / "locked").touch()
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        os.close(handle)


def sweep(parent: Path, name: str | None = None) -> None:
    """Remove the drafts, of one file or of all, whose processes were killed."""
    for folder in parent.glob(f".{glob.escape(name) if name else '*'}.*{SUFFIX}"):
        with suppress(OSError):
            # Skip a folder that is not locked yet: it is new, and holds nothing.
            if (folder / "locked").exists():
                handle = os.open(folder, os.O_RDONLY)
                try:
                    fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(folder)
                finally:
                    os.close(handle)


def exclusive_lock(path: Path, user: str) -> AbstractContextManager[Any]:
    try:
        return FileLock(f"{path}.lock", mode=0o600, thread_local=False).acquire(blocking=False)
    except Timeout:
        raise ClientError(f"Another {user} is using {path}.") from None


def place_of(path: Path) -> list[object]:
    """Identify a file, as opposed to its copies. Omits the device number, which reboots change."""
    return [str(path.resolve()), path.stat().st_ino]


def _sync(path: Path) -> None:
    handle = os.open(path, os.O_RDONLY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)
