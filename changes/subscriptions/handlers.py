"""Calls a handler with each event that matches, in a transaction of its own."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from changes.client import exact_json
from changes.log import contexts
from changes.log.reading import Page
from changes.models import Event, Head
from changes.subscriptions import failed_deliveries, tasks
from changes.subscriptions.declarations import declared
from changes.subscriptions.failures import Failure
from changes.subscriptions.functions import run_in_transaction
from changes.subscriptions.models import FailedDelivery
from changes.subscriptions.reader import Resync
from changes.subscriptions.retries import RetryingWorker
from changes.subscriptions.workers import Batch, unreadable
from changes.utils.among import among

logger = logging.getLogger(__name__)


class Match(NamedTuple):
    # To store once it has been handled or set aside.
    cursor: str
    record_type: str
    record_id: str
    uid: str
    # As JSON, since the handler may change what it gets.
    event: bytes


class HandlerWorker(RetryingWorker):
    async def deliver(self, batch: Batch) -> None:
        await self.call(self._deliver, batch)

    def redeliver(self, due: Sequence[FailedDelivery]) -> None:
        [it] = due

        def finish() -> bool:
            if is_held := self.lease.write():
                failed_deliveries.remove(it)
            return is_held

        if failure := self._handle(it.event, finish):
            with self.changing_failures():
                failed_deliveries.note_failure(it, self.lease.now, self.text_of(failure))

    def _deliver(self, batch: Batch) -> None:
        if isinstance(order := batch.content, Resync):
            matches = [Match(batch.cursor, "", "", order.id, exact_json.dumps(order.as_event()))]
        elif (found := self._matches(order, batch.cursor)) is None:
            self.has_more = True
            return
        else:
            matches = found
        behind = self._with_failures(matches)
        for it in matches:
            if not self._may_go_on():
                return
            finish = partial(self.lease.succeed, it.cursor)
            is_behind = (it.record_type, it.record_id) in behind
            if is_behind or (failure := self._handle(it.event, finish)):
                self._set_aside(it, None if is_behind else failure)
                behind.add((it.record_type, it.record_id))
        if self.row.cursor != batch.cursor and self._may_go_on():
            self.lease.succeed(batch.cursor)

    def _may_go_on(self) -> bool:
        # The rest of the page may hold text that has just been forgotten.
        if self.lease.erasures != self.row.erasures or self.failed > failed_deliveries.MOST:
            self.row.erasures, self.has_more = self.lease.erasures, True
            return False
        return self.lease.is_held

    def _handle(self, text: str | bytes, finish: Callable[[], bool]) -> Failure | None:
        target, event = declared[self.row.pk].target, exact_json.loads(text)
        is_task = tasks.is_task(target)
        call = partial(tasks.enqueue, target, event) if is_task else partial(target, event)
        try:
            run_in_transaction(self.lease, call, finish)
        except Failure as failure:
            # No event is to blame for a broker that is down.
            if is_task and tasks.is_outage(failure.__cause__):
                raise
            return failure
        self.has_delivered = True
        return None

    def _set_aside(self, it: Match, failure: Failure | None) -> None:
        with self.changing_failures():
            if self.lease.erasures != self.row.erasures:
                return
            failed_deliveries.add(
                *(self.row, self.lease.now, self.text_of(failure) if failure else ""),
                record_type=it.record_type,
                record_id=it.record_id,
                event_uid=it.uid,
                event=it.event.decode(),
            )
            self.lease.succeed(it.cursor)
        self.failed += 1
        if failure:
            line = (self.row, it.uid, failure)
            logger.warning("The handler %s failed on %s: %s", *line, exc_info=failure.__cause__)

    def _with_failures(self, matches: Sequence[Match]) -> set[tuple[str, str]]:
        if not (self.failed and matches):
            return set()
        rows = failed_deliveries.of(self.row).filter(
            among("record_id", {it.record_id for it in matches})
        )
        return set(rows.values_list("record_type", "record_id"))

    def _matches(self, page: Page, end: str) -> list[Match] | None:
        """None if the page has just been pruned."""
        wanted, feed, payloads = declared[self.row.pk].matching, self.row.feed, dict(page.events)
        assert wanted, "A handler's declaration has one."
        first, last = page.events[0][0], page.events[-1][0]
        events = Event.objects.filter(feed=feed, position__range=(first, last)).order_by("position")
        columns = ("position", "xact", "context_at", "uid", "record_id", "change", "record_type")
        rows: list[Any] = [
            row
            for row in events.values_list(*columns)
            if row[1] is not None and row[5] in wanted.changes and row[6] == wanted.label
            if row[0] in payloads
        ]
        try:
            told = exact_json.loads(
                self.reader.view.items([(it[0], payloads[it[0]]) for it in rows])
            )
        except Exception as error:
            raise unreadable(error) from error
        chosen = []
        for row, event in zip(rows, told, strict=True):
            event["change"] = row[5]
            if wanted.matches(event):
                chosen.append((row, event))
        known, found = contexts.of_rows(feed, [row for row, _ in chosen]), []
        for (position, _, _, uid, id, _, label), event in chosen:
            event.setdefault("record", {"type": label, "id": id})
            cursor = end if position == last else self.reader.text(page.cursor_after(position))
            text = exact_json.dumps(event | {"context": known[position]})
            found.append(Match(cursor, label, id, uid, text))
        return None if Head.objects.filter(feed=feed, pruned__gte=first).exists() else found
