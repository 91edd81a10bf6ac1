"""A model as a mirror's destination, and OpenSearch mappings. tests/client has what all share."""

import secrets
from contextlib import closing
from datetime import UTC, datetime

import pytest
from django.core.exceptions import ImproperlyConfigured
from django.core.management import CommandError
from django.db import connection, models
from django.test.utils import isolate_apps
from rest_framework import serializers
from rest_framework.permissions import AllowAny

from changes.client import Refused
from changes.feeds import Change, Feed
from changes.guard import untracked
from changes.subscriptions import mappings
from changes.subscriptions.declarations import declared
from changes.subscriptions.model_rows import Rows
from changes.testing import run_subscriptions
from changes.utils.sql import run
from tests.shop.models import (
    Customer,
    Footnote,
    Invoice,
    Issue,
    Product,
    Report,
    Specimen,
    Stamp,
    Tag,
)
from tests.subscriptions.conftest import command, committing, listed, migrate, rotate
from tests.support.opensearch import opensearch
from tests.support.project import manual
from tests.support.stores import OpenSearchStore


@pytest.fixture
def shop(db):
    feed = Feed("shop", snapshot=True, permission_classes=[AllowAny])
    feed.publish(Invoice, ["memo", "customer__name", "lines__quantity"])
    feed.publish(Tag, ["name"])
    return feed


def invoice(memo):
    return Invoice.objects.create(customer=Customer.objects.get_or_create(name="Ann")[0], memo=memo)


def reported(*fields):
    return list(Report.objects.order_by("memo").values_list("memo", *fields))


def test_fields_are_filled_from_keys_and_the_others_are_left_alone(shop):
    first, gone = invoice("a"), invoice("b")
    shop.mirror("report", Report, model=Invoice), migrate(), run_subscriptions()
    Report.objects.update(remark="mine"), Tag.objects.create(pk=10**6)
    first.lines.create(product=Product.objects.create()), gone.delete()
    Customer.objects.update(name="Bo")
    for fault in (int, rotate):
        fault(), run_subscriptions()
        assert reported("customer_name", "lines", "remark") == [
            ("a", "Bo", [{"quantity": 1}], "mine")
        ]
    assert command("check", "report")["differences"] == 0


def test_check_finds_a_wrong_row_and_repair_mends_it(shop):
    for memo in "abcd":
        invoice(memo)
    shop.mirror("report", Report, model=Invoice), migrate(), run_subscriptions()
    Report.objects.filter(memo="b").update(customer_name="wrong")
    Report.objects.filter(memo="c").delete()
    with pytest.raises(CommandError, match="differs"):
        command("check", "report")
    assert command("check", "report", "--repair")["differences"] == 2
    assert reported("customer_name") == [(memo, "Ann") for memo in "abcd"]


@pytest.mark.parametrize("is_rebuilding", [False, True])
def test_a_row_that_a_constraint_refuses_costs_no_other(shop, is_rebuilding):
    shop.mirror("report", Report, model=Invoice), migrate()
    if not is_rebuilding:
        run_subscriptions()
    _, twin, _ = map(invoice, ("private", "private", "z"))
    with pytest.raises(Refused):
        run_subscriptions()
    [failed] = listed("report")["oldest_failed_deliveries"]
    assert (reported(), "private" in failed["error"]) == ([("private",), ("z",)], False)
    Invoice.objects.filter(pk=twin.pk).update(memo="y")
    command("retry", "report")
    assert (len(reported()), listed("report")["failed_deliveries"]) == (3, 0)


@pytest.mark.parametrize(
    ("destination", "options", "message"),
    [
        (Report, {}, "name it as model="),
        (Report, {"model": Issue}, "no model Issue.*Invoice, Tag"),
        (Report, {"model": Tag}, "No key of the data fills Report.memo.*id, name"),
        (Tag, {"model": Tag}, "copy of itself"),
        (Report, {"model": Invoice, "mappings": {}}, "only for OpenSearch"),
    ],
)
def test_a_wrong_declaration_is_refused(shop, destination, options, message):
    with pytest.raises(ImproperlyConfigured, match=message):
        shop.mirror("report", destination, **options)


@pytest.fixture
def stamps(db):
    feed = Feed("stamps", snapshot=True, permission_classes=[AllowAny])
    feed.publish(Specimen, ["datetime", "text"])
    feed.mirror("stamps", Stamp), migrate(), run_subscriptions()


def test_a_published_time_fills_an_automatic_field(stamps):
    (
        Specimen.objects.create(datetime=(then := datetime(2020, 1, 1, tzinfo=UTC))),
        run_subscriptions(),
    )
    assert (Stamp.objects.get().datetime, command("check", "stamps")["differences"]) == (then, 0)


@committing
def test_a_key_to_a_row_that_has_gone_or_a_value_too_long_for_an_index_stops_nothing(stamps):
    now, long = datetime.now(UTC), secrets.token_hex(5000) * (connection.vendor == "postgresql")
    gone, _, kept = (Specimen.objects.create(datetime=now, text=it) for it in ("", long, "kept"))
    with untracked():
        run("DELETE FROM shop_specimen WHERE id = %s", [gone.pk])
    with pytest.raises(Refused):
        run_subscriptions()
    assert Stamp.objects.get(text="kept").pk == kept.pk
    assert listed("stamps")["failed_deliveries"] == 1 + bool(long)


def test_repair_mends_the_others_though_one_record_is_refused(shop):
    for memo in "abc":
        invoice(memo)
    shop.mirror("report", Report, model=Invoice), migrate(), run_subscriptions(), invoice("a")
    with pytest.raises(Refused):
        run_subscriptions()
    Report.objects.filter(memo="b").update(customer_name="wrong")
    with pytest.raises(CommandError, match="refused"):
        command("check", "report", "--repair")
    assert reported("customer_name") == [(memo, "Ann") for memo in "abc"]


@isolate_apps("tests.shop")
def test_a_null_key_hides_no_key_whose_name_starts_with_its_own():
    class Parcel(models.Model):
        shipping_address_city = models.TextField()
        shipping_agent = models.ForeignKey("self", models.DO_NOTHING, null=True)

        class Meta:
            app_label = "shop"

    data = {"shipping": None, "shipping_address": {"city": "Rome"}, "shipping_agent": 7}
    assert Rows(Parcel).values(data) == {"shipping_address_city": "Rome", "shipping_agent_id": 7}
    assert list(Rows(Parcel).values(dict.fromkeys(data)).values()) == ["", None]


def test_a_model_that_gets_only_keys_drops_no_row_silently(shop):
    shop.mirror("keys", Footnote, model=Tag), migrate(), Tag.objects.create(), run_subscriptions()
    Tag.objects.update(name="again"), run_subscriptions(), Tag.objects.create()
    with pytest.raises(Refused, match="number"):
        run_subscriptions()
    assert (Footnote.objects.count(), listed("keys")["failed_deliveries"]) == (1, 1)


@committing
def test_a_row_that_cannot_be_deleted_holds_up_no_other(shop):
    shop.mirror("report", Report, model=Invoice), migrate(), invoice("a"), run_subscriptions()
    Footnote.objects.create(report=Report.objects.get()), Invoice.objects.all().delete()
    invoice("b")
    with pytest.raises(Refused):
        run_subscriptions()
    assert reported() == [("a",), ("b",)]
    Footnote.objects.all().delete(), run_subscriptions()
    assert (reported(), listed("report")["failed_deliveries"]) == ([("b",)], 0)


def test_a_test_that_mends_a_refused_record_gets_no_error(shop):
    shop.mirror("report", Report, model=Invoice), migrate(), invoice("a"), (twin := invoice("a"))
    with pytest.raises(Refused):
        run_subscriptions()
    Invoice.objects.filter(pk=twin.pk).update(memo="b"), run_subscriptions()
    assert reported() == [("a",), ("b",)]


@committing
def test_a_rebuild_ends_and_keeps_the_rows_of_refused_records(shop):
    gone, twin, _ = map(invoice, "abc")
    shop.mirror("report", Report, model=Invoice), migrate(), run_subscriptions()
    Report.objects.update(remark="mine"), Footnote.objects.create(report_id=gone.pk), gone.delete()
    Invoice.objects.filter(pk=twin.pk).update(memo="c"), invoice("d"), rotate()
    with pytest.raises(Refused):
        run_subscriptions()
    assert reported("remark") == [("a", "mine"), ("b", "mine"), ("c", "mine"), ("d", "")]
    Footnote.objects.all().delete(), twin.save(), run_subscriptions()
    assert reported("remark") == [("b", "mine"), ("c", "mine"), ("d", "")]
    assert listed("report")["failed_deliveries"] == 0


@pytest.mark.parametrize(
    ("field", "value"), [("datetime", "private"), ("text", {"private": 1}), ("text", ["private"])]
)
def test_a_value_that_does_not_fit_is_refused_with_its_fields_name(db, field, value):
    feed = Feed("stamps", snapshot=True, permission_classes=[AllowAny])
    feed.track(Specimen)(lambda it, change: Change("specimen.changed", data={field: value}))
    feed.mirror("stamps", Stamp), migrate(), Specimen.objects.create()
    with pytest.raises(Refused, match=f"does not fit shop.Stamp.{field}") as raised:
        run_subscriptions()
    assert "private" not in str(raised.value)


ELSEWHERE = """
DATABASES["reports"] = {"ENGINE": "django.db.backends.sqlite3", "NAME": BASE_DIR / "reports.db"}
class Router:
    def db_for_write(self, model, **hints):
        return "reports" if model._meta.model_name == "report" else None
    db_for_read = db_for_write
    def allow_migrate(self, db, app_label, model_name=None, **hints):
        return (db == "reports") == (model_name == "report")
DATABASE_ROUTERS = [Router()]
"""
REPORT = """# shop/models.py
class Report(models.Model):
    status = models.TextField()
"""
USE = """
import json
from django.contrib.auth.models import User
from changes.testing import run_subscriptions
from shop.models import Order, Report
Order.objects.create(customer=User.objects.create()), run_subscriptions()
Report.objects.all().delete(), Order.objects.update(status="paid"), run_subscriptions()
print(json.dumps(list(Report.objects.using("reports").values_list())))
"""


def test_the_model_may_be_in_another_database(project):
    mirror = "# shop/feeds.py\nfrom shop.models import Report\norders.mirror('report', Report)"
    project.add([*manual(), REPORT, mirror]).configure(ELSEWHERE)
    project.run("makemigrations", "shop"), project.run("migrate")
    project.run("migrate", "--database", "reports")
    assert project.python(USE) == [[1, "paid"]]
    project.run("subscription", "check", "report")


def types(mapping):
    return {name: it.get("type") or types(it) for name, it in mapping["properties"].items()}


def test_a_serializer_gives_the_mappings_of_its_fields(db):
    names = ["decimal", "datetime", "uuid", "boolean", "email", "big"]
    meta = type("Meta", (), {"model": Specimen, "fields": ["id", "json", *names]})
    feed = Feed("typed", permission_classes=[AllowAny])
    feed.publish(Specimen, ["json", *names])
    feed.publish(Specimen, serializer=type("It", (serializers.ModelSerializer,), {"Meta": meta}))
    kinds = ["long", "double", "date", "keyword", "boolean", "text", "long"]
    for source in feed.sources:
        assert types(mappings.of_sources([source])) == dict(zip(["id", *names], kinds, strict=True))


@pytest.mark.services
def test_mappings_follow_types_then_a_template_then_the_declaration(db):
    feed = Feed("typed", snapshot=True, permission_classes=[AllowAny])
    feed.publish(Specimen, ["decimal", "text", "slug", "team__id"])
    Specimen.objects.bulk_create(Specimen(decimal=it, text="running") for it in (9, 100))

    def found(query):
        return index.call("GET", f"/{index.name}/_count?q={query}")["count"]

    with opensearch() as url, closing(OpenSearchStore(url)) as index:
        index.template(mappings={"properties": {"slug": {"type": "keyword"}}})
        feed.mirror("search", index.target), migrate(), run_subscriptions()
        assert (found("decimal:>=20"), found("text:run")) == (1, 0)
        declared.clear()
        own = {"properties": {"text": {"analyzer": "english"}}}
        feed.mirror("search", index.target, mappings=own), migrate(), run_subscriptions()
        assert (found("decimal:>=20"), found("text:run")) == (1, 2)
        [it] = index.call("GET", f"/{index.name}/_mapping").values()
        assert types(it["mappings"]).items() >= {"slug": "keyword", "decimal": "double"}.items()
