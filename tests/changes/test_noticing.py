"""A snapshot feed follows what its function reads, though the declaration leaves it out."""

import io

import pytest
from django.core.management import call_command
from django.db import DatabaseError, connection
from django.db.models import Count, Model, Prefetch
from django.test.utils import CaptureQueriesContext
from taggit.models import Tag as Label

from changes import install
from changes.backends import backend
from changes.capture import noticed, triggers
from changes.feeds import Change
from changes.install import table_check
from changes.log import audits, numbering
from changes.models import Audit, OutboxRow
from changes.utils.sql import run
from tests.changes import describing
from tests.changes.reading import Reader, verify
from tests.changes.test_documents import new_issue
from tests.shop.models import (
    Agent,
    Book,
    Comment,
    Customer,
    Invoice,
    Issue,
    Line,
    Product,
    Seat,
    Tag,
)
from tests.support.project import manual


def reading(read):
    return lambda it, change: Change(change, {"id": it.pk, "value": read(it)})


def advice():
    call_command("verify_feed", stdout=(out := io.StringIO()))
    return [line.split(": ", 2)[2] for line in out.getvalue().splitlines()[:-1]]


def adding(line):
    return [f"Its function reads more than it declares. Add {line}"]


def new_invoice():
    invoice = Invoice.objects.create(customer=Customer.objects.create(name="a"))
    invoice.lines.create(product=Book.objects.create(name="a", author="a"))
    invoice.tags.create(name="a")
    return invoice


def rename(model, field="name"):
    return lambda: model.objects.update(**{field: "b"})


def names(rows):
    return "".join(it.name for it in rows)


PATHS = {
    "parent": (lambda it: it.customer.name, rename(Customer), "customer"),
    "links": (lambda it: names(it.tags.all()), rename(Tag), "tags"),
    "a child's parent": (
        lambda it: names(line.product for line in it.lines.all()),
        rename(Product),
        "lines__product",
    ),
    "a filtered child's parent": (
        lambda it: it.lines.filter(quantity=1).first().product.book.author,
        rename(Book, "author"),
        "lines__product__book",
    ),
    "a join": (
        lambda it: it.lines.values_list("product__name", flat=True).get(),
        rename(Product),
        "lines__product",
    ),
    "select_related": (
        lambda it: it.lines.select_related("product").get().product.name,
        rename(Product),
        "lines__product",
    ),
    "prefetch_related": (
        lambda it: it.lines.prefetch_related("product").get().product.name,
        rename(Product),
        "lines__product",
    ),
    "a query by the record's key": (
        lambda it: "b" * Line.objects.filter(invoice=it, quantity=2).count(),
        lambda: Line.objects.update(quantity=2),
        "lines",
    ),
    "an annotation of the record": (
        lambda it: "b" * (1 - Invoice.objects.annotate(n=Count("lines")).get(pk=it.pk).n),
        lambda: Line.objects.all().delete(),
        "lines",
    ),
    "siblings": (
        lambda it: "b" * (it.customer.invoice_set.count() - 1),
        lambda: Invoice.objects.create(customer=Customer.objects.get()),
        "customer__invoice_set",
    ),
}


@pytest.mark.parametrize(("read", "write", "path"), PATHS.values(), ids=PATHS)
def test_a_relation_is_followed_as_if_it_were_listed(declare, read, write, path):
    reader = Reader(declare(Invoice, reading(read), snapshot=True))
    invoice = new_invoice()
    reader.skip()
    write()
    assert reader.skip().copy[invoice.pk]["value"] == "b"
    assert advice() == adding(f'related=["{path}"]')


def test_tags_and_generic_relations_are_followed(declare):
    issue = new_issue()
    reader = Reader(declare(Issue, describing.issue, snapshot=True, scopes=["customer"])).skip()
    (
        Label.objects.update(name="x"),
        Agent.objects.update(name="y"),
        Customer.objects.update(name="z"),
    )
    data = reader.skip().copy[issue.pk]
    assert (data["labels"], data["agent"], data["comments"]) == (["x"], "y", [["first", "z"]])
    assert advice() == adding('related=["agent", "comments__author", "labels"]')


@pytest.mark.parametrize("option", ["select_related", "prefetch_related"])
def test_a_relation_that_is_only_fetched_is_followed(declare, option):
    new_invoice()
    options = {option: ["customer"], "snapshot": True}
    reader = Reader(declare(Invoice, reading(lambda it: it.customer.name), **options)).skip()
    Customer.objects.update(name="b")
    assert reader.told("value") == [("updated", "b")]


def test_a_complete_declaration_gets_no_advice_and_no_further_trigger(declare):
    new_issue(), new_invoice()
    options = describing.ISSUE | {"fields": [*describing.ISSUE["fields"], "comments__author__name"]}
    declare(Issue, describing.issue, snapshot=True, **options)
    declare(
        Invoice,
        describing.invoice,
        snapshot=True,
        **describing.INVOICE | {"related": ["lines__product", "tags"]},
    )
    assert advice() == []
    assert not any(noticed.of(it.source).followed for it in triggers.declared())


COLUMNS = {
    "own": ({"fields": ["title"]}, lambda it: it.views, Issue, "views", "views"),
    "a parent's": (
        {"related": ["agent"], "fields": ["agent__name"]},
        lambda it: it.agent.logins,
        *(Agent, "logins", "agent__logins"),
    ),
    "a child's": (
        {"related": ["comments"], "fields": ["comments__text"]},
        lambda it: it.comments.order_by("pk")[0].likes,
        *(Comment, "likes", "comments__likes"),
    ),
    "in a filter": (
        {"related": ["comments"], "fields": ["comments__text"]},
        lambda it: 7 * it.comments.filter(likes=7).count(),
        *(Comment, "likes", "comments__likes"),
    ),
    "in a Prefetch": (
        {
            "related": ["comments"],
            "fields": ["comments__text"],
            "prefetch_related": [Prefetch("comments", Comment.objects.filter(likes=7))],
        },
        lambda it: 7 * len(it.comments.all()),
        *(Comment, "likes", "comments__likes"),
    ),
    "through __dict__": (
        {"fields": ["title"]},
        lambda it: vars(it)["views"],
        Issue,
        "views",
        "views",
    ),
}


@pytest.mark.parametrize("is_baseline", [False, True])
@pytest.mark.parametrize(
    ("options", "read", "model", "name", "path"), COLUMNS.values(), ids=COLUMNS
)
def test_a_column_is_followed(declare, is_baseline, options, read, model, name, path):
    if is_baseline:
        new_issue()
    reader = Reader(declare(Issue, reading(read), snapshot=True, **options))
    if not is_baseline:
        new_issue()
    reader.skip()
    model.objects.update(**{name: 7})
    assert reader.told("value") == [("updated", 7)]
    assert advice() == adding(f'fields=["{path}"]')


def test_a_column_that_is_not_read_still_writes_nothing_to_the_outbox(declare):
    new_issue()
    options = {"related": ["comments"], "fields": ["comments__text"], "snapshot": True}
    Reader(declare(Issue, reading(lambda it: it.comments.first().text), **options)).skip()
    Comment.objects.update(likes=1)
    assert not OutboxRow.objects.exists()


@pytest.mark.parametrize(
    "read",
    [lambda it: Tag.objects.get().name, lambda it: run("select name from shop_tag")[0][0]],
    ids=["ORM", "SQL"],
)
def test_a_write_to_a_table_that_no_path_leads_to_starts_an_audit(declare, read):
    new_invoice()
    reader = Reader(feed := declare(Invoice, reading(read), snapshot=True)).skip()
    Audit.objects.update(is_requested=False, ended_at=1), setattr(feed, "audit", None)
    assert audits.due() == []
    Tag.objects.update(name="b")
    assert (reader.news(), audits.due()) == ([], [feed])
    while audits.step(feed, 10):
        pass
    assert reader.told("value") == [("updated", "b")]
    assert advice() == ["Its function queries shop.tag, so a write there starts an audit."]


def test_what_is_read_whole_is_fetched_in_bulk_from_then_on(declare):
    feed, counts = declare(Issue, describing.issue, snapshot=True, scopes=["customer"]), []
    for more in (1, 1, 10):
        for _ in range(more):
            new_issue()
        numbering.number_all(feed)
        Issue.objects.update(title=more)
        with CaptureQueriesContext(connection) as queries:
            numbering.number_all(feed)
        counts.append(len(queries))
    assert counts[1] == counts[2]


def test_it_outlives_a_restart_and_a_migrate_until_it_is_declared(declare):
    new_invoice()
    describe = reading(lambda it: it.customer.name)
    reader = Reader(feed := declare(Invoice, describe, snapshot=True)).skip()
    for name in "bc":
        noticed.use(feed, None)
        if name == "c":
            install.after_migrate("default")
        Customer.objects.update(name=name)
        assert reader.told("value") == [("updated", name)]
    feed.sources = []
    feed.track(Invoice, related=["customer"])(describe)
    install.after_migrate("default")
    assert (advice(), noticed.of(feed.sources[0]).followed) == ([], set())


def test_a_role_that_may_not_install_triggers_falls_back_on_audits(declare, monkeypatch):
    reader = Reader(feed := declare(Invoice, reading(lambda it: it.customer.name), snapshot=True))

    def refuse(*arguments):
        raise DatabaseError("permission denied for table shop_customer")

    with monkeypatch.context() as patch:
        patch.setattr(backend.triggers, "install", refuse)
        new_invoice(), reader.skip(), table_check.heal()
        assert advice()[1].endswith("a trigger: permission denied for table shop_customer")
        Customer.objects.update(name="b")
        assert (reader.news(), "differs" in verify()[0]) == ([], True)
        while audits.step(feed, 10):
            pass
        assert reader.told("value") == [("updated", "b")]
        Customer.objects.update(name="c")
    table_check.heal()
    assert (reader.told("value"), advice()) == ([("updated", "c")], adding('related=["customer"]'))


def test_a_function_that_runs_in_the_transaction_is_observed_too(declare):
    options = {"snapshot": True, "in_transaction": True, "fields": ["title"]}
    reader = Reader(
        declare(Issue, reading(lambda it: [it.agent.name, 1 / (1 - it.views)]), **options)
    )
    issue = new_issue()
    reader.skip()
    Agent.objects.update(name="b")
    assert reader.told("value") == [("updated", ["b", 1])]
    # As in a process that has not heard of the trigger's new columns.
    noticed.use(reader.feed, None)
    issue.views = 1
    with pytest.raises(ZeroDivisionError):
        issue.save()


def test_without_a_snapshot_a_noticed_relation_gives_no_event(declare):
    def describe(it, change):
        return Change(
            change, {"id": it.pk, "n": it.lines.count()}, scopes={"a": [it.customer.name]}
        )

    reader = Reader(feed := declare(Invoice, describe, scopes=["a"]))
    new_invoice(), reader.skip()
    Customer.objects.update(name="b"), Line.objects.update(quantity=2)
    # Only what decides who gets an event is watched.
    assert OutboxRow.objects.filter(feed=feed.name).count() == 1
    assert (reader.news(), advice(), audits.due()) == ([], [], [])


def test_a_prefetch_whose_first_child_has_no_parent_follows_a_path(declare):
    Issue.objects.create().comments.create(), new_issue()
    declare(Issue, describing.issue, snapshot=True, **describing.ISSUE)
    assert advice() == []


def test_a_column_of_a_record_with_a_composite_key_is_followed(declare):
    Seat.objects.create(row="a", number=1)
    declare(Seat, describing.fields("state"), snapshot=True, fields=["row"])
    assert advice() == adding('fields=["state"]')


def test_rows_that_are_fetched_in_bulk_can_be_combined(declare):
    new_invoice()
    read = reading(lambda it: names(it.tags.all()) + names(it.tags.all() | Tag.objects.all()))
    reader = Reader(declare(Invoice, read, snapshot=True)).skip()
    Invoice.objects.update(memo="other")
    assert reader.told("value") == [("updated", "aa")]


def test_a_model_that_reads_its_fields_as_it_is_made_has_none_deferred(declare, monkeypatch):
    def remember(self, *arguments, **values):
        Model.__init__(self, *arguments, **values)
        self.before = (self.title, self.views)

    monkeypatch.setattr(Issue, "__init__", remember)
    new_issue()
    options = {"related": ["issue_set"], "fields": ["issue_set__customer"], "snapshot": True}
    reader = Reader(declare(Agent, reading(lambda it: it.issue_set.get().views), **options)).skip()
    Issue.objects.update(views=7)
    assert reader.told("value") == [("updated", 7)]


def test_a_function_that_lists_an_instances_attributes_gets_them_all_after_an_audit(declare):
    new_issue()
    options = {"related": ["agent"], "fields": ["agent__name"], "snapshot": True}
    feed = declare(Issue, reading(lambda it: vars(it.agent).get("logins")), **options)
    while audits.step(feed, 10):
        pass
    Agent.objects.update(logins=7)
    assert Reader(feed).told("value")[-2:] == [("updated", 0), ("updated", 7)]


@pytest.mark.parametrize("lookup", ["tags", "tags__invoice_set"])
def test_rows_with_no_ordering_are_in_one_order_in_every_batch(declare, lookup):
    invoice, tags = new_invoice(), [Tag.objects.create(name=name) for name in "bcd"]
    for tag in reversed(tags):
        invoice.tags.add(tag), tag.save()
    if connection.vendor == "sqlite":
        run("PRAGMA reverse_unordered_selects = on")
    try:
        feed = declare(Invoice, reading(PATHS["links"][0]), prefetch_related=[lookup])
    finally:
        if connection.vendor == "sqlite":
            run("PRAGMA reverse_unordered_selects = off")
    assert Reader(feed).told("value") == [("created", "abcd")]


MODELS = """
class Agent(models.Model):
    name = models.TextField()
class Note(models.Model):
    text = models.TextField(default="")
    agent = models.ForeignKey(Agent, models.CASCADE, null=True)
"""
FEED = """
from changes.feeds import Change, Feed
from shop.models import Note
feed = Feed("notes", snapshot=True, permission_classes=[object])
feed.track(Note)(lambda it, change: Change(change, {{"value": {}}}))
"""
VALUES = """
import json
from changes.testing import events
from shop.models import *
{}
print(json.dumps([it["data"]["value"] for it in events("notes")]))
"""


def test_a_noticed_model_can_be_altered_and_removed(project):
    def deploy(models, value):
        (project.folder / "shop/models.py").write_text(f"from django.db import models\n{models}")
        (project.folder / "shop/feeds.py").write_text(FEED.format(value))
        project.run("makemigrations", "shop"), project.run("migrate")

    project.add([manual()[1]])
    deploy(MODELS, "it.agent.name")
    assert project.python(VALUES.format("Note.objects.create(agent=Agent.objects.create())")) == [
        ""
    ]
    deploy(
        MODELS.replace("name = models.TextField()", "name = models.TextField(null=True)"),
        "it.agent.name",
    )
    assert project.python(VALUES.format("Agent.objects.update(name='b')")) == ["", "b"]
    deploy('class Note(models.Model):\n    text = models.TextField(default="")', "it.text")
    assert project.python(VALUES.format("Note.objects.update(text='c')")) == ["", "b", "", "c"]
    assert project.run("verify_feed").stdout == "Records, events, scopes and heads agree.\n"
