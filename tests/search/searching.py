"""Shorthand for tests that run the indexer in their own thread."""

import json
from datetime import UTC, datetime, timedelta
from urllib.parse import urlencode
from uuid import uuid4

from django.core.management import call_command

from changes.log.numbering import number_all
from notes.feeds import feed
from notes.search import indexer
from tests.support.api import get, ok

START = datetime(2020, 1, 1, tzinfo=UTC)


def index():
    number_all(feed)
    indexer.catch_up()


def found(q, **params):
    """The ids on every page."""
    ids, url = [], f"/notes?{urlencode({'q': q, **params})}"
    while url:
        page = ok(get(url))
        ids += [item["id"] for item in page["items"]]
        url = page["next_url"]
    return ids


def state():
    return ok(get("/notes", q="any"))["index"]


def line(body, seconds=0, **fields):
    """A note as an export has it."""
    id, at = f"note_{uuid4().hex}", START + timedelta(seconds=seconds)
    identity = {"id": id, "origin": f"https://old.example/notes/{id}", "revision": "1"}
    usual = {"type": "note", "actor_id": "act_a", "created_at": at.isoformat(), "title": "-"}
    return usual | identity | {"body": body} | fields


def write(path, lines):
    path.write_text("".join(f"{json.dumps(it)}\n" for it in lines))
    return str(path)


def load(folder, lines):
    call_command("import", write(folder / "export", lines), verbosity=0)
