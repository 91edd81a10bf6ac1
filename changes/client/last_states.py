"""Each record's last state, in a temporary file, so that memory does not grow with a copy."""

import sqlite3
from collections.abc import Iterator, Sequence
from typing import Any

from changes.client import exact_json


class LastStates:
    def __init__(self) -> None:
        # An empty name gives a private temporary file, which goes even if the process is killed.
        self.file = sqlite3.connect("")
        self.file.execute("CREATE TABLE states (id TEXT PRIMARY KEY, data)")

    def add(self, page: Sequence[Sequence[Any]]) -> None:
        """Pairs of id and data, each id once. A deletion has only its id."""
        rows = ((it[0], exact_json.dumps(it[1])) for it in page if len(it) > 1)
        self.file.executemany("REPLACE INTO states VALUES (?, ?)", rows)
        self.file.executemany(
            "DELETE FROM states WHERE id = ?", (it for it in page if len(it) == 1)
        )

    def __contains__(self, id: str) -> bool:
        return bool(self.file.execute("SELECT 1 FROM states WHERE id = ?", [id]).fetchone())

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        rows = self.file.execute("SELECT id, data FROM states")
        while some := rows.fetchmany(2000):
            ids, texts = zip(*some, strict=True)
            yield from zip(ids, exact_json.loads(b"[%s]" % b",".join(texts)), strict=True)

    def close(self) -> None:
        self.file.close()
