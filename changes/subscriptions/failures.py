"""Why a batch was not delivered.

An error's own message may hold a record's text. So it is stored in quotes, after the cause, and is
cut off when the feed forgets any record.
"""

import re
from contextlib import suppress
from typing import Any

from django.db.models import F
from django.dispatch import receiver

from changes.log.erasure import forgotten
from changes.subscriptions.models import FailedDelivery, MirrorCheck, tables

MOST_QUOTED = 1000


class Failure(Exception):
    def __init__(
        self, message: str, *, at: int = 0, retry_after: float = 0, pause: str = "", **values: Any
    ) -> None:
        """`at` defaults to now. `pause` is a reason to stop trying. `values` go in the row."""
        super().__init__(message)
        self.at, self.retry_after, self.pause, self.values = at, retry_after, pause, values

    @classmethod
    def of(cls, error: BaseException, cause: str = "") -> "Failure":
        message = cause or type(error).__name__
        with suppress(Exception):
            if text := str(error)[:MOST_QUOTED]:
                message += f": {text!r}"
        return cls(message)


def without_quote(message: str) -> str:
    return re.split(""": ['"]""", message, maxsplit=1)[0]


@receiver(forgotten)
def _erase_quotes(feed: str, **kwargs: Any) -> None:
    for table in tables():
        rows = table.objects.filter(feed=feed)
        # A worker that read its batch earlier sees the new count, and stores no quote.
        rows.update(erasures=F("erasures") + 1)
        for id, error in list(rows.exclude(last_error="").values_list("pk", "last_error")):
            rows.filter(pk=id).update(last_error=without_quote(error))
    failed = FailedDelivery.objects.filter(feed=feed)
    for quoting in list[Any]([failed, MirrorCheck.objects.filter(subscription__feed=feed)]):
        for id, error in list(quoting.exclude(error="").values_list("pk", "error")):
            if without_quote(error) != error:
                quoting.filter(pk=id).update(error=without_quote(error))
