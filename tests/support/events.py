from django.db import transaction
from django.utils import timezone

from changes.capture import outbox
from changes.pipeline import answers


def append(source, changes):
    """Events that have no records behind them, from pairs of a record id and a Change."""
    now = timezone.now()
    events = ((id, answers.new_event(source.feed, id, change, now)) for id, change in changes)
    with transaction.atomic():
        outbox.request(
            source,
            (
                outbox.Request("delete", id, answers.Described("deleted", id, id, event).dumps(""))
                for id, event in events
            ),
        )
