from django.db import transaction
from django.utils import timezone

from changes.capture import outbox
from changes.pipeline import describing


def append(source, changes):
    """Events that have no records behind them, from pairs of a record id and a Change."""
    now = timezone.now()
    events = ((id, describing.new_event(source.feed, id, change, now)) for id, change in changes)
    with transaction.atomic():
        outbox.request(
            source,
            (
                outbox.Request(
                    "delete", id, describing.Described("deleted", id, id, event).dumps("")
                )
                for id, event in events
            ),
        )
