from django.db import transaction
from django.utils import timezone

from changes.tracking import describing, outbox


def append(source, changes):
    """Events that have no records behind them, from pairs of a record id and a Change."""
    now = timezone.now()
    drafts = ((id, describing.draft(source.feed, id, change, now)) for id, change in changes)
    with transaction.atomic():
        outbox.add(
            source,
            (
                ("delete", id, describing.Described("deleted", id, id, draft).dumps())
                for id, draft in drafts
            ),
        )
