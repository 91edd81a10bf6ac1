"""A batch is described with no lock, and appended only if what it read is unchanged."""

import itertools
import re
import threading
import time
from datetime import timedelta
from types import SimpleNamespace

import psycopg
import pytest
from django.db import OperationalError, connection, transaction
from django.db.models import F

from changes import claims
from changes.backends import backend
from changes.feeds import Change
from changes.log import cursors, driver, heads, numbering, pruning, reading, repairs
from changes.models import Claim, Description, Event, OutboxRow
from changes.pipeline import batches, timeouts
from changes.recovery import epochs
from changes.utils.times import SECOND
from tests.changes.holding import later
from tests.changes.reading import Reader, payloads, verify
from tests.shop.models import Product, Tag
from tests.support.api import postgres_only
from tests.support.environment import ROOT
from tests.support.waiting import in_thread

pytestmark = pytest.mark.django_db(transaction=True)


class Tags:
    def __init__(self, declare, **options):
        self.calls, self.meanwhile, self.last_words = [], [], "bye"
        self.feed = declare(Tag, self.describe, snapshot=True, scopes=["name"], **options)
        self.reader = Reader(self.feed)

    def describe(self, tag, change):
        self.calls.append(change)
        while self.meanwhile:
            in_thread(self.meanwhile.pop()).result(20)
        data = {"id": tag.pk, "name": self.last_words if change == "deleted" else tag.name}
        return Change(change, data, scopes={"name": [tag.name]})

    def snapshot(self, **scope):
        key = self.feed.scope_key(*scope.popitem()) if scope else None
        page = reading.read(self.feed, cursors.SNAPSHOT, scope_key=key, limit=99)
        return [event["data"]["name"] for event in payloads(page)]


@pytest.fixture(autouse=True)
def no_call_is_abandoned(monkeypatch):
    monkeypatch.setattr(timeouts, "SECONDS", 60)
    monkeypatch.setattr(timeouts, "ALLOWANCE_SECONDS", 60)
    monkeypatch.setattr(driver, "SECONDS", 60)


def lock_and_write():
    with backend.transactions.short(0.01):
        epochs.lock_heads()
        Product.objects.create()


@pytest.mark.parametrize("options", [{}, {"related": ["invoice_set"]}], ids=["image", "stored"])
def test_neither_the_head_nor_a_writer_waits_for_a_function(declare, options):
    tags = Tags(declare, **options)
    tags.meanwhile.append(lock_and_write)
    Tag.objects.create(name="a")
    assert (tags.reader.told("name"), Product.objects.count()) == ([("created", "a")], 1)


def test_forget_calls_the_function_before_it_locks_the_head(declare):
    def describe(tag, change):
        in_thread(lock_and_write).result(20)

    feed, tag = declare(Tag, describe), Tag.objects.create()
    assert feed.forget(Tag, tag.pk) == 0


def test_a_crowd_describes_a_batch_once(declare, monkeypatch):
    monkeypatch.setattr(numbering, "CLAIM", 600 * SECOND)
    tags = Tags(declare)
    Tag.objects.create(name="a")

    def crowd():
        readers = [in_thread(reading.read, tags.feed, None, limit=5) for _ in range(4)]
        assert all(it.result(20).has_more for it in readers)

    tags.meanwhile.append(crowd)
    assert (tags.reader.told("name"), tags.calls) == ([("created", "a")], ["created", "deleted"])
    assert not Claim.objects.exclude(holder="")


def test_waiting_for_a_process_that_is_working_off_the_backlog_is_no_failure(declare, monkeypatch):
    tags, sleep = Tags(declare), time.sleep
    monkeypatch.setattr(numbering, "CLAIM", 600 * SECOND)
    Tag.objects.create()
    with claims.claimed(f"batch {tags.feed.name}", numbering.CLAIM, 1):
        with pytest.raises(numbering.Claimed):
            numbering.number(tags.feed, timeout=0.01)
        monkeypatch.setattr(time, "sleep", lambda it: (heads.revise(tags.feed.name), sleep(it)))
        assert numbering.number(tags.feed, timeout=20)
    assert tags.calls == []


def test_the_time_that_loading_takes_costs_a_part_none_of_its_writes(declare, monkeypatch):
    tags, load = Tags(declare), batches.Drafter._load
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(batches, "time", clock)

    def slow_load(*arguments):
        clock.monotonic = lambda: 1000
        return load(*arguments)

    monkeypatch.setattr(batches.Drafter, "_load", slow_load)
    Tag.objects.bulk_create([Tag(), Tag(), Tag()])
    assert not numbering.number(tags.feed)


def test_of_two_processes_that_describe_one_batch_only_the_first_stores_it(declare):
    feed = declare(Tag, lambda tag, change: describe(tag), append_only=True)
    meanwhile = [lambda: (Claim.objects.update(held_at=0), numbering.number_all(feed))]

    def describe(tag):
        while meanwhile:
            in_thread(meanwhile.pop()).result(20)
        return Change("created", {"id": tag.pk})

    Tag.objects.create(), numbering.number_all(feed)
    assert Reader(feed).told() == [("created",)]


@postgres_only
def test_a_callers_transaction_does_not_overtake_a_write_that_is_held_meanwhile(
    declare, monkeypatch
):
    failing, read = ["first"], backend.outbox.next_batch

    def describe(tag, change):
        assert tag.name not in failing
        return Change(change, {"id": tag.pk, "name": tag.name})

    def hold_then_read(*arguments):
        monkeypatch.setattr(backend.outbox, "next_batch", read)
        in_thread(lambda: (numbering.number(feed), Tag.objects.update(name="second"))).result(20)
        return read(*arguments)

    feed = declare(Tag, describe)
    Tag.objects.create(name="first")
    monkeypatch.setattr(backend.outbox, "next_batch", hold_then_read)
    with transaction.atomic():
        numbering.number(feed)
    failing.clear(), later(feed)
    assert Reader(feed).told("name") == [("created", "first"), ("updated", "second")]


@pytest.mark.parametrize("no", [None, "", []])
def test_any_false_value_will_do_for_scoped_only(declare, no):
    feed = declare(Tag, lambda tag, change: Change(change, {"id": 1}, scoped_only=no))
    Tag.objects.create()
    assert Reader(feed).told() == [("created",)]


def test_a_write_that_a_restore_has_replaced_gets_no_event(declare):
    tags = Tags(declare)
    Tag.objects.create(name="lost")

    def restore():
        id = OutboxRow.objects.get().pk
        OutboxRow.objects.all().delete(), Tag.objects.update(name="other")
        OutboxRow.objects.update(id=id, written=F("written") + 1)

    tags.meanwhile.append(restore)
    numbering.number_all(tags.feed)
    assert tags.reader.told("name") == [("updated", "other")]


def test_a_change_to_other_records_does_not_make_a_batch_start_again(declare):
    tags = Tags(declare)
    Tag.objects.create(name="a")
    tags.meanwhile.append(lambda: heads.revise(tags.feed.name))
    assert (tags.reader.told("name"), len(tags.calls)) == ([("created", "a")], 2)


def test_the_snapshot_keeps_an_event_that_is_pruned_while_its_record_is_compared(
    declare, monkeypatch
):
    tags = Tags(declare, retention=timedelta(days=1))
    Tag.objects.create(name="a"), tags.reader.skip()
    assert Description.objects.get(feed=tags.feed.name).event_copy == ""
    append, tags.last_words = backend.log.append, "farewell"

    def prune_then_append(*arguments):
        monkeypatch.setattr(backend.log, "append", append)
        monkeypatch.setattr(numbering, "try_number", lambda feed: False)
        tags.feed.retention = timedelta(microseconds=1)
        assert in_thread(lambda: sum(pruning.prune(tags.feed))).result(20) == 1
        return append(*arguments)

    monkeypatch.setattr(backend.log, "append", prune_then_append)
    repairs.repair(tags.feed.sources[0])
    assert "farewell" in Description.objects.get(feed=tags.feed.name).tombstone
    assert (tags.snapshot(), tags.snapshot(name="a"), verify()) == (["a"], ["a"], [])


def test_a_snapshot_whose_event_was_deleted_by_hand_is_refused_and_reported(declare):
    tags = Tags(declare)
    Tag.objects.create(name="a"), Tag.objects.create(name="b"), tags.reader.skip()
    Event.objects.filter(feed=tags.feed.name).earliest("position").delete()
    with pytest.raises(Exception, match="deleted by hand"):
        tags.snapshot()
    assert any("1 records in the snapshot have been deleted" in it for it in verify())


@postgres_only
@pytest.mark.parametrize("second", ["works", "is refused", "loses an answer"])
def test_a_batchs_parts_are_stored_in_order_whatever_the_second_connection_does(
    declare, monkeypatch, second
):
    monkeypatch.setattr(batches, "PART", 2)
    tags, append, threads = Tags(declare), backend.log.append, []
    describe, has_tried = batches.Drafter._draft, threading.Event()

    def watched_append(*arguments):
        threads.append(thread := threading.current_thread().name)
        is_second = thread.startswith("appending")
        try:
            is_stored = (not is_second or second != "is refused") and append(*arguments)
            if is_second and second != "works":
                raise OperationalError(second)
            return is_stored
        finally:
            has_tried.set()

    def draft(self, span, seconds):
        assert not span.start or has_tried.wait(20)
        return describe(self, span, seconds)

    monkeypatch.setattr(backend.log, "append", watched_append)
    monkeypatch.setattr(batches.Drafter, "_draft", draft)
    tag = Tag.objects.create(name="0")
    for name in "123456":
        Tag.objects.update(name=name)
    numbering.number_all(tags.feed)
    assert [name for _, name in tags.reader.told("name")] == list("0123456")
    assert threads[0].startswith("appending")
    assert (tags.snapshot(name="5"), tags.snapshot(name="6"), verify()) == ([], ["6"], [])
    assert Reader(tags.feed, name="3").told("id") == [("updated", tag.pk), ("deleted", tag.pk)]


@postgres_only
def test_a_process_that_freezes_after_any_statement_holds_no_lock(declare, monkeypatch):
    monkeypatch.setattr(numbering, "CLAIM", 0)
    monkeypatch.setattr(batches, "PART", 2)
    tags, execute = Tags(declare), psycopg.Cursor.execute
    main, statements, is_frozen = threading.current_thread(), [], []
    frozen, thawed = threading.Event(), threading.Event()

    def execute_then_freeze(cursor, query, *arguments, **options):
        result = execute(cursor, query, *arguments, **options)
        if threading.current_thread() is not main and not frozen.is_set():
            statements.append(str(query))
            if len(statements) == count:
                is_frozen.append(True), frozen.set(), thawed.wait(60)
        return result

    monkeypatch.setattr(psycopg.Cursor, "execute", execute_then_freeze)
    for count in itertools.count(1):
        statements.clear(), is_frozen.clear(), frozen.clear(), thawed.clear()
        names = [f"{count}{letter}" for letter in "abc"]
        Tag.objects.bulk_create(Tag(name=name) for name in names)
        other = in_thread(lambda: (numbering.number_all(tags.feed), frozen.set()))
        assert frozen.wait(20)
        numbering.number_all(tags.feed, timeout=2)
        assert [name for _, name in tags.reader.told("name")] == names
        thawed.set(), other.result(20)
        if not is_frozen:
            break
    assert sum("WITH appended" in it for it in statements) == 2
    assert (tags.reader.news(), verify(), connection.in_atomic_block) == ([], [], False)


def test_only_the_backends_ask_which_database_it_is():
    files = [it for it in (ROOT / "changes").rglob("*.py") if "migrations" not in it.parts]
    asking = [it for it in files if re.search(r"\.vendor\b|import sqlite3|psycopg", it.read_text())]
    # The client's destinations are other databases than the feed's.
    folders = {it.relative_to(ROOT / "changes").parts[0] for it in asking}
    assert folders == {"backends", "client"}
