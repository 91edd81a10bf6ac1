import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from changes.client.files import place_of, replacing
from changes.recovery.state.base import Store

# How long to wait for another process, which may be frozen. Its `Timeout` is an OSError.
LOCK_SECONDS = 0.2
# A swap takes about this long, and a delivery may be waiting. The library's default is 50 ms.
POLL_SECONDS = 0.001


class Folder(Store):
    """A file for each text. A marker is an empty file, and its stamp is its time."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def __str__(self) -> str:
        return "the state folder"

    def place(self) -> list[object]:
        return place_of(self._made())

    def read(self, name: str) -> bytes | None:
        with suppress(FileNotFoundError):
            return (self.path / name).read_bytes()
        return None

    def swap(self, name: str, old: bytes | None, new: bytes) -> bool:
        lock = FileLock(self._made() / "lock", mode=0o600)
        with lock.acquire(timeout=LOCK_SECONDS, poll_interval=POLL_SECONDS):
            if self.read(name) != old:
                return False
            with replacing(self.path / name) as draft:
                draft.write_bytes(new)
        return True

    def delete(self, name: str) -> None:
        (self.path / name).unlink(missing_ok=True)

    def append(self, name: str, text: bytes) -> None:
        path = self._made() / name
        with open(path, "ab", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())

    def size(self, name: str) -> int:
        with suppress(FileNotFoundError):
            return (self.path / name).stat().st_size
        return 0

    def lines(self, name: str, start: int = 0) -> Iterator[bytes]:
        with suppress(FileNotFoundError), (self.path / name).open("rb") as file:
            file.seek(start if start >= 0 else max(0, file.seek(0, os.SEEK_END) + start))
            yield from file

    def touch(self, marker: str) -> None:
        (self._made() / marker).touch(mode=0o600)

    def stamps(self) -> dict[str, int]:
        return {it.name: it.stat().st_mtime_ns for it in self.path.glob("*.identity")}

    def is_up_to_date(self) -> bool:
        """A host is never cut off from its own folder."""
        return True

    def mark_up_to_date(self, seconds: float | None) -> None:
        """It always is."""

    def _made(self) -> Path:
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        return self.path
