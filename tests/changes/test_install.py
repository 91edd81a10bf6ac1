"""What `migrate`, `baseline` and `verify_feed --repair` do to keep readers level."""

import threading

import pytest
from django.core.checks import run_checks
from django.core.management import call_command
from django.db import connection, models, transaction
from django.db.migrations import (
    AddField,
    AlterField,
    AlterModelTable,
    RemoveField,
    RenameField,
    RunPython,
    RunSQL,
)

from changes.backends import backend
from changes.capture import outbox
from changes.capture.tables import captures
from changes.feeds import Change
from changes.guard import untracked
from changes.install import table_check
from changes.log import baseline, driver, reading, rewrites
from changes.models import Epoch, Head, OutboxRow, Rewrite
from changes.utils import chunks
from changes.utils.sql import run
from tests.changes import describing
from tests.changes.reading import Reader, history, verify
from tests.factories import CustomerFactory, OrderFactory
from tests.shop.feeds import orders
from tests.shop.models import Invoice, Order, Product, Tag
from tests.support.api import postgres_only
from tests.support.migrating import migrate, update
from tests.support.waiting import in_thread

pytestmark = pytest.mark.django_db(transaction=True)


def unannounced(count):
    with untracked():
        made = Order.objects.bulk_create(
            OrderFactory.build_batch(count, customer=CustomerFactory())
        )
    return [("order.created", order.pk) for order in made]


def test_the_first_migrate_announces_existing_records_and_later_ones_do_not():
    expected = unannounced(3)
    Head.objects.filter(feed="orders").delete()
    call_command("migrate", verbosity=0)
    unannounced(1)
    call_command("migrate", verbosity=0)
    assert history() == expected
    assert Epoch.objects.count() == 1


def test_racing_baselines_announce_each_record_once(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK", 10)
    expected = [("order.created", OrderFactory().pk), *unannounced(95)]
    for race in [in_thread(lambda: list(baseline.baseline(orders.sources[0]))) for _ in range(3)]:
        race.result()
    assert history() == expected


def test_a_baseline_comes_after_the_writes_that_committed_before_it():
    old, new = unannounced(1), OrderFactory()
    list(baseline.baseline(orders.sources[0]))
    assert history() == [("order.created", new.pk), *old]


def test_a_baseline_that_runs_out_of_time_queues_the_rest(monkeypatch):
    monkeypatch.setattr(driver, "SECONDS", 0)
    expected = unannounced(3)
    assert list(baseline.baseline(orders.sources[0])) == [(3, 3)]
    assert history() == expected


def test_a_baseline_does_not_overtake_a_write_that_is_still_pending(monkeypatch):
    unannounced(1)
    with transaction.atomic():
        outbox.request(orders.sources[0], [outbox.Request("baseline", Order.objects.get().pk)])
        for total in (1, 2):
            Order.objects.update(total=total)
    assert Reader().told("total") == [("updated", 1), ("updated", 2)]


@postgres_only
def test_a_repair_does_not_overtake_writes_that_commit_during_its_batch(monkeypatch):
    order, reader = OrderFactory(), Reader().skip()
    written, may_commit, oldest = threading.Event(), threading.Event(), backend.outbox.next_batch

    @transaction.atomic
    def write():

        for total in (1, 2):
            Order.objects.update(total=total)
        written.set()
        may_commit.wait(20)

    def read_then_commit(*arguments):
        found = oldest(*arguments)
        may_commit.set()
        writer.result()
        return found

    writer = in_thread(write)
    written.wait(20)
    outbox.request(orders.sources[0], [outbox.Request("compare", order.pk)])
    monkeypatch.setattr(backend.outbox, "next_batch", read_then_commit)
    assert reader.told("total") + reader.told("total") == [("updated", 1), ("updated", 2)]


def test_writes_that_lost_their_images_in_a_backup_end_at_the_stored_state(in_transaction):
    order = OrderFactory()
    with transaction.atomic():
        Order.objects.update(total=1)
        order.save()
        Order.objects.update(total=3)
        OutboxRow.objects.update(old_image="", new_image="", schema_hash="")
    assert Reader().told("total")[-1] == ("updated", 3)


def test_a_data_migration_that_changes_one_row_gives_one_event():
    OrderFactory()
    reader = Reader().skip()
    migrate([update("Order", total=1)])
    assert reader.told("total") == [("updated", 1)]


def test_a_migration_is_told_even_if_a_later_one_fails():
    OrderFactory()
    reader = Reader().skip()
    with pytest.raises(ZeroDivisionError):
        migrate([update("Order", total=1)], [RunPython(lambda *_: 1 / 0)])
    assert reader.told("total") == [("updated", 1)]
    call_command("migrate", verbosity=0)
    assert reader.news() == []


def test_a_record_that_a_later_migration_makes_describable_starts_no_epoch(declare):
    Tag.objects.create()
    valid, pages = [True], []
    reader = Reader(declare(Tag, lambda tag, change: Change(change, {"id": valid[0]}))).skip()
    valid.clear()
    looks = RunPython(lambda *_: pages.append(reading.read(reader.feed, reader.cursor, limit=1)))
    migrate([update("Tag", name="new")], [looks], [RunPython(lambda *_: valid.append(True))])
    assert [(page.expiry, page.has_more) for page in pages] == [(None, False)]
    assert reader.told() == [("updated",)]


def test_triggers_outlast_every_change_of_a_table():
    OrderFactory()
    reader, extra = Reader().skip(), models.IntegerField(default=3)
    migrate(
        [AddField("order", "extra", extra)],
        [update("Order", total=1)],
        [AlterField("order", "extra", models.BigIntegerField(default=3))],
        [update("Order", total=2)],
        [RemoveField("order", "extra")],
        [update("Order", total=3)],
    )
    Order.objects.update(total=4)
    assert reader.told("total") == [("updated", total) for total in (1, 2, 3, 4)]


@pytest.mark.parametrize(
    ("there", "back", "field"),
    [
        (RenameField("order", "total", "sum"), RenameField("order", "sum", "total"), "sum"),
        (RenameField("order", "id", "key"), RenameField("order", "key", "id"), "total"),
        (AlterModelTable("order", "moved"), AlterModelTable("order", None), "total"),
    ],
)
def test_a_write_made_under_other_names_is_described_from_the_stored_row(there, back, field):
    OrderFactory()
    reader = Reader().skip()
    migrate([there], [update("Order", **{field: 5})], [back])
    assert reader.told("total") == [("updated", 5)]


def test_values_that_a_change_of_columns_rewrites_are_told():
    OrderFactory(total=1), OrderFactory(total=7)
    reader, total = Reader().skip(), models.IntegerField(default=7)
    original = AlterField("order", "total", models.IntegerField(default=0))
    migrate([RemoveField("order", "total"), AddField("order", "total", total), original])
    assert reader.told("total") == [("updated", 7)]


def test_a_change_of_columns_in_a_related_table_is_told(declare):
    invoice = Invoice.objects.create(customer=CustomerFactory())
    invoice.lines.create(product=Product.objects.create(name="pen"), quantity=5)
    reader = Reader(declare(Invoice, describing.invoice, **describing.INVOICE)).skip()
    quantity = models.IntegerField(default=1)
    migrate([RemoveField("line", "quantity"), AddField("line", "quantity", quantity)])
    assert reader.told("lines") == [("updated", [["pen", 1]])]


@postgres_only
def test_values_that_are_rewritten_in_their_own_type_are_told():
    OrderFactory(total=1)
    reader = Reader().skip()
    migrate([RunSQL("ALTER TABLE shop_order ALTER total TYPE integer USING total * 100")])
    assert reader.told("total") == [("updated", 100)]


def test_untracked_hides_a_migrations_writes():
    OrderFactory()
    reader = Reader().skip()

    def quietly(apps, editor):
        with untracked():
            order = apps.get_model("shop", "Order").objects.get()
            order.save()
            order.delete()

    migrate([RunPython(quietly)])
    assert reader.news() == []


@postgres_only
def test_a_migrate_that_changes_no_trigger_waits_for_no_writer():
    with transaction.atomic():
        OrderFactory()
        in_thread(call_command, "migrate", verbosity=0).result(timeout=20)
    assert len(history()) == 1


def lose_triggers():
    if connection.vendor == "postgresql":
        run("ALTER TABLE shop_order DISABLE TRIGGER USER")
    else:
        backend.triggers.drop(captures(orders.sources[0])[""].name)


@pytest.mark.parametrize(
    "mend",
    [table_check.heal, lambda: call_command("migrate", verbosity=0), lambda: verify("--repair")],
)
def test_missing_triggers_are_reported_put_back_and_made_up_for(mend):
    changed, gone, _ = OrderFactory.create_batch(3)
    reader = Reader().skip()
    lose_triggers()
    Order.objects.filter(pk=changed.pk).update(total=1)
    run("DELETE FROM shop_order WHERE id = %s", [gone.pk])
    [new] = Order.objects.bulk_create([Order(customer=changed.customer)])
    assert "the triggers on shop_order are missing" in verify()[0]
    assert [message.id for message in run_checks(databases=["default"])] == ["changes.W004"]

    mend()
    assert reader.told("id") == [("updated", changed.pk), ("created", new.pk), ("deleted", gone.pk)]
    Order.objects.filter(pk=new.pk).update(total=2)
    assert (reader.told("total"), verify()) == ([("updated", 2)], [])


def test_saves_and_deletes_give_events_even_without_triggers(in_transaction):
    lose_triggers()
    (order := OrderFactory()).save()
    order.delete()
    assert Reader().told() == [("created",), ("updated",), ("deleted",)]


def test_triggers_go_with_their_declaration_and_what_was_missed_comes_when_it_returns(declare):
    reader = Reader(feed := declare(Tag, describing.fields("name")))
    Tag.objects.create()
    reader.skip()
    sources, feed.sources = feed.sources, []
    call_command("migrate", verbosity=0)
    Tag.objects.update(name="missed")
    assert not OutboxRow.objects.exists()
    feed.sources = sources
    call_command("migrate", verbosity=0)
    assert reader.told("name") == [("updated", "missed")]


def test_repair_brings_readers_level_with_a_changed_function(declare):
    shown = {"a": "a", "b": "b"}

    def describe(tag, change):
        return Change(change, {"id": tag.pk, "name": shown[tag.name]})

    reader = Reader(declare(Tag, describe, exact=True))
    tag, _ = (Tag.objects.create(name=name) for name in shown)
    reader.skip()
    shown["a"] = "A"
    assert verify() == [f"{reader.feed.name}: shop.tag {tag.pk} differs from its latest event."]
    assert verify("--repair") == verify("--repair") == []
    run("DELETE FROM shop_tag WHERE name = 'a'")
    assert reader.told("name") == [("updated", "A"), ("deleted", "A")]


def test_a_new_scope_is_filled_by_migrate(declare):
    Tag.objects.create()
    feed = declare(Tag, describing.fields())
    feed.sources, feed.scopes = [], ("all",)
    feed.track(Tag)(lambda tag, change: Change(change, {"id": tag.pk}, scopes={"all": ["yes"]}))
    call_command("migrate", verbosity=0)
    assert Reader(feed, all="yes").told() == [("updated",)]


def test_a_model_that_takes_anothers_place_ends_the_feeds_epoch(declare):
    feed = declare(Tag, describing.fields())
    feed.sources = []
    feed.track(Order)(describing.fields())
    call_command("migrate", verbosity=0)
    assert "in place of shop.tag" in Epoch.objects.get(feed=feed.name).reason


def test_missed_writes_that_cannot_be_told_from_expired_ones_end_the_epoch(declare):
    feed = declare(Tag, describing.fields(), append_only=True)
    Head.objects.filter(feed=feed.name).update(pruned=1, position=1)
    backend.triggers.drop(captures(feed.sources[0])[""].name)
    table_check.heal()
    assert "may have been written" in Epoch.objects.get(feed=feed.name).reason


def test_a_repair_does_not_clear_a_note_made_while_it_ran(monkeypatch):
    Rewrite.note("shop.order")
    monkeypatch.setattr(rewrites, "repair", lambda *_: Rewrite.note("shop.order"))
    table_check.heal()
    assert Rewrite.objects.exists()


def test_a_data_migration_in_a_second_attempt_at_the_upgrade_ends_the_epoch():
    OrderFactory()
    for name in backend.triggers.installed():
        backend.triggers.drop(name)
    Head.objects.update(sources=None)
    migrate([update("Order", total=1)])
    assert "changed shop.order" in Epoch.objects.get(feed="orders").reason
