"""With `in_transaction`, saves and deletes are described as stored, in the order of the writes."""

import pickle
import uuid
from contextlib import contextmanager, suppress
from functools import partial

import pytest
from django.core.exceptions import ValidationError
from django.db import IntegrityError, transaction
from django.db.models import signals

from changes.feeds import Change
from changes.guard import untracked
from changes.models import OutboxRow
from changes.pipeline import signals as ours
from changes.tracking import announce
from changes.utils.sql import run
from tests.changes import describing
from tests.changes.reading import Reader
from tests.factories import CustomerFactory, OrderFactory
from tests.shop.models import GiftOrder, Order, Page, RushOrder, Team, Ticket
from tests.support.api import postgres_only
from tests.support.waiting import in_thread

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("in_transaction")]


@pytest.fixture
def declare(declare):
    return partial(declare, in_transaction=True)


@contextmanager
def earlier_receiver(function):
    def receiver(instance, created, **kwargs):
        if created:
            function(instance)

    signals.post_save.disconnect(ours._saved, Order)
    signals.post_save.connect(receiver, Order)
    signals.post_save.connect(ours._saved, Order)
    yield
    signals.post_save.disconnect(receiver, Order)


def saved_again(order):
    order.total = 5
    order.save()


@pytest.mark.parametrize(
    ("write", "then"),
    [
        (saved_again, ("updated", 5)),
        (lambda order: saved_again(Order.objects.get()), ("updated", 5)),
        (lambda order: Order.objects.update(total=5), ("updated", 5)),
        (lambda order: Order.objects.get().delete(), ("deleted", 0)),
        (lambda order: order.delete(), ("deleted", 0)),
    ],
)
def test_an_earlier_receivers_write_comes_after_the_save(write, then):
    with earlier_receiver(write):
        OrderFactory()
    assert Reader().told("total") == [("created", 0), then]


def test_a_key_is_in_scope_however_the_writer_spelt_it(declare):
    feed, team = declare(Ticket, describing.ticket, scopes=["team"]), Team.objects.create()
    Ticket.objects.create(code="a", team_id=team.pk.hex)
    assert Reader(feed, team=team.pk).told("code") == [("created", "a")]


def test_a_generated_field_is_described_as_stored(declare):
    reader = Reader(declare(Ticket, describing.fields("price")))
    ticket = Ticket.objects.create(code="a", hours=1)
    ticket.hours = 5
    ticket.save()
    assert reader.told("price") == [("created", 10), ("updated", 50)]


def test_unsaved_changes_to_a_related_instance_are_not_published():
    customer = CustomerFactory(name="stored")
    customer.name = "unsaved"
    OrderFactory(customer=customer)
    assert Reader().told("customer") == [("created", "stored")]


def test_signals_sent_by_hand_are_ignored():
    order = OrderFactory()
    reader = Reader().skip()
    signals.post_save.send(Order, instance=order, created=False)
    signals.post_save.send(Order, instance=order, created=False, using="default")
    for signal in (signals.pre_delete, signals.post_delete):
        signal.send(Order, instance=order, using="default")
    assert reader.news() == []


def test_a_child_saved_without_its_parents_table_is_still_an_update():
    gift = GiftOrder.objects.create(customer=CustomerFactory())
    reader = Reader().skip()
    gift.save(update_fields=["message"])
    assert reader.told("id") == [("updated", gift.pk)]


def test_a_tracked_proxy_is_what_the_function_gets(declare):
    feed = declare(RushOrder, lambda order, change: Change(change, {"id": type(order).__name__}))
    OrderFactory()
    assert Reader(feed).told("id") == [("created", "RushOrder")]


@pytest.mark.django_db(transaction=True)
def test_a_function_that_raises_stops_a_deletion(declare):
    declare(Team, lambda team, change: Change(change, {"id": 1 / (change != "deleted")}))
    team = Team.objects.create(id=uuid.uuid4())
    with pytest.raises(ZeroDivisionError):
        team.delete()
    assert Team.objects.exists()


@postgres_only
@pytest.mark.django_db(transaction=True)
def test_a_long_writer_locks_no_outbox_row_of_another(declare):
    reader = Reader(declare(Ticket, describing.fields("status"), fields=["status"]))
    [ticket] = Ticket.objects.bulk_create([Ticket(code="a")])
    with transaction.atomic():
        ticket.save(update_fields=["text"])
        assert OutboxRow.objects.get().described == ""
        assert in_thread(reader.told, "status").result(timeout=20) == [("created", "open")]


@pytest.mark.django_db(transaction=True)
def test_receivers_that_raise_or_catch_errors_work_as_on_any_model(connect):
    def refuse_large(instance, **kwargs):
        if instance.total > 5:
            raise ValidationError("Too large.")

    def ensure_ticket(**kwargs):
        with suppress(IntegrityError):
            Ticket.objects.create(code="a")

    connect(signals.pre_save, Order, refuse_large)
    connect(signals.post_save, Order, ensure_ticket)
    connect(signals.pre_delete, Order, lambda instance, **kwargs: pickle.dumps(instance))
    first, _ = OrderFactory.create_batch(2)
    with transaction.atomic():
        with pytest.raises(ValidationError):
            Order(customer=first.customer, total=6).save()
        first.delete()
    assert Reader().told() == [("created",), ("created",), ("deleted",)]


@postgres_only
@pytest.mark.django_db
@pytest.mark.parametrize("in_transaction", [False, True])
def test_a_writers_search_path_may_leave_out_the_engine(declare, in_transaction):
    reader = Reader(declare(Page, describing.fields(), in_transaction=in_transaction))
    run("CREATE SCHEMA sales; ALTER TABLE path SET SCHEMA sales; SET search_path = sales")
    Page.objects.create(url="a")
    with untracked():
        announce(Page.objects.bulk_create([Page("b")]), "created")
    Page.objects.first().delete()
    run("SET search_path = public, sales")
    assert reader.told() == [("created",), ("created",), ("deleted",)]


@postgres_only
def test_a_save_does_not_search_the_feeds_whole_backlog():
    order = OrderFactory()
    Order.objects.bulk_create(Order(customer=order.customer) for _ in range(1000))
    # With these statistics, the planner expects few queued writes.
    OutboxRow.objects.update(held_by=1, row_key="same"), run("ANALYZE changes_outbox")
    scans = "SELECT pg_stat_get_xact_numscans('outbox_feed'::regclass)"
    scans += ", pg_stat_get_xact_numscans('outbox_row'::regclass)"
    run("SET LOCAL enable_seqscan = off")
    [(by_feed, by_row)] = run(scans)
    order.save()
    assert run(scans) == [(by_feed, by_row + 1)]
