"""Records for the benchmarks, and requests spread over them."""

import json
import random
from urllib.parse import urlencode

from changes.feeds import registry
from changes.log import cursors
from changes.utils.ids import new_id
from notes.topics import topic_key

TOPICS, AUTHORS = 100, 85
BODY = "A note of a usual length, about a fix that worked once and may well work again. " * 4
NOTE = {"body": BODY, "topic": "posted"}

# Real actions would take an hour, so these events have no records.
DIRECTORY_EVENTS = """
from changes.log.numbering import number_all
from changes.utils import chunks
from tests.support.events import append
from changes.feeds import Change
from changes.utils.ids import new_id
from feedsite.directory.feeds import feed
for numbers in chunks.chunks(range(%d)):
    changes = []
    for n in numbers:
        data = dict(binding_id=new_id("bnd"), organization_id=new_id("org"), state="active")
        data |= dict(binding_version=1, bundle_sha256="x" * 43)
        subject = dict(trust_domain=f"service-{n}.example.com")
        changes.append((data["binding_id"], Change("binding.activated", data, subject)))
    append(feed.sources[-1], changes)
    number_all(feed)
"""


def write_export(path, count):
    """Of 100 records, 89 are notes (10 of them linked), 10 are reports and 1 is a withdrawal."""
    dice, authors = random.Random(1), [new_id("act") for _ in range(AUTHORS)]
    when = "2026-01-01T00:00:00.000Z"

    def identity(prefix, folder):
        id = new_id(prefix)
        return {"id": id, "origin": f"https://feeds.example.org/{folder}/{id}"}

    with path.open("w") as file:
        last = {}
        for n in range(count):
            line = {"actor_id": dice.choice(authors), "author": "bench", "created_at": when}
            if n % 100 == 99:
                line = {"type": "withdrawal", **last, "withdrawn_at": when}
            elif n % 10 == 8:
                line |= {"type": "report", **identity("rep", "reports"), "note_id": last["id"]}
                line |= {"revision": last["revision"], "evidence": BODY[:80]}
                line["outcome"] = "flag" if n % 100 == 8 else "worked"
            else:
                if n % 10 == 5:
                    line["derived_from"] = {name: last[name] for name in ("origin", "revision")}
                last = identity("note", "notes") | {"revision": dice.randbytes(12).hex()}
                topic = f"topic-{dice.randrange(TOPICS)}" if n else "quiet"
                line |= {"type": "note", **last, "body": BODY, "topic": topic}
            print(json.dumps(line), file=file)
    return path


def fill(node, count):
    """That many events in each feed."""
    node.run("import", write_export(node.log.with_name("records"), count))
    node.python(DIRECTORY_EVENTS % count)
    settle(index(node))
    return node


def index(node):
    """Or the server would build the search index during a measurement."""
    node.python("from notes.search import indexer; indexer.catch_up()")
    return node


def settle(node):
    """What autovacuum and the checkpointer would otherwise do during a measurement."""
    if node.variables["DATABASE_URL"]:
        node.sql("VACUUM ANALYZE")
        node.sql("CHECKPOINT")


def path(node, feed, at, *, limit=100, topic=None, epoch=None):
    view = registry[feed].view(feed=registry[feed])
    key = topic and view.feed.scope_key("topic", topic_key(topic))
    cursor = cursors.encode(cursors.Cursor(epoch or node.epoch(), *at), view.label(key))
    query = {view.cursor_param: cursor, "limit": limit} | ({"topic": topic} if topic else {})
    return f"{'/changes' if feed == 'notes' else '/v1/changes'}?{urlencode(query)}"


def spread(node, feed, limit, *, scoped=False):
    """Requests for full pages, from cursors all over the log."""
    room = limit * (TOPICS * 3 // 2 if scoped else 1)
    events = f"SELECT position FROM changes_event WHERE feed = '{feed}'"
    last = f"({events} ORDER BY position DESC LIMIT 1 OFFSET {room})"
    tagged = events.replace("position", "position, tag")
    rows = node.sql(f"{tagged} AND position < {last} ORDER BY random() LIMIT 2000") or [(0, 0)]
    epoch = node.epoch()
    return [
        path(
            node,
            feed,
            at,
            limit=limit,
            epoch=epoch,
            topic=f"topic-{n % TOPICS}" if scoped else None,
        )
        for n, at in enumerate(rows)
    ]


def caught_up(node, feed="notes"):
    [head] = node.sql(f"SELECT position, tag FROM changes_head WHERE feed = '{feed}'")
    return [path(node, feed, head)]


POST = [f"/notes\t{json.dumps(NOTE)}"]
