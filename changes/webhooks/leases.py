"""One worker at a time holds a webhook, and only its holder moves the cursor."""

import logging
import random
from collections.abc import Collection
from datetime import timedelta
from typing import Any

import orjson
from django.db import Error, connection, transaction
from django.db.models import Exists, OuterRef, Q, QuerySet

from changes.errors import Refusal, RetryLater
from changes.feeds import registry
from changes.log import cursors, reading
from changes.models import ScopeEntry
from changes.recovery import epochs, identity, witness
from changes.utils import sql
from changes.utils.times import DAY, SECOND
from changes.webhooks import actions, messages
from changes.webhooks.messages import Message, Outcome
from changes.webhooks.models import SECRET_FIELDS, Webhook

logger = logging.getLogger(__name__)

LEASE = 5 * SECOND
LONGEST_BACKOFF, LONGEST_RETRY_AFTER = 600 * SECOND, DAY
PAUSE_AFTER = 3 * DAY
ATTEMPTS_KEPT = 10
# How often a quiet scope's cursor follows the head, so that it does not expire.
QUIET = timedelta(minutes=1)
# What an operator can change while a worker holds the webhook.
RELOADED = ("paused", *SECRET_FIELDS)


def due(holder: str, busy: Collection[str]) -> list[str]:
    """The webhooks that are free, and may have something to send."""
    if not Webhook.objects.filter(paused="").exists():
        return []
    now = sql.clock()
    entries = ScopeEntry.objects.filter(
        key=OuterRef("scope_key"), position__gt=OuterRef("position")
    )
    free = _free(holder, now).exclude(pk__in=busy).annotate(has_entries=Exists(entries))
    rows = list(free.values_list("pk", "feed", "cursor", "owed", "scope", "has_entries", "held_at"))
    heads = {name: reading.catch_up(registry[name]) for name in {row[1] for row in rows}}
    found = []
    for id, feed, text, owed, scope, has_entries, held_at in rows:
        cursor, page = cursors.decode(text)[0], heads[feed]
        quiet = min(QUIET, (registry[feed].retention or 4 * QUIET) / 4).total_seconds() * SECOND
        if cursor.epoch == page.epoch and cursor.position < page.head:
            is_due = not scope or has_entries or abs(now - held_at) > quiet
        else:
            is_due = cursor != page.cursor
        if owed or is_due:
            found.append(id)
    if found:
        # A restore may have brought back a webhook that was removed.
        witness.check(remember=False)
    return found


def _free(holder: str, now: int) -> QuerySet[Webhook]:
    # A time too far ahead says nothing: the clock has been set back.
    is_held = ~Q(holder__in=["", holder]) & Q(held_at__range=(now - LEASE, now + LEASE))
    is_waiting = Q(retry_at__gt=now, held_at__lt=now + LEASE)
    active = Webhook.objects.filter(paused="", identity__in=identity.accepted())
    return active.filter(feed__in=list(registry)).exclude(is_held | is_waiting)


def renew(holder: str, ids: Collection[str]) -> None:
    Webhook.objects.filter(pk__in=ids, holder=holder).update(held_at=sql.clock())


class Lease:
    """It ends when a write finds the webhook paused, removed, restored or held by another."""

    def __init__(self, webhook: Webhook) -> None:
        self.webhook, self.is_held, self.now = webhook, True, webhook.held_at

    @classmethod
    def take(cls, id: str, holder: str) -> "Lease | None":
        now = sql.clock()
        _free(holder, now).filter(pk=id).update(holder=holder, held_at=now)
        found = Webhook.objects.filter(pk=id, holder=holder, held_at=now).first()
        return cls(found) if found else None

    def release(self) -> None:
        Webhook.objects.filter(pk=self.webhook.pk, holder=self.webhook.holder).update(holder="")

    def next_messages(self) -> list[Message]:
        it = self.webhook
        # An order from an earlier epoch gives way to a new one: a restore may have brought it back.
        if it.owed and cursors.decode(it.cursor)[0].epoch == epochs.current(it.feed).token:
            return [Message.loads(it.owed, it.sequence)]
        try:
            found, cursor = messages.after(it)
        except RetryLater:
            return []
        except Error:
            raise
        except Exception as error:
            if not isinstance(error, Refusal):
                logger.exception("The feed's view failed for the webhook %s.", it)
            self._fail("", Outcome(error=f"The feed cannot be read: {ascii(str(error))[:300]}"))
            return []
        if not found:
            self._move(cursor)
        elif found[0].is_resync:
            self._move(cursor, owed=found[0].dumps(), sequence=found[0].sequence)
        return found

    def record(self, message: Message, outcome: Outcome) -> None:
        if not 200 <= outcome.status < 300:
            return self._fail(message.type, outcome)
        done = {"previous_cursor": message.cursor, "owed": "", "failures": 0, "retry_at": 0}
        attempts = self._attempts(message.type, outcome)
        self._move(message.cursor, sequence=message.sequence, attempts=attempts, **done)

    @transaction.atomic
    def _fail(self, type: str, outcome: Outcome) -> None:
        it, self.now = self.webhook, sql.clock()
        since = it.failing_since if it.failures else self.now
        backoff = min(2 ** min(it.failures, 10) * SECOND, LONGEST_BACKOFF) * random.uniform(0.8, 1)
        delay = max(backoff, min(outcome.retry_after * SECOND, LONGEST_RETRY_AFTER))
        self._write(
            attempts=self._attempts(type, outcome),
            failures=it.failures + 1,
            failing_since=since,
            retry_at=self.now + round(delay),
            last_error=str(outcome),
            last_error_at=self.now,
        )
        if not self.is_held:
            return
        self.is_held = False
        if it.failures == 1:
            logger.warning("The webhook %s is failing: %s", it, outcome)
        # A clock that leaps ahead must not pause it at its first failures.
        has_given_up = self.now - since > PAUSE_AFTER and it.failures > 3
        if outcome.status == 410 or has_given_up:
            reason = (
                "It has failed for three days." if has_given_up else "The receiver answered 410."
            )
            actions.pause(it.pk, reason)
            logger.error("The webhook %s is paused. %s", it, reason)

    def _attempts(self, type: str, outcome: Outcome) -> list[Any]:
        attempt = [self.now, type, str(outcome), round(outcome.seconds * 1000)]
        return [attempt, *self.webhook.attempts][:ATTEMPTS_KEPT]

    def _move(self, cursor: str, **values: Any) -> None:
        self._write(cursor=cursor, position=cursors.decode(cursor)[0].position, **values)

    def _write(self, **values: Any) -> None:
        """One statement, since it runs for each event. It also learns what an operator has done."""
        it = self.webhook
        params = [orjson.dumps(v).decode() if isinstance(v, list) else v for v in values.values()]
        rows = sql.run(
            f"UPDATE changes_webhook SET {', '.join(f'{name} = %s' for name in values)},"
            f" held_at = {sql.CLOCK[connection.vendor]}"
            " WHERE id = %s AND holder = %s AND cursor = %s"
            f" RETURNING held_at, {', '.join(RELOADED)}",
            [*params, it.pk, it.holder, it.cursor],
        )
        vars(it).update(values)
        if rows:
            self.now, *stored = rows[0]
            for name, value in zip(RELOADED, stored, strict=True):
                is_json = isinstance(getattr(it, name), list)
                setattr(it, name, orjson.loads(value) if is_json else value)
        self.is_held = bool(rows) and not it.paused
