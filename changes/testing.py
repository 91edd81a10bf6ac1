"""For a project's own tests. Both functions work inside a TestCase."""

from typing import Any
from urllib.parse import urlencode

from changes.client import exact_json
from changes.errors import no_such_feed
from changes.feeds import Feed, registry
from changes.log import due_work, numbering
from changes.recovery import identity
from changes.subscriptions import actions, failed_deliveries, foreground, registration
from changes.subscriptions.declarations import LARGEST_BATCH, MIRROR, parse_scope
from changes.subscriptions.failures import Failure
from changes.subscriptions.models import tables
from changes.subscriptions.reader import Reader
from changes.subscriptions.workers import Worker

# Each round delivers the events that the functions' own writes made in the round before.
MOST_ROUNDS = 100


def events(feed: Feed | str, **scope: object) -> list[dict[str, Any]]:
    """The events so far of a feed, or of a scope's values, each as an HTTP reader gets it."""
    if isinstance(feed, str):
        if feed not in registry:
            raise no_such_feed(feed, registry)
        feed = registry[feed]
    name, value = feed.only_scope(scope) if scope else ("", [])
    values = value if isinstance(value, list) else [value]
    pairs = [parse_scope(feed, {name: it}) for it in values]
    if scope and not pairs:
        return []
    reader = Reader(feed, urlencode(pairs))
    numbering.number_all(feed)
    # Many slow writes in one backlog are held, though nothing is wrong with them.
    due_work.run(feed)
    cursor, found = reader.text(reader.start("start")), []
    while True:
        page = reader.read(cursor, LARGEST_BATCH)
        found += exact_json.loads(reader.view.items(page.events))
        if not page.has_more:
            return found
        cursor = reader.after(page)


def run_subscriptions(*names: str) -> None:
    """Run those that are named, or all, until each has caught up. A paused one stays paused.

    If a function or a handler raises, the others still run, and then its exception is raised here.
    """
    registration.store_declared()
    # The parallel test runner gives each process a copy of the database.
    for table in tables() if identity.is_test_run() else ():
        table.objects.update(identity=identity.present())
    rows = [*map(actions.find, names)] or actions.every()
    rows = [row for row in rows if not (row.paused_because or row.obstacle)]
    for row in rows:
        if failed_deliveries.retry(row) and row.kind == MIRROR:
            # The retry sends the record as the feed has it, and the test may have just mended it.
            numbering.number_all(registry[row.feed])
    failures: dict[str, Failure] = {}

    async def run(worker: Worker) -> bool:
        if failure := await worker.run() or worker.first_failure:
            failures[worker.row.pk] = failure
        return worker.has_delivered

    for _ in range(MOST_ROUNDS):
        if not any([foreground.work(row, run) for row in rows if row.pk not in failures]):  # noqa: C419
            break
    else:
        raise RuntimeError("The subscriptions never catch up: their own writes keep giving events.")
    for failure in failures.values():
        raise failure.__cause__ or failure
