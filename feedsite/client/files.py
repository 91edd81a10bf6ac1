import os
from pathlib import Path


def replace(path: Path, text: str) -> None:
    """A crash leaves the old file or the new one, whole. The caller holds a lock on the path."""
    draft = path.with_name(f".{path.name}.draft")
    draft.unlink(missing_ok=True)
    draft.touch(mode=0o600, exist_ok=False)
    with draft.open("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
