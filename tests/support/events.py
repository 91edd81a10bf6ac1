from django.db import transaction
from django.utils import timezone

from changes.capture import outbox
from changes.pipeline import answers
from changes.pipeline.events import new_event


def append(source, changes):
    """Events that have no records behind them, from pairs of a record id and a Change."""
    feed, now = source.feed, timezone.now()

    def request(id, change):
        event = new_event(feed, id, change, now, feed.scope_keys(change))
        return outbox.Request(
            "delete", id, answers.dumps(answers.Answers("deleted", id, event), id, "")
        )

    with transaction.atomic():
        outbox.request(source, (request(*pair) for pair in changes))
