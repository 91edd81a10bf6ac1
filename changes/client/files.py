import os
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from changes.client.errors import ClientError


def replace(path: Path, text: str, mode: int = 0o600) -> None:
    """A crash leaves the old file or the new one, whole. The caller holds a lock on the path."""
    draft = path.with_name(f".{path.name}.draft")
    draft.unlink(missing_ok=True)
    draft.touch(mode=mode, exist_ok=False)
    with draft.open("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def exclusive_lock(path: Path, user: str) -> AbstractContextManager[Any]:
    try:
        return FileLock(f"{path}.lock", mode=0o600, thread_local=False).acquire(blocking=False)
    except Timeout:
        raise ClientError(f"Another {user} is using {path}.") from None
