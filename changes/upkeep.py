"""The engine's own background jobs, and what a server does before and after serving."""

import threading
from contextlib import suppress

from django.db import Error

from changes import scheduler
from changes.backends import backend
from changes.client.connections import Lane
from changes.conf import conf
from changes.errors import RetryLater
from changes.feeds import Feed, registry
from changes.install import table_check
from changes.log import audits, due_work, numbering, pruning, reading, rewrites
from changes.recovery import epochs, witness
from changes.subscriptions import runner
from changes.utils.threads import as_job, in_background


def prepare() -> None:
    """Run once, before the first request is served."""
    witness.check()
    # Reserve positions: the state folder may have been rolled back with the database, unnoticed.
    epochs.reserve({})
    epochs.serve_test_events(conf.SERVE_TEST_EVENTS)
    witness.check()


def number_backlogs() -> None:
    """Number the writes that no reader has asked for yet."""
    # A batch of each in turn, so that one feed's backlog does not hold up another's.
    while any([_number_some(feed) for feed in registry.values()]):  # noqa: C419
        backend.connections.release()


def _number_some(feed: Feed) -> bool:
    if (page := reading.peek(feed)).needs_attention:
        due_work.start(feed)
    return page.backlog and numbering.try_number(feed)


def finish() -> None:
    """At shutdown, save the last events in the state folder for the next restore check."""

    def last_look() -> None:
        with in_background(), suppress(Error, RetryLater), as_job(Lane.URGENT):
            witness.check()

    # A locked or unreachable database must not hold up the shutdown.
    thread = threading.Thread(target=last_look, daemon=True)
    thread.start()
    thread.join(timeout=1)


def start() -> threading.Event:
    """Run these jobs and those of other apps, until the returned event is set."""
    scheduler.every(0.25, witness.check)
    scheduler.every(0.25, number_backlogs)
    scheduler.every(5, table_check.check_tables)
    scheduler.every(5, rewrites.repair_noted)
    scheduler.every(60, pruning.prune_all)
    if audits.is_needed():
        scheduler.always(audits.run)
    if runner.is_needed():
        scheduler.always(runner.run)
    return scheduler.start()
