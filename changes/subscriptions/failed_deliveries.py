"""The events that a handler or a mirror has set aside, so that other records' events can go on.

Whoever changes a subscription's failed deliveries first locks the subscription's row.
"""

from collections.abc import Collection
from typing import Any

from django.db import DEFAULT_DB_ALIAS, transaction
from django.db.models import Count, Q, QuerySet
from django.dispatch import receiver

from changes.backends import backend
from changes.client import exact_json
from changes.errors import Refusal
from changes.feeds import Feed
from changes.log import cursors
from changes.log.driver import dropping_writes
from changes.log.erasure import Record, forgotten
from changes.subscriptions import actions, leases
from changes.subscriptions.declarations import HANDLER, declared
from changes.subscriptions.failures import without_quote
from changes.subscriptions.models import BaseSubscription, FailedDelivery, Subscription
from changes.subscriptions.reader import Reader, Resync
from changes.utils import sql

# With more than these, a subscription stops.
MOST = 1000
DROPPED = "Some writes could not be described, and were dropped. The log names their records."
NEVER_DISCARDED = "An order to resync is never skipped. Mend the handler, and retry."
# These run for each event, and the ORM would take longer to build them than a handler to run.
FIRST_OF_RECORD = """SELECT id FROM changes_faileddelivery
    WHERE subscription_id = %s AND record_id = %s AND record_type = %s AND source = %s
    ORDER BY id LIMIT 1"""
MAKE_NEXT_DUE = f"""UPDATE changes_faileddelivery SET retry_at = 0
    WHERE retry_at IS NULL AND id = ({FIRST_OF_RECORD})"""


def of(row: BaseSubscription) -> QuerySet[FailedDelivery]:
    return FailedDelivery.objects.filter(subscription_id=row.pk)


def counts() -> dict[str, int]:
    """By subscription, for those that have any."""
    return dict(FailedDelivery.objects.values_list("subscription").annotate(Count("pk")).order_by())


def is_due(now: int) -> Q:
    """A retry that lies too far ahead is due, since the clock has been set back."""
    return Q(retry_at__lte=now) | Q(retry_at__gt=now + 2 * leases.LONGEST_BACKOFF)


def add(row: BaseSubscription, now: int, error: str, **values: str) -> None:
    """With no `error`, it has not been tried, since it is behind another."""
    it = FailedDelivery(subscription_id=row.pk, feed=row.feed, since=now, error=error, **values)
    it.failures = int(bool(error))
    if not sql.run(FIRST_OF_RECORD, _record_of(it)):
        it.retry_at = now + leases.backoff(0) * it.failures
    it.save(using=DEFAULT_DB_ALIAS)


def note_failure(it: FailedDelivery, now: int, error: str) -> None:
    values = {"failures": it.failures + 1, "retry_at": now + leases.backoff(it.failures)}
    FailedDelivery.objects.filter(pk=it.pk).update(error=error, event_uid=it.event_uid, **values)


def remove(it: FailedDelivery) -> None:
    """Delete it, and make its record's next event due."""
    sql.run("DELETE FROM changes_faileddelivery WHERE id = %s", [it.pk])
    sql.run(MAKE_NEXT_DUE, _record_of(it))


@transaction.atomic
def retry(row: BaseSubscription, ids: Collection[int] | None = None) -> int:
    """Make them due now: all, or those with these ids. Returns how many."""
    row, rows = actions.lock(row), of(row).filter(retry_at__isnull=False)
    actions.change(row, retry_at=0)
    return (rows if ids is None else rows.filter(pk__in=ids)).update(retry_at=0)


@transaction.atomic
def discard(row: BaseSubscription, ids: Collection[int], operator: str) -> list[str]:
    """They are never delivered. Returns their names, which the subscription records."""
    row = actions.lock(row)
    chosen = list(of(row).filter(pk__in=ids).order_by("pk"))
    if any(it.is_resync for it in chosen):
        raise Refusal(NEVER_DISCARDED)
    names = [it.event_uid if it.event else f"{it.source} {it.record_id}" for it in chosen]
    errors = [it.error for it in chosen]
    for it in chosen:
        remove(it)
    skipped = actions.with_skips(row, sql.clock(), operator, zip(names, errors, strict=True))
    actions.change(row, retry_at=0, skipped=skipped)
    return names


def _record_of(it: FailedDelivery) -> list[str]:
    return [it.subscription_id, it.record_id, it.record_type, it.source]


@receiver(dropping_writes)
def _order_resync(feed: Feed, timeout: float, **kwargs: Any) -> None:
    """A copy needs only the later state, but a handler has missed those writes."""
    if not any(it.kind == HANDLER and it.feed is feed for it in declared.values()):
        return
    with backend.transactions.short(timeout):
        for row in Subscription.objects.filter(feed=feed.name, kind=HANDLER).order_by("pk"):
            if not of(row := actions.lock(row)).filter(record_type="", failures=0).exists():
                order = Resync.because(DROPPED, Reader.of(row), cursors.decode(row.cursor)[0])
                event = exact_json.dumps(order.as_event()).decode()
                add(row, sql.clock(), "", record_type="", event_uid=order.id, event=event)


@receiver(forgotten)
def _erase(record: Record, **kwargs: Any) -> None:
    """A deletion stays, with no data, since other stores may have yet to drop the record.

    So does a mirror's row, which has none. The receiver in `failures` has locked the subscriptions.
    """
    same = {"feed": record.feed.name, "record_type": record.label, "record_id": record.id}
    for it in FailedDelivery.objects.filter(**same).exclude(event="").order_by("pk"):
        if (event := exact_json.loads(it.event))["change"] != "deleted":
            remove(it)
            continue
        kept = {name: event.get(name) for name in ("id", "event_type", "at", "record", "change")}
        erased = kept | {"subject": {}, "data": {}, "context": {}, "erased": True}
        values = {"event": exact_json.dumps(erased).decode(), "error": without_quote(it.error)}
        FailedDelivery.objects.filter(pk=it.pk).update(**values)
