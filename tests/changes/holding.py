"""Moves held records through time."""

from django.db.models import F

from changes.log import due_work, numbering
from changes.models import Head, HeldRecord
from changes.utils.times import SECOND


def held():
    return sorted(HeldRecord.objects.values_list("row_id", flat=True))


def later(feed, seconds=0):
    """As if so long had passed, and every retry were due."""
    numbering.number_all(feed)
    earlier = {name: F(name) - seconds * SECOND for name in ("since", "raised_at")}
    HeldRecord.objects.update(**earlier, retry_at=1)
    Head.objects.update(dropped_at=F("dropped_at") - seconds * SECOND)
    due_work.run(feed)
    numbering.number_all(feed)
