"""A record that cannot be described holds up only itself."""

import io
import threading

import pytest
from django.core.management import call_command
from django.db import connection, transaction
from django.db.models import F
from hypothesis import given, settings
from hypothesis import strategies as st

from changes.feeds import Change
from changes.guard import untracked
from changes.log import baseline, due_work, numbering, outages, reading, repairs, retries, status
from changes.log.reading import Expiry
from changes.models import Epoch, Head, HeldRecord, OutboxRow
from changes.pipeline import holds, timeouts
from changes.recovery import epochs
from changes.utils.sql import run
from changes.utils.times import SECOND
from tests.changes import describing
from tests.changes.holding import held, later
from tests.changes.reading import Reader, verify
from tests.factories import CustomerFactory, OrderFactory
from tests.shop.models import Invoice, Product, Tag
from tests.support.api import get, ok, sqlite_only
from tests.support.waiting import eventually, in_thread

pytestmark = pytest.mark.django_db(transaction=True)
either_kind = pytest.mark.parametrize("snapshot", [False, True])
either_loader = pytest.mark.parametrize(
    "options", [{}, {"related": ["invoice_set"]}], ids=["image", "stored"]
)
ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT "


@pytest.fixture(autouse=True)
def no_retry_comes_by_itself(monkeypatch):
    monkeypatch.setattr(holds, "SHORTEST_DELAY", 200 * SECOND)


@pytest.fixture
def short_limit(monkeypatch):
    monkeypatch.setattr(timeouts, "SECONDS", 0.5)


class Tags:
    """A feed whose function calls `faults[name]` for a tag of that name."""

    def __init__(self, declare, **options):
        self.faults = {"bad": lambda: 1 / 0}
        self.feed = declare(Tag, self.describe, **options)
        self.one, self.other = (Tag.objects.create(name=name).pk for name in ("one", "other"))
        self.reader = Reader(self.feed).skip()

    def describe(self, tag, change):
        self.faults.get(tag.name, int)()
        return Change(change, {"id": tag.pk, "name": tag.name})

    def write(self, *names, to=None):
        for name in names:
            Tag.objects.filter(pk=to or self.one).update(name=name)

    def told(self):
        return [name for _, name in self.reader.told("name")]


def swallowed():
    try:
        run("SELECT no_such_column FROM shop_tag")
    except Exception:
        Tag.objects.count()
        raise


@transaction.atomic
def in_a_savepoint():
    run("SELECT no_such_column FROM shop_tag")


@transaction.atomic(savepoint=False)
def in_no_savepoint():
    raise TimeoutError


@either_kind
@pytest.mark.parametrize("fault", [swallowed, in_a_savepoint, in_no_savepoint, exit])
def test_a_record_that_cannot_be_described_holds_up_only_itself(declare, snapshot, fault):
    tags = Tags(declare, snapshot=snapshot)
    tags.faults = {"a": fault, "b": fault, "fine": Tag.objects.count}
    tags.write("a", "b"), tags.write("fine", to=tags.other)
    assert (tags.told(), held()) == (["fine"], [str(tags.one)])
    later(tags.feed, 30)
    assert (tags.told(), status.backlog_of(tags.feed)) == ([], 0)
    [problem] = verify()
    assert f"shop.tag '{tags.one}' is held since" in problem
    ok(get("/healthz"))

    tags.faults.clear()
    later(tags.feed)
    assert (tags.told(), held(), verify()) == (["a", "b"], [], [])
    assert (Epoch.objects.count(), OutboxRow.objects.filter(feed=tags.feed.name).count()) == (1, 0)
    assert Head.objects.get(feed=tags.feed.name).retry_at is None


@pytest.mark.parametrize("is_one_batch", [False, True])
def test_on_a_snapshot_feed_a_later_write_goes_first(declare, is_one_batch):
    tags = Tags(declare, snapshot=True)
    new = Tag.objects.create(name="bad").pk
    tags.write("bad")
    assert is_one_batch or tags.told() == []
    Tag.objects.filter(name="bad").update(name="good")
    assert sorted(tags.reader.told("id")) == [("created", new), ("updated", tags.one)]
    assert (held(), OutboxRow.objects.count()) == ([], 0)


def test_a_snapshot_loses_a_record_that_is_held_too_long_and_gets_it_back(declare):
    tags = Tags(declare, snapshot=True)
    tags.write(*["bad"] * 5)
    later(tags.feed, 60)
    assert tags.reader.told("name") == [("deleted", "one")]
    tags.write(*["bad"] * 20)
    later(tags.feed, 3600)
    assert (tags.told(), OutboxRow.objects.count()) == ([], 1)
    tags.faults.clear()
    later(tags.feed)
    assert (tags.reader.told("name"), verify()) == ([("created", "bad")], [])
    assert Epoch.objects.count() == 1


def test_a_held_record_can_be_deleted(declare):
    tags = Tags(declare, snapshot=True)
    tags.write("bad"), Tag.objects.create(name="bad"), tags.told()
    Tag.objects.filter(name="bad").delete()
    assert (tags.reader.told("name"), held(), verify()) == ([("deleted", "one")], [], [])


def test_on_another_feed_one_epoch_drops_all_that_is_overdue_and_the_next_waits(declare, caplog):
    tags, others = Tags(declare), ok(get("/changes"))
    tags.write("bad", "good", "bad", "better"), tags.write("bad", to=tags.other)
    assert tags.told() == []
    assert "ZeroDivisionError" in caplog.text
    later(tags.feed, 60)
    [epoch] = Epoch.objects.filter(feed=tags.feed.name)
    assert f"shop.tag '{tags.one}' and 1 more could not be described: ZeroDiv" in epoch.reason
    assert reading.read(tags.feed, tags.reader.cursor, limit=1).expiry is Expiry.EPOCH
    assert ok(get("/changes")) == others
    tags.reader = Reader(tags.feed)
    assert (tags.told()[2:], held()) == (["good", "better"], [])

    # Readers have resynced for the other record, so a repair has nothing to add.
    assert "cannot be described" in verify("--repair")[0]
    assert held() == []
    tags.write("bad")
    later(tags.feed, 550)
    assert (held(), Epoch.objects.count()) == ([str(tags.one)], 2)
    later(tags.feed, 50)
    assert (held(), Epoch.objects.count()) == ([], 3)


@either_loader
def test_a_write_after_the_epoch_is_not_dropped_with_it(declare, monkeypatch, options):
    tags = Tags(declare, **options)
    tags.write("bad")
    start_epoch = outages._give_up

    def then_write(*arguments):
        start_epoch(*arguments)
        tags.write("bad")
        numbering.number(tags.feed)

    monkeypatch.setattr(outages, "_give_up", then_write)
    later(tags.feed, 60)
    assert held() == [str(tags.one)]
    tags.faults.clear(), later(tags.feed)
    assert Reader(tags.feed).told("name")[2:] == [("updated", "bad")]


def test_deleting_a_held_record_does_not_drop_its_writes_in_silence(declare):
    tags = Tags(declare)
    tags.write("bad"), tags.told(), Tag.objects.filter(name="bad").delete()
    later(tags.feed)
    assert tags.told() == []
    tags.faults.clear(), later(tags.feed)
    assert tags.reader.told() == [("updated",), ("deleted",)]


def test_a_record_that_fails_in_a_baseline_is_held_and_then_announced(declare):
    tags = Tags(declare)
    with untracked():
        Tag.objects.bulk_create([Tag(name="bad"), Tag(name="good")])
    list(baseline.baseline(tags.feed.sources[0]))
    assert tags.told() == ["good"]
    tags.faults.clear(), later(tags.feed)
    assert tags.told() == ["bad"]


def test_a_baseline_does_not_announce_a_held_creation_again(declare):
    tags = Tags(declare, append_only=True)
    Tag.objects.create(name="bad"), tags.told()
    list(baseline.baseline(tags.feed.sources[0]))
    tags.faults.clear(), later(tags.feed)
    assert tags.told() == ["bad"]


@sqlite_only
def test_an_unreadable_related_row_holds_only_its_records():
    bad, good = OrderFactory.create_batch(2)
    run("UPDATE shop_customer SET name = CAST(x'ff' AS text) WHERE id = %s", [bad.customer_id])
    assert (Reader().told("id"), held()) == ([("created", good.pk)], [str(bad.pk)])


def test_a_slow_write_is_not_dropped_before_its_long_try(declare, short_limit):
    tags = Tags(declare)
    tags.faults["slow"] = lambda: threading.Event().wait(0.3)
    tags.write("slow")
    assert tags.told() == []
    later(tags.feed, 60)
    assert tags.told() == ["slow"]


def test_prune_ends_though_the_head_is_busy_or_retries_are_always_due(declare, monkeypatch):
    tags = Tags(declare)
    tags.write("bad"), tags.told()
    monkeypatch.setattr(holds.Holds, "_next_retry", lambda *_: 1)
    monkeypatch.setattr(retries, "PASS_SECONDS", 0.1)
    monkeypatch.setattr(numbering, "TIMEOUT", 0.05)
    retries.make_due(HeldRecord.objects.all())
    with transaction.atomic():
        epochs.lock_heads(tags.feed.name)
        assert not in_thread(due_work.try_to_run, tags.feed).result(20)
    in_thread(call_command, "prune", stdout=io.StringIO()).result(20)
    assert held() == [str(tags.one)]


@either_kind
def test_nothing_is_given_up_while_a_migration_runs(declare, snapshot):
    tags = Tags(declare, snapshot=snapshot)
    tags.write("bad")
    Head.objects.update(migrating_until=2**60)
    later(tags.feed, 60)
    tags.faults.clear()
    call_command("migrate", verbosity=0)
    assert tags.reader.told("name") == [("updated", "bad")]


def test_a_reader_sets_off_the_retry(declare):
    tags = Tags(declare)
    tags.write("bad"), tags.told(), tags.faults.clear()
    retries.make_due(HeldRecord.objects.all())
    assert eventually(tags.told) == ["bad"]


def test_a_retry_that_lies_too_far_ahead_is_due(declare):
    tags = Tags(declare)
    tags.write("bad"), tags.told(), tags.faults.clear()
    for model in (Head, HeldRecord):
        model.objects.update(retry_at=F("retry_at") + 3600 * SECOND)
    assert eventually(tags.told) == ["bad"]


@either_kind
@either_loader
def test_a_function_that_hangs_is_left_behind_and_retried_without_the_lock(
    declare, short_limit, snapshot, options
):
    tags, is_called, may_return = Tags(declare, snapshot=snapshot, **options), [], threading.Event()
    tags.faults["slow"] = lambda: (is_called.append(1), may_return.wait(30), Tag.objects.count())
    tags.write("slow"), tags.write("fine", to=tags.other)
    assert tags.told() == ["fine"]
    assert "TooSlow" in HeldRecord.objects.get().error

    is_called.clear()
    retry = in_thread(later, tags.feed)
    eventually(lambda: is_called)
    tags.write("meanwhile", to=tags.other)
    assert tags.told() == ["meanwhile"]
    may_return.set(), retry.result(30)
    assert (tags.told(), held()) == (["slow"], [])


@either_loader
@pytest.mark.parametrize("rows", ["count(*) FROM n", "i FROM n WHERE i < 5"])
def test_a_query_that_never_ends_is_cancelled(declare, short_limit, monkeypatch, options, rows):
    monkeypatch.setattr(timeouts, "LONG_SECONDS", 0.2)
    tags = Tags(declare, snapshot=True, **options)
    tags.faults["slow"] = lambda: run(ENDLESS + rows)
    tags.write("slow"), tags.write("fine", to=tags.other)
    assert tags.told() == ["fine"]
    later(tags.feed, 60)
    assert (tags.told(), held()) == ([], [str(tags.one)])
    eventually(lambda: "describing" not in [thread.name for thread in threading.enumerate()])


def test_an_endless_loop_is_stopped(declare, short_limit, monkeypatch):
    monkeypatch.setattr(timeouts, "STOP_SECONDS", 0.1)
    tags, threads = Tags(declare), []

    def loop():
        threads.append(threading.current_thread())
        while True:
            threading.Event().wait(0.01)

    tags.faults["slow"] = loop
    tags.write("slow")
    assert tags.told() == []
    eventually(lambda: not threads[0].is_alive())


def test_a_slow_record_that_is_written_often_stops_holding_up_its_feed(declare, monkeypatch):
    monkeypatch.setattr(timeouts, "SECONDS", 0.2)
    monkeypatch.setattr(due_work, "start", lambda *arguments: False)
    tags, calls, may_return = Tags(declare, snapshot=True), [], threading.Event()
    tags.faults["slow"] = lambda: (calls.append(1), may_return.wait(30))
    tags.write(*["slow"] * 10, "last")
    assert (tags.told(), len(calls)) == ([], holds.MOST_TIMEOUTS)
    may_return.set(), later(tags.feed)
    assert (tags.told(), held()) == (["last"], [])


def test_a_retry_does_not_overtake_a_write_that_was_numbered_meanwhile(declare):
    tags = Tags(declare, snapshot=True)
    tags.write("bad"), tags.told()

    def overtake():
        tags.faults.clear()
        in_thread(lambda: (tags.write("newer"), numbering.number_all(tags.feed))).result(20)

    tags.faults["bad"] = overtake
    later(tags.feed)
    assert (tags.told(), held()) == (["newer"], [])


@either_kind
def test_a_related_rows_write_holds_only_the_records_that_fail(declare, snapshot):
    broken = set()

    def describe(invoice, change):
        assert invoice.pk not in broken
        return describing.invoice(invoice, change)

    pen, customer = Product.objects.create(name="pen"), CustomerFactory()
    bad, good = (Invoice.objects.create(customer=customer) for _ in range(2))
    bad.lines.create(product=pen), good.lines.create(product=pen)
    reader = Reader(declare(Invoice, describe, snapshot=snapshot, **describing.INVOICE)).skip()
    broken.add(bad.pk)
    Product.objects.update(name="pencil")
    assert reader.told("id") == [("updated", good.pk)]
    broken.clear()
    later(reader.feed)
    assert reader.told("id", "lines") == [("updated", bad.pk, [["pencil", 1]])]


def test_a_failure_to_give_the_state_does_not_take_a_record_from_its_readers(declare):
    errors = []

    def describe(tag, change):
        if change == "created" and errors:
            raise errors[0]
        return None if change == "updated" else Change(change, {"id": tag.pk, "name": tag.name})

    Tag.objects.create()
    reader = Reader(declare(Tag, describe, snapshot=True, in_transaction=True)).skip()
    errors.append(TimeoutError())
    Tag(Tag.objects.get().pk, "new").save()
    assert reader.news() == []
    errors.clear(), later(reader.feed)
    assert reader.told("name") == [("created", "new")]


@pytest.mark.django_db
def test_it_works_inside_a_test_case(declare, short_limit):
    tags, may_return = Tags(declare, snapshot=True), threading.Event()
    tags.faults = {"bad": swallowed, "slow": lambda: may_return.wait(30)}
    tags.write("bad", "slow"), tags.write("fine", to=tags.other)
    assert (tags.told(), connection.in_atomic_block) == (["fine"], True)
    may_return.set(), later(tags.feed)
    assert tags.told() == ["slow"]


STEPS = st.one_of(
    st.tuples(st.just("write"), st.integers(0, 2), st.sampled_from(["a", "b", "x", "y", None])),
    st.tuples(st.just("fail"), st.sets(st.sampled_from("xy")), st.none()),
    st.tuples(st.just("later"), st.sampled_from([0, 61]), st.none()),
    st.tuples(st.sampled_from(["read", "repair"]), st.none(), st.none()),
)


@either_loader
def test_copies_equal_the_tables_once_the_function_works_again(declare, options):
    failing = set()

    def describe(tag, change):
        assert tag.name not in failing
        return Change(change, {"id": tag.pk, "name": tag.name}, scopes={"name": [tag.name]})

    feed = declare(Tag, describe, snapshot=True, scopes=["name"], **options)

    @settings(max_examples=15)
    @given(st.lists(STEPS, min_size=8, max_size=20))
    def check(steps):
        Tag.objects.all().delete()
        failing.update("xy")
        readers = {None: Reader(feed)} | {name: Reader(feed, name=name) for name in "abxy"}
        for kind, what, name in steps:
            if kind == "write" and name:
                Tag(what, name).save()
            elif kind == "write":
                Tag.objects.filter(pk=what).delete()
            elif kind == "fail":
                failing.clear(), failing.update(what)
            elif kind == "later":
                later(feed, what)
            else:
                repairs.repair(feed.sources[0]) if kind == "repair" else readers[None].news()
        failing.clear(), later(feed)
        for name, reader in readers.items():
            tags = Tag.objects.filter(name=name) if name else Tag.objects.all()
            assert reader.skip().copy == {row["id"]: row for row in tags.values()}
            assert not name or {data["name"] for _, data in reader.seen} <= {name}
        assert (verify(), OutboxRow.objects.count()) == ([], 0)

    check()
