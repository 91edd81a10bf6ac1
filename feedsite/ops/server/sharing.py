"""Readers who ask a public feed the same thing share one run of its view.

They share the next read to start, never one that is under way, and nothing is kept after it. So
each answer is as fresh as a read of its own: it holds the reader's writes, and no older epoch.
"""

import asyncio
import io
import time
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple

from django.conf import settings
from django.urls import resolve
from rest_framework.permissions import AllowAny

from changes.errors import Refusal
from changes.feeds import Feed
from changes.views.holding import Answer, Gone, Holder, pause
from changes.views.waiting import SLOT, Slot, wake
from feedsite.ops.server.pools import Busy
from feedsite.ops.server.threads import Threads, request_of
from feedsite.web import throttling

# How long a read waits for the same one before it, gathering readers meanwhile.
GATHER_SECONDS = 0.05


class Question(NamedTuple):
    """All that the view gets of a request, so nothing else can change its answer."""

    path: str
    query: bytes
    last_event_id: bytes | None = None
    is_reread: bool = False


class Reader(NamedTuple):
    # Who its rate limit counts.
    bucket: str
    gone: Gone
    # Gets the shared answer, a refusal of this reader alone, or None if nobody wants either.
    outcome: asyncio.Future[Answer | Refusal | None]


@dataclass(slots=True)
class Group:
    readers: list[Reader] = field(default_factory=list)
    began: float = field(default_factory=time.monotonic)
    # Done when the read before it has ended.
    turn: asyncio.Future[None] | None = None


def public_feeds(*paths: str) -> Iterator[tuple[str, Feed]]:
    for path in paths:
        feed = resolve(path).func.initkwargs["feed"]  # type: ignore[attr-defined]
        if [*feed.permission_classes] == [AllowAny]:
            yield (settings.FORCE_SCRIPT_NAME or "") + path, feed


class SharedReads:
    def __init__(self, threads: Threads, holder: Holder) -> None:
        self.threads, self.holder = threads, holder
        self.feeds = dict(public_feeds("/changes", "/v1/changes"))
        self.gathering: dict[Question, Group] = {}
        self.under_way: dict[Question, Group] = {}
        self.tasks: set[asyncio.Task[None]] = set()
        self.failed_at = -float("inf")

    def ask(
        self, question: Question, bucket: str, gone: Gone
    ) -> asyncio.Future[Answer | Refusal | None]:
        loop = asyncio.get_running_loop()
        if not (group := self.gathering.get(question)):
            group = self.gathering[question] = Group()
            self.tasks.add(task := loop.create_task(self.serve(question, group)))
            task.add_done_callback(self.tasks.discard)
        group.readers.append(reader := Reader(bucket, gone, loop.create_future()))
        return reader.outcome

    async def serve(self, question: Question, group: Group) -> None:
        if question in self.under_way:
            group.turn = asyncio.get_running_loop().create_future()
            await pause(group.turn, GATHER_SECONDS, None)
        async with self.holder.turns if question.is_reread else nullcontext():
            # Whoever comes from now on could have written after the read began.
            self.under_way[question] = self.gathering.pop(question)
            outcomes: list[Answer | Refusal | None] = [None] * len(group.readers)
            try:
                outcomes = await self.read(question, group)
            finally:
                self.end(question, group)
                for reader, outcome in zip(group.readers, outcomes, strict=True):
                    if not reader.outcome.done():
                        reader.outcome.set_result(outcome)

    def end(self, question: Question, group: Group) -> None:
        if self.under_way.get(question) is group:
            del self.under_way[question]
        if (following := self.gathering.get(question)) and following.turn:
            wake([following.turn])

    async def read(self, question: Question, group: Group) -> list[Answer | Refusal | None]:
        readers = group.readers
        if question.is_reread and (
            self.holder.is_stopping or all(it.gone().done() for it in readers)
        ):
            return [None] * len(readers)
        # Otherwise each would wait its turn to find the database down.
        if question.is_reread and self.failed_at > group.began:
            return [Busy("The database is unavailable. Try again shortly.")] * len(readers)

        @cache
        def all_gone() -> asyncio.Future[Any]:
            return asyncio.gather(*(it.gone() for it in readers), return_exceptions=True)

        try:
            work = partial(self.run_view, question, [reader.bucket for reader in readers])
            outcomes = await self.threads.feeds.run(work, all_gone)
        except ConnectionAbortedError:
            return [None] * len(readers)
        except Busy as busy:
            outcomes = [busy] * len(readers)
        first = outcomes[0]
        if question.is_reread and (isinstance(first, Busy) or getattr(first, "status", 0) == 503):
            self.failed_at = time.monotonic()
        return outcomes

    def run_view(self, question: Question, buckets: list[str]) -> list[Answer | Refusal | None]:
        """In a thread."""
        path, query, last_event_id, is_reread = question
        # A long poll or a stream counts once, when it arrives.
        scope = throttling.scope_of(self.feeds[path].view)
        refusals = [None] * len(buckets) if is_reread else throttling.spend_each(buckets, scope)
        if all(refusals):
            return [*refusals]
        headers = [(b"last-event-id", last_event_id)] if last_event_id else []
        asked = {"method": "GET", "path": path, "query_string": query, "headers": headers}
        request, malformed = request_of(
            asked | {SLOT: Slot(is_reread, is_counted=True)}, io.BytesIO()
        )
        answer = malformed or self.threads.respond(request)
        if isinstance(answer, Answer):
            answer.headers.sort(key=lambda header: header[0] == b"X-Request-ID")
        return [refusal or answer for refusal in refusals]
