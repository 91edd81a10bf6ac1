"""`publish`, with fields and with a serializer."""

import base64
from datetime import UTC, datetime

import pytest
from django.core.exceptions import ImproperlyConfigured
from django.db import connection
from django.db.models import F, Manager, TextChoices
from django.db.models.functions import Lower
from django.db.models.signals import post_init
from django.test.utils import CaptureQueriesContext
from hypothesis import given
from hypothesis import strategies as st
from rest_framework import serializers
from rest_framework.permissions import AllowAny

from changes import install
from changes.feeds import Change, Feed, registry
from changes.log import numbering
from changes.models import Epoch, HeldRecord, OutboxRow
from changes.publishing import schemas
from changes.testing import events
from changes.utils.sql import run
from tests.changes.reading import Reader, verify
from tests.changes.test_images import VALUES
from tests.shop.models import (
    FIELD_TYPES,
    Agent,
    Book,
    Comment,
    Customer,
    Escalation,
    Invoice,
    Issue,
    Line,
    Product,
    Recipe,
    Seat,
    Specimen,
    Tag,
    Team,
    Ticket,
)

either_feed = pytest.mark.parametrize("snapshot", [True, False], ids=["snapshot", "plain"])


def told(feed, **scope):
    return [(it["change"], it.get("changed"), it["data"]) for it in events(feed, **scope)]


def last(feed):
    return events(feed)[-1]["data"]


@pytest.fixture
def invoice(db):
    invoice = Invoice.objects.create(customer=Customer.objects.create(name="Ann"), memo="m")
    for name in ("pen", "ink"):
        invoice.lines.create(product=Product.objects.create(name=name))
    invoice.tags.add(*(Tag.objects.create(name=name) for name in "ba"))
    return invoice


@either_feed
def test_a_records_life(publish, snapshot):
    feed = publish(Issue, "title", "customer", snapshot=snapshot)
    id = Issue.objects.create(title="a").pk
    Issue.objects.update(title="b", customer=1)
    Issue.objects.update(views=1)
    Issue.objects.update(title="b")
    run("UPDATE shop_issue SET title = 'c'")
    Issue.objects.get().delete()
    assert told(feed) == [
        ("created", None, {"id": id, "title": "a", "customer": 0}),
        ("updated", ["customer", "title"], {"id": id, "title": "b", "customer": 1}),
        ("updated", ["title"], {"id": id, "title": "c", "customer": 1}),
        ("deleted", None, {"id": id, "title": "c", "customer": 1}),
    ]
    for event in events(feed):
        assert event["event_type"] == f"issue.{event['change']}"
        assert event["record"] == {"type": "shop.issue", "id": str(id)}
    assert verify() == []


@either_feed
def test_paths_nest_and_follow_their_rows(publish, invoice, snapshot):
    paths = ["customer__name", "lines__quantity", "lines__product__name", "tags"]
    feed = publish(Invoice, *paths, snapshot=snapshot)
    ink = invoice.lines.latest("pk")
    lines = [{"quantity": 1, "product": {"name": name}} for name in ("pen", "ink")]
    tags = sorted(Tag.objects.values_list("pk", flat=True))
    data = {"id": invoice.pk, "customer": {"name": "Ann"}, "lines": lines, "tags": tags}
    assert told(feed) == [("created", None, data)]
    for write, key in [
        (lambda: Customer.objects.update(name="Bo"), "customer"),
        (lambda: Product.objects.filter(name="pen").update(name="nib"), "lines"),
        (ink.delete, "lines"),
        (invoice.tags.clear, "tags"),
    ]:
        write()
        assert told(feed)[-1][:2] == ("updated", [key])
    lines = [{"quantity": 1, "product": {"name": "nib"}}]
    assert last(feed) == {"id": invoice.pk, "customer": {"name": "Bo"}, "lines": lines, "tags": []}
    Invoice.objects.update(memo="unpublished")
    assert not OutboxRow.objects.filter(feed=feed.name).exists()
    assert (len(events(feed)), verify()) == (5, [])
    Customer.objects.all().delete()
    assert told(feed)[5:] == [("deleted", None, last(feed))]


def test_a_relation_that_is_named_alone_gives_its_keys(publish, invoice):
    feed = publish(Invoice, "customer", "lines", "customer_id")
    lines = sorted(Line.objects.values_list("pk", flat=True))
    key = invoice.customer_id
    assert last(feed) == {"id": invoice.pk, "customer": key, "customer_id": key, "lines": lines}
    both = publish(Invoice, "customer", "customer__name")
    assert last(both)["customer"] == {"id": key, "name": "Ann"}


def test_a_list_is_in_its_models_order(publish, invoice, monkeypatch):
    monkeypatch.setattr(Tag._meta, "ordering", ["name"])
    feed = publish(Invoice, "tags")
    b, a = Tag.objects.order_by("pk").values_list("pk", flat=True)
    assert last(feed)["tags"] == [a, b]
    Tag.objects.filter(name="a").update(name="c")
    assert last(feed)["tags"] == [b, a]


def test_a_list_follows_order_with_respect_to(publish):
    feed, recipe = publish(Recipe, "steps"), Recipe.objects.create()
    a, b = (recipe.steps.create().pk for _ in "ab")
    assert last(feed)["steps"] == [a, b]
    recipe.set_step_order([b, a])
    assert last(feed)["steps"] == [b, a]


def test_missing_generic_and_tagged_relations(publish):
    feed = publish(Issue, "agent__name", "comments__text", "labels__name")
    issue = Issue.objects.create()
    assert last(feed) == {"id": issue.pk, "agent": None, "comments": [], "labels": []}
    issue.labels.add("urgent"), Comment.objects.create(about=issue, text="hi")
    Comment.objects.create(about=(agent := Agent.objects.create(pk=issue.pk, name="Al")))
    Issue.objects.update(agent=agent)
    assert last(feed) == {
        "id": issue.pk,
        "agent": {"name": "Al"},
        "comments": [{"text": "hi"}],
        "labels": [{"name": "urgent"}],
    }
    assert verify() == []


def test_inherited_generated_and_composite_columns(publish):
    books, seats = publish(Book, "name", "author"), publish(Seat, "state")
    tickets = publish(Ticket, "price", "team")
    book, team = Book.objects.create(name="a", author="b"), Team.objects.create()
    Product.objects.update(name="c")
    Seat.objects.create(row="A", number=1)
    ticket = Ticket.objects.create(team=team)
    Ticket.objects.update(hours=2)
    assert last(books) == {"id": book.pk, "name": "c", "author": "b"}
    assert last(seats) == {"id": ["A", 1], "state": ""}
    assert last(tickets) == {"id": ticket.pk, "price": 20, "team": str(team.pk)}
    Book.objects.all().delete(), Seat.objects.all().delete()
    assert [told(it)[-1][0] for it in (books, seats)] == ["deleted"] * 2
    assert verify() == []


@either_feed
def test_a_record_that_stops_matching_is_deleted_without_its_new_values(publish, snapshot):
    where = {"customer": [1, "2"], "agent__name": ["Al", None]}
    feed = publish(Issue, "title", where=where, snapshot=snapshot)
    id = Issue.objects.create(title="draft").pk
    Issue.objects.update(customer=2, title="shown")
    Issue.objects.update(customer=3, title="secret")
    Issue.objects.update(title="more secret")
    assert told(feed) == [(it, None, {"id": id, "title": "shown"}) for it in ("created", "deleted")]
    Issue.objects.update(customer=1, title="back", agent=Agent.objects.create(name="Al"))
    assert told(feed)[-1][0] == "created"
    Agent.objects.update(name="Bo")
    assert told(feed)[3:] == [("deleted", None, {"id": id, "title": "back"})]
    Issue.objects.all().delete()
    assert (len(events(feed)), verify()) == (4, [])


@either_feed
def test_scopes_follow_their_paths(publish, invoice, snapshot):
    scopes = {"customer": "customer_id", "tag": "tags__name", "product": "lines__product"}
    feed = publish(Invoice, "memo", scopes=scopes, snapshot=snapshot)
    readers = [Reader(feed, tag="a"), Reader(feed, customer=invoice.customer_id)]
    readers.append(Reader(feed, product=Product.objects.first().pk))
    assert [it.told() for it in readers] == [[("created",)]] * 3
    Tag.objects.filter(name="a").update(name="c")
    assert (readers[0].told(), Reader(feed, tag="c").skip().copy.keys()) == (
        [("deleted",)],
        {invoice.pk},
    )
    assert verify() == []


@either_feed
def test_no_reader_gets_a_state_from_before_the_record_was_theirs(publish, snapshot):
    feed = publish(Issue, "title", scopes={"agent": "agent__name"}, snapshot=snapshot)
    Issue.objects.create(title="for Al", agent=Agent.objects.create(name="Al"))
    Issue.objects.update(title="for Bo")
    Agent.objects.update(name="Bo")
    assert [data["title"] for *_, data in told(feed, agent="Bo")] == ["for Bo"]


def test_each_write_keeps_its_event_though_related_rows_change(publish, invoice):
    feed = publish(Invoice, "memo", "lines__quantity")
    for memo in ("paid", "shipped"):
        Invoice.objects.update(memo=memo), Line.objects.update(quantity=F("quantity") + 1)
    assert [data["memo"] for *_, data in told(feed)] == ["m", "paid", "shipped"]


def test_fields_make_no_instance_and_a_query_for_each_relation(publish, invoice, connect):
    feed = publish(Invoice, "memo", "customer__name", "lines__product__name", "tags__name")
    Invoice.objects.bulk_create([Invoice(customer=invoice.customer) for _ in range(50)])
    Line.objects.update(quantity=2), Customer.objects.update(name="Bo")
    made = []
    for model in (Invoice, Line, Customer):
        connect(post_init, model, lambda sender, **kwargs: made.append(sender))
    with CaptureQueriesContext(connection) as queries:
        numbering.number_all(feed)
    assert (made, len(events(feed))) == ([], 52)
    assert sum('FROM "shop_' in it["sql"] for it in queries) < 15


class LineSerializer(serializers.ModelSerializer):
    product = serializers.CharField(source="product.name")

    class Meta:
        model = Line
        fields = ("product", "quantity")


class InvoiceSerializer(serializers.ModelSerializer):
    lines = LineSerializer(many=True)
    name = serializers.SerializerMethodField()

    class Meta:
        model = Invoice
        fields = ("id", "memo", "lines", "name")

    def get_name(self, invoice):
        if invoice.memo == "bad":
            raise ValueError("bad memo")
        return invoice.customer.name


def test_a_serializer_is_followed_like_a_function(publish, invoice):
    feed = publish(Invoice, serializer=InvoiceSerializer, where={"memo": ["m", "bad"]})
    assert last(feed) == InvoiceSerializer(invoice).data
    Product.objects.update(name="nib")
    assert told(feed)[-1][:2] == ("updated", ["lines"])
    install.after_migrate("default")
    Customer.objects.update(name="Bo")
    assert last(feed) == InvoiceSerializer(Invoice.objects.get()).data
    assert verify() == []
    Invoice.objects.update(memo="bad")
    assert (last(feed)["memo"], HeldRecord.objects.count()) == ("m", 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fields": ["mem"]}, "'mem'.*customer.*memo"),
        ({"fields": ["customer__nam"]}, "'nam'.*name"),
        ({"fields": ["memo__length"]}, "'memo'.*customer"),
        ({"fields": "memo"}, "must be a list"),
        ({"fields": [5]}, "is a text"),
        ({}, "either fields or a serializer"),
        ({"fields": ["memo"], "serializer": InvoiceSerializer}, "either fields or a serializer"),
        ({"serializer": InvoiceSerializer()}, "not an instance"),
        ({"fields": [], "scopes": {"client": "customer"}}, "no scope 'client'.*customer"),
        ({"fields": [], "scopes": {"customer": "client"}}, "'client'.*customer"),
        ({"fields": [], "scopes": ["customer"]}, "must be dicts"),
        ({"fields": [], "where": {"memo__in": ["a"]}}, "memo__in"),
        ({"fields": [], "where": {"customer": "x"}}, "wrong value"),
        ({"fields": [], "where": {"customer": Tag(pk=1)}}, "wrong value"),
        ({"fields": [], "where": {"customer": Customer()}}, "wrong value"),
        *(
            ({"fields": [], "where": {"memo": it}}, "wrong value for shop.Invoice.memo")
            for it in (
                TextChoices("Memo", "a"),
                {"a": 1}.keys(),
                iter("a"),
                {"in": ["a"]},
                Tag.objects.values_list("name", flat=True),
                F("memo"),
                Tag(pk=1),
            )
        ),
    ],
)
def test_a_wrong_declaration_is_refused_with_the_valid_names(declare, options, message):
    feed = Feed("wrong", scopes=["customer"], permission_classes=[AllowAny])
    with pytest.raises(ImproperlyConfigured, match=message):
        feed.publish(Invoice, **options)


def test_only_a_models_class_is_taken(declare):
    feed = Feed("wrong", permission_classes=[AllowAny])
    for wrong, name in [("shop.Invoice", "str"), (Invoice.objects.all(), "QuerySet")]:
        for declaration in (feed.publish, feed.track):
            with pytest.raises(ImproperlyConfigured, match=f"model's class, not a {name}"):
                declaration(wrong)


@either_feed
def test_changing_track_into_an_equal_publish_tells_readers_nothing(declare, invoice, snapshot):
    def describe(it, change):
        data = {"id": it.pk, "memo": it.memo, "customer": {"name": it.customer.name}}
        return Change(f"invoice.{change}", data, scopes={"customer": [it.customer_id]})

    feed = declare(Invoice, describe, scopes=["customer"], snapshot=snapshot, related=["customer"])
    reader, epochs = Reader(feed, customer=invoice.customer_id).skip(), Epoch.objects.count()
    Invoice.objects.update(memo="before the deploy")
    del registry[feed.name]
    feed = Feed(feed.name, scopes=["customer"], snapshot=snapshot, permission_classes=[AllowAny])
    feed.publish(Invoice, ["memo", "customer__name"], scopes={"customer": "customer_id"})
    install.after_migrate("default")
    reader.feed = feed
    assert reader.told("memo") == [("updated", "before the deploy")]
    Invoice.objects.update(memo="after")
    assert (reader.told("memo"), events(feed)[-1]["changed"]) == ([("updated", "after")], ["memo"])
    assert (Epoch.objects.count(), verify()) == (epochs, [])


def test_a_field_that_is_added_reaches_the_snapshot(publish, invoice):
    name = publish(Invoice, "memo").name
    del registry[name]
    feed = Feed(name, snapshot=True, permission_classes=[AllowAny])
    feed.publish(Invoice, ["memo", "customer"])
    install.after_migrate("default")
    assert told(feed)[-1][:2] == ("updated", ["customer"])


@either_feed
def test_a_forgotten_record_keeps_its_name(publish, snapshot):
    feed = publish(Issue, "title", where={"customer": 0}, snapshot=snapshot)
    id = Issue.objects.create(title="secret").pk
    Issue.objects.update(customer=1)
    assert feed.forget(Issue, id) == 2
    assert told(feed) == [("deleted", None, {})] * 2
    Issue.objects.update(customer=0, title="back")
    assert told(feed)[2:] == [("created", None, {"id": id, "title": "back"})]


NAMES = [name for name in FIELD_TYPES if "wide" not in name and name != "team"]


def by_hand(record, change):
    data = {name: getattr(record, name) for name in [*NAMES, "id", "doubled"]}
    data |= {"team": record.team_id, "file": record.file.name}
    if record.binary is not None:
        data["binary"] = base64.b64encode(record.binary).decode()
    for name in data.keys() & {"span", "numbers"}:
        data[name] = Specimen._meta.get_field(name).value_to_string(record)
    return Change(f"specimen.{change}", data)


def test_publish_gives_what_the_equal_function_gives(declare, publish):
    published = Reader(publish(Specimen, *NAMES, "doubled", "team"))
    tracked = Reader(declare(Specimen, by_hand, snapshot=True))
    Specimen.objects.create(team=Team.objects.create())
    drawn = {name: st.sampled_from(VALUES[name]) | st.none() for name in NAMES}
    drawn["text"] |= st.text(st.characters(codec="utf-8", min_codepoint=1))
    drawn["float"] |= st.floats(allow_nan=False).filter(bool)
    drawn["binary"] |= st.binary()
    drawn["decimal"] |= st.decimals(-(10**9), 10**9, places=4)

    def check(values):
        Specimen.objects.update(**values)
        assert published.skip().copy == tracked.skip().copy

    for name in NAMES:
        for value in VALUES[name]:
            check({name: value})
    given(st.fixed_dictionaries(drawn))(check)()
    assert (len(published.copy), verify()) == (1, [])


def test_paths_through_one_list_are_about_the_same_row(publish, invoice):
    pen, ink = Product.objects.order_by("pk")
    Line.objects.filter(product=ink).update(quantity=0)
    feed = publish(Invoice, "memo", where={"lines__quantity": 1}, scopes={"of": "lines__product"})
    assert [len(events(feed, of=it)) for it in (pen, ink)] == [1, 0]
    both = publish(Invoice, "memo", where={"lines__quantity": 1, "lines__product": ink})
    assert events(both) == []


def test_a_key_to_another_column_stands_for_the_primary_key(publish):
    mine, theirs = Ticket.objects.create(pk=1, code="2"), Ticket.objects.create(pk=2, code="1")
    Escalation.objects.create(ticket=mine)
    options = {"scopes": {"of": "ticket"}, "where": {"ticket": mine}}
    feed = publish(Escalation, "ticket", "ticket__code", **options)
    assert (events(feed, of=theirs), len(events(feed, of=mine))) == ([], 1)
    assert last(feed)["ticket"] == {"id": 1, "code": "2"}


def test_a_scope_may_end_in_a_list_and_a_time_may_be_naive(publish):
    Specimen.objects.create(json=["a", "b"], datetime=datetime(2020, 1, 1, tzinfo=UTC), shouted="a")
    where = {"datetime": "2020-01-01 00:00", "shouted": "a"}
    assert len(events(publish(Specimen, "small", scopes={"of": "json"}, where=where), of="b")) == 1


def test_where_reads_a_value_as_its_column_does(publish):
    ticket = Ticket.objects.create(code="a", hours=2)
    Escalation.objects.create(ticket=ticket)
    for where in ({"ticket_id": ticket}, {"ticket__price": "20"}):
        assert len(events(publish(Escalation, "ticket", where=where))) == 1
    with pytest.raises(ImproperlyConfigured, match="wrong value"):
        publish(Specimen, "small", where={"datetime": 5})


class InStock(Manager):
    def get_queryset(self):
        return super().get_queryset().exclude(product__name="gone")


@pytest.mark.parametrize("ordering", [["product__name"], [Lower("product__name")]], ids=str)
def test_the_rows_that_a_lists_manager_and_ordering_read_are_followed(
    publish, invoice, monkeypatch, ordering
):
    (manager := InStock()).model = Line
    monkeypatch.setattr(Line._meta, "default_manager", manager)
    monkeypatch.setattr(Line._meta, "ordering", ordering)
    feed = publish(Invoice, "lines__id", "lines__product__id")
    pen, ink = Line.objects.order_by("pk").values_list("pk", flat=True)
    for old, new, expected in [("ink", "quill", [pen, ink]), ("pen", "gone", [ink])]:
        Product.objects.filter(name=old).update(name=new)
        assert [it["id"] for it in last(feed)["lines"]] == expected


def test_a_manager_that_cannot_be_followed_is_refused(publish, monkeypatch):
    class Sold(Manager):
        def get_queryset(self):
            return super().get_queryset().filter(quantity__in=Issue.objects.values("views"))

    (manager := Sold()).model = Line
    monkeypatch.setattr(Line._meta, "default_manager", manager)
    with pytest.raises(ImproperlyConfigured, match="'lines' reads Issue"):
        publish(Invoice, "lines")


@pytest.mark.parametrize(
    "field",
    [
        LineSerializer(source="lines.all", many=True),
        serializers.SlugRelatedField("product__name", source="lines", many=True, read_only=True),
    ],
    ids=["all", "slug"],
)
def test_a_serializers_relations_are_followed_on_any_feed(publish, invoice, field):
    serializer = type("It", (serializers.Serializer,), {"items": field})
    feed = publish(Invoice, serializer=serializer, snapshot=False)
    Product.objects.update(name="nib")
    assert "nib" in str(last(feed))


def test_a_serializer_may_nest_itself(publish):
    class Tree(serializers.Serializer):
        def get_fields(self):
            return {"name": serializers.CharField(), "variants": Tree(many=True)}

    feed, root = publish(Recipe, serializer=Tree), Recipe.objects.create()
    leaf = root.variants.create().variants.create()
    events(feed), install.after_migrate("default")
    Recipe.objects.filter(pk=leaf.pk).update(name="new")
    [variant] = feed.history(Recipe, root.pk)[-1]["data"]["variants"]
    assert variant["variants"] == [{"name": "new", "variants": []}]
    schema = schemas.of_publication(feed.sources[0].publication)
    assert schema["properties"]["variants"] == {"type": "array", "items": {}}


def test_a_change_to_a_generated_serializers_fields_reaches_readers(publish, invoice):
    def generated(name):
        inner = type("Inner", (serializers.Serializer,), {name: serializers.CharField()})
        return type("Outer", (serializers.Serializer,), {"customer": inner()})

    name = publish(Invoice, serializer=generated("pk"), snapshot=False).name
    assert list(last(name)["customer"]) == ["pk"]
    del registry[name]
    Feed(name, permission_classes=[AllowAny]).publish(Invoice, serializer=generated("name"))
    install.after_migrate("default")
    assert last(name) == {"customer": {"name": "Ann"}}
