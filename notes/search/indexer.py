"""Keeps the search index in step with the notes feed, in upkeep.

It reads the feed with a cursor of its own. A subscription would commit after every post, and poll
many times a second on an idle site.
"""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from uuid import uuid4

import orjson
from django.db.models import F, Q
from django.db.models.functions import Length
from django.utils import timezone

from changes.backends import backend
from changes.log import cursors, reading
from changes.utils.among import among
from changes.utils.chunks import fitting
from notes.feeds import feed
from notes.models import PUBLISHED, Note, SearchBlock, SearchIndex
from notes.search import terms
from notes.search.backends import store

# How often the feed is read.
SECONDS = 1
LOCK_SECONDS = 5
# The most that one transaction takes on, since on SQLite posts wait for it.
EVENTS, NOTES, CHARACTERS = 2000, 1000, 300_000
# Withdrawals that follow a purge of their block wait this long, to share the next.
PURGE_GAP = timedelta(minutes=1)


class Overtaken(Exception):
    """Another process has written to the index, and goes on with the work."""


def catch_up() -> None:
    """Index until nothing is left to do."""
    indexer, read_at = Indexer(), 0.0
    with suppress(Overtaken):
        while True:
            has_more = False
            if time.monotonic() >= read_at:
                has_more = indexer.read_feed()
                read_at = 0 if has_more else time.monotonic() + SECONDS
            if not (indexer.work_on_a_block() or has_more):
                return
            backend.connections.release()


def unread(index: SearchIndex | None, limit: int) -> reading.Page | None:
    """The events that the index has not read. None if it must be built anew."""
    cursor = cursors.decode(index.cursor)[0] if index and index.cursor else None
    page = reading.peek(feed, cursor, limit=limit if cursor else 0)
    return page if cursor and not page.expiry else None


class Indexer:
    """Each step reads and computes with no lock, and then writes in one short transaction."""

    def __init__(self) -> None:
        self.index = SearchIndex.objects.first()
        # Fewer among large notes, since measuring a note reads it.
        self.most_notes = NOTES

    @contextmanager
    def writing(self, **changes: str) -> Iterator[None]:
        with backend.transactions.short(LOCK_SECONDS):
            if not self.index:
                self.index = SearchIndex(pk=1, version=uuid4())
                SearchIndex.objects.bulk_create([self.index], ignore_conflicts=True)
            values = {"version": uuid4(), **changes}
            if not SearchIndex.objects.filter(version=self.index.version).update(**values):
                raise Overtaken
            yield
        vars(self.index).update(values)

    def read_feed(self) -> bool:
        """Note the work that a page of events gives each block. True if there is another page."""
        if not (page := unread(self.index, EVENTS)):
            self.start_anew()
            return True
        cursor = cursors.encode(page.cursor if page.has_more else page.end)
        if self.index and self.index.cursor == cursor:
            return False
        uids = defaultdict(list)
        for event in (orjson.loads(payload) for _, payload in page.events):
            uids[event["type"]].append(event["id"])
        added, withdrawn = _keys_by_block(uids["note"]), _keys_by_block(uids["withdrawal"])
        with self.writing(cursor=cursor):
            for number, keys in added.items():
                block = SearchBlock.objects.filter(pk=number).first() or SearchBlock(number)
                block.waiting += len(keys)
                keys += [key for key in (block.next_key, block.last_key) if key is not None]
                block.next_key, block.last_key = min(keys), max(keys)
                block.save()
            SearchBlock.objects.filter(pk__in=withdrawn).update(needs_purge=True)
        return page.has_more

    def start_anew(self) -> None:
        """After a restore, other notes may have the keys that are indexed."""
        has_more = True
        while has_more:
            with self.writing(cursor=""):
                SearchBlock.objects.all().delete()
                has_more = store.clear_some()
        # The head comes first, so that each note is either counted here or has a later event.
        head = reading.peek(feed).end
        blocks = list(_every_block())
        with self.writing(cursor=cursors.encode(head)):
            SearchBlock.objects.bulk_create(blocks)

    def work_on_a_block(self) -> bool:
        """Fill the newest block that needs it, or else purge one. False if none has work due."""
        now = timezone.now()
        is_due = Q(needs_purge=True) & ~Q(purged_at__range=(now - PURGE_GAP, now))
        blocks = SearchBlock.objects.filter(Q(next_key__isnull=False) | is_due)
        if not (block := blocks.order_by(F("next_key").desc(nulls_last=True)).first()):
            return False
        if block.next_key is None:
            self.purge(block)
        else:
            self.fill(block)
        return True

    def purge(self, block: SearchBlock) -> None:
        block.needs_purge, block.purged_at = False, timezone.now()
        with self.writing():
            if not store.purge(block):
                block.is_rebuilding = True
                block.next_key, block.last_key = block.key_range
            block.save()

    def fill(self, block: SearchBlock) -> None:
        """Index the block's next notes."""
        left = Note.objects.filter(PUBLISHED, pk__range=(block.next_key, block.last_key))
        left = left.order_by("pk")
        measured = left.values_list("pk", Length("body") + Length("sources"))
        sizes = list(measured[: self.most_notes + 1])
        count = fitting((size for _, size in sizes[: self.most_notes]), CHARACTERS)
        if sizes[count:]:
            self.most_notes = min(NOTES, 2 * count)
        block.next_key = sizes[count - 1][0] + 1 if sizes[count:] else None
        batch = left.filter(pk__lte=sizes[:count][-1][0]) if sizes else left.none()
        notes = list(batch.values("created_at", *terms.COLUMNS))
        tokens = {note["pk"]: terms.of_note(note) for note in notes}

        times = [it for it in (block.oldest_at, block.newest_at) if it]
        times += [note["created_at"] for note in notes]
        block.oldest_at, block.newest_at = min(times, default=None), max(times, default=None)
        if block.next_key is None:
            block.last_key, block.waiting = None, 0
        elif block.waiting and not block.is_rebuilding:
            block.waiting = max(1, block.waiting - len(notes))
        with self.writing():
            store.add(block, tokens)
            if block.is_rebuilding and block.next_key is None:
                store.drop_generation(block)
                block.generation, block.is_rebuilding = block.generation + 1, False
            block.save()


def _every_block() -> Iterator[SearchBlock]:
    """Unsaved, with all their notes waiting. One count of all might outlast a server's timeout."""
    left = keys = Note.objects.order_by("pk").values_list("pk", flat=True)
    while (first := left.first()) is not None:
        block = SearchBlock(first // SearchBlock.SIZE)
        block.next_key, block.last_key = block.key_range
        block.waiting = keys.filter(PUBLISHED, pk__range=block.key_range).count()
        yield block
        left = keys.filter(pk__gt=block.last_key)


def _keys_by_block(uids: list[str]) -> dict[int, list[int]]:
    keys = defaultdict(list)
    for key in Note.objects.filter(among("uid", uids)).values_list("pk", flat=True) if uids else ():
        keys[key // SearchBlock.SIZE].append(key)
    return keys
