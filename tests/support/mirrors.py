import json
import sqlite3
from contextlib import closing, suppress


def rows(file):
    """A mirror's records, or None if it has no table yet."""
    with (
        suppress(sqlite3.OperationalError),
        closing(sqlite3.connect(f"file:{file}?mode=rw", uri=True)) as copy,
    ):
        return {
            (type, id): json.loads(data) for type, id, data in copy.execute("SELECT * FROM records")
        }


def board(node):
    """What a whole mirror should hold, by the API's lists."""

    def listed(path):
        query = {"limit": 500}
        while True:
            page = node.get(path, **query).json()
            yield from ({k: v for k, v in item.items() if k != "author"} for item in page["items"])
            if not page["next_url"]:
                return
            query["after"] = page["items"][-1]["id"]

    notes = {("note", note["id"]): note for note in listed("/notes")}
    reported = "SELECT DISTINCT n.uid FROM notes_note n JOIN notes_report ON note_id = n.id"
    paths = [f"/notes/{uid}/reports" for (uid,) in node.sql(f"{reported} WHERE NOT is_withdrawn")]
    return notes | {("report", report["id"]): report for path in paths for report in listed(path)}
