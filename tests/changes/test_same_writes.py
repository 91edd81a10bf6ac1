"""A tracked model's writes send the statements of an untracked twin, and end the same way."""

import random
import re
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack

import pytest
from django.core.management import call_command
from django.core.management.color import no_style
from django.db import connection, transaction
from django.db.models import F, Sum

from changes.feeds import Change
from changes.log import numbering
from changes.utils.sql import run
from tests.changes import describing
from tests.changes.reading import Reader, verify
from tests.shop.models import Cart, Item, TwinCart, TwinItem
from tests.support.api import postgres_only
from tests.support.databases import another_connection
from tests.support.environment import POSTGRES_URL
from tests.support.waiting import blocked_on_a_lock, eventually, in_thread

pytestmark = pytest.mark.django_db(transaction=True)

LEVELS = ["READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"] if POSTGRES_URL else [None]
UPSERT = {"update_conflicts": True, "update_fields": ["status"], "unique_fields": ["pk"]}
# Each takes the two models, and a small number.
CALLS = [
    lambda cart, item, n: item.objects.create(pk=n + 3, cart_id=n).pk,
    lambda cart, item, n: cart.objects.get_or_create(pk=n + 1)[1],
    lambda cart, item, n: item(pk=n, cart_id=1, count=n).save(),
    lambda cart, item, n: item(pk=n, status="paid").save(update_fields=["status"]),
    lambda cart, item, n: cart.objects.filter(pk=n).update(status="paid"),
    lambda cart, item, n: item.objects.filter(pk=n).update(count=F("count") + 1),
    lambda cart, item, n: item.objects.filter(cart=n).update(count=F("count") - 1),
    lambda cart, item, n: item.objects.filter(pk=n).update(id=F("id") + 10),
    lambda cart, item, n: len(item.objects.bulk_create([item(pk=n, cart_id=n)], **UPSERT)),
    lambda cart, item, n: item.objects.filter(status="cart", pk__lte=n).delete()[0],
    lambda cart, item, n: item(pk=n).delete()[0],
    lambda cart, item, n: cart.objects.filter(pk=n).delete()[0],
    lambda cart, item, n: item.objects.aggregate(sum=Sum("count")),
    lambda cart, item, n: cart.objects.filter(status="paid").count(),
    lambda cart, item, n: len(item.objects.select_for_update().filter(pk=n)),
]


class Session:
    """One connection, which takes one step at a time and logs what comes of each."""

    def __init__(self, models, level):
        self.models, self.level, self.log = models, level, []
        self.thread, self.transaction = ThreadPoolExecutor(1), ExitStack()
        self.pid = self.thread.submit(self.connect).result()
        self.last = self.thread.submit(int)

    def connect(self):
        if not POSTGRES_URL:
            return run("PRAGMA busy_timeout = 0")
        # Statistics must not give the twins different plans, and so different predicate locks.
        run("SET enable_seqscan = off; SET enable_bitmapscan = off; SET deadlock_timeout = '1h'")
        return connection.connection.info.backend_pid

    def note(self, execute, sql, params, *rest):
        plain = re.sub(r'twin|"s\d+_x\d+"', "", sql)
        self.log.append((plain, params, connection.in_atomic_block))
        return execute(sql, params, *rest)

    def take(self, step, n, may_wait):
        if POSTGRES_URL and not connection.needs_rollback:
            connection.connection.execute(f"SET lock_timeout = {0 if may_wait else 50}")
        try:
            with connection.execute_wrapper(self.note):
                self.log.append(self.do(step, n))
        except Exception as error:
            self.log.append(type(error.__cause__ or error).__name__)
            self.transaction.__exit__(type(error), error, None)

    def do(self, step, n):
        if step == "commit":
            return self.transaction.close()
        if step == "begin":
            if not connection.in_atomic_block:
                self.transaction.enter_context(transaction.atomic())
                run(f"SET TRANSACTION ISOLATION LEVEL {self.level}" if self.level else "SELECT 1")
            return None
        return CALLS[step](*self.models, n)

    def is_waiting(self):
        """Returns once its step has ended, or waits for another's lock."""
        while wait([self.last], 0.002).not_done:
            if POSTGRES_URL and run("SELECT pg_blocking_pids(%s)", [self.pid])[0][0]:
                return True
        self.last.result()
        return False


def play(models, level, script, between=lambda: None):
    """Each session's log, and the final rows."""
    cart, item = models
    tables = [model._meta.db_table for model in models]
    connection.ops.execute_sql_flush(connection.ops.sql_flush(no_style(), tables))
    cart.objects.bulk_create(cart(pk=n) for n in (1, 2, 3))
    item.objects.bulk_create(item(pk=n, cart_id=n, count=1) for n in (1, 2, 3))
    sessions = [Session(models, level) for _ in range(3)]
    for who, step, n in [*script, *[(who, "commit", 0) for who in range(3)] * 2]:
        # With one waiter at most, no deadlock and no queue leaves the outcome to timing.
        waiting = [session for session in sessions if session.is_waiting()]
        if (session := sessions[who]) not in waiting:
            session.last = session.thread.submit(session.take, step, n, not waiting)
            session.last.result() if waiting else session.is_waiting()
        between()
    for session in sessions:
        session.thread.submit(lambda: connection.close()).result()
        session.thread.shutdown()
    rows = [list(model.objects.order_by("pk").values()) for model in models]
    return [session.log for session in sessions], rows


def random_script(dice):
    steps = ["begin"] * 5 + ["commit"] * 3 + [*range(len(CALLS))]
    start = [(who, "begin", 0) for who in range(3 if POSTGRES_URL else 1)]
    return start + [(dice.randrange(3), dice.choice(steps), dice.randint(1, 3)) for _ in range(30)]


@pytest.fixture
def readers(declare):
    def describe_cart(cart, change):
        return Change(change, {"id": cart.pk, "items": cart.items.count()})

    feeds = [
        declare(Item, describing.fields("status", "count"), exact=True),
        declare(Cart, describe_cart, related=["items"], exact=True),
    ]
    return list(map(Reader, feeds))


@pytest.mark.parametrize("level", LEVELS)
def test_random_concurrent_transactions_end_as_they_do_untracked(readers, level):
    def number_now_and_then():
        if dice.random() < 0.15:
            numbering.try_number(dice.choice(readers).feed, 0.01)

    dice, outcomes = random.Random(level), set()
    for _ in range(12):
        script = random_script(dice)
        logs, rows = play((Cart, Item), level, script, number_now_and_then)
        twin_logs, twin_rows = play((TwinCart, TwinItem), level, script)
        for log, twin_log in zip(logs, twin_logs, strict=True):
            assert log == twin_log
        assert rows == twin_rows
        outcomes |= {entry for log in logs for entry in log if isinstance(entry, str)}
        assert sorted(readers[0].skip().copy) == sorted(str(row["id"]) for row in rows[1])
    assert verify() == []
    assert level in (None, "READ COMMITTED") or "SerializationFailure" in outcomes


@postgres_only
def test_serializable_writers_of_different_rows_all_commit(readers):
    # With these statistics, the planner would rather scan the tickets than fetch one.
    run("VACUUM ANALYZE changes_ticket")
    with another_connection() as first, another_connection() as second:
        for writer in (first, second):
            writer.execute("BEGIN ISOLATION LEVEL SERIALIZABLE")
            writer.execute("INSERT INTO shop_cart (status) VALUES ('cart')")
        for writer in (first, second):
            writer.execute("COMMIT")
    assert readers[1].told() == [("created",)] * 2


@postgres_only
def test_a_conditional_delete_spares_a_row_that_has_just_been_paid(readers):
    Item.objects.create(cart=Cart.objects.create())
    with another_connection() as payer:
        payer.execute("BEGIN; UPDATE shop_item SET status = 'paid'")
        deletion = in_thread(Item.objects.filter(status="cart").delete)
        eventually(blocked_on_a_lock)
        payer.execute("COMMIT")
    assert deletion.result(20) == (0, {})
    assert readers[0].told("status") == [("created", "cart"), ("updated", "paid")]


@pytest.mark.django_db
def test_a_save_and_a_deletion_of_many_rows_are_one_query_each(readers, django_assert_num_queries):
    cart = Cart.objects.create()
    first, *_ = Item.objects.bulk_create(Item(cart=cart) for _ in range(1000))
    with django_assert_num_queries(1):
        first.save()
    with django_assert_num_queries(1):
        Item.objects.all().delete()
    assert len(readers[0].news()) == 2001


@pytest.mark.django_db
def test_a_transaction_that_has_written_can_flush(readers):
    Cart.objects.create()
    call_command("flush", interactive=False)
    Cart.objects.create(pk=5)
    connection.check_constraints()
    assert readers[1].told("id") == [("created", 5)]


@postgres_only
def test_numbering_gives_way_to_a_transaction_that_locks_its_tables(declare):
    def describe(cart, change):
        while waits:
            Cart.objects.count()
            waits.pop().set()
            eventually(blocked_on_a_lock)
        return Change(change, {"id": cart.pk, "items": Item.objects.count()})

    waits, has_read = [], threading.Event()
    reader = Reader(declare(Cart, describe))
    Cart.objects.create()
    waits.append(has_read)
    with another_connection() as migration:
        migration.execute("BEGIN; LOCK shop_item")
        numbered = in_thread(numbering.number_all, reader.feed)
        assert has_read.wait(20)
        migration.execute("LOCK shop_cart; COMMIT")
    numbered.result(20)
    assert reader.told() == [("created",)]
