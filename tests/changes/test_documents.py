"""Records with narrowed, generic and tagged relations, and what a batch of them costs."""

import pytest
from django.contrib.contenttypes.models import ContentType
from django.db import connection
from django.db.models import F, Prefetch, QuerySet
from django.db.models.expressions import RawSQL
from django.test.utils import CaptureQueriesContext
from taggit.models import Tag as Label

from changes.feeds import Change
from changes.log import driver, numbering, repairs
from changes.models import OutboxRow
from changes.utils.prefetch import prefetch
from changes.utils.sql import run
from tests.changes import describing
from tests.changes.holding import held
from tests.changes.reading import Reader
from tests.shop.models import Agent, Book, Comment, Customer, Invoice, Issue, Line, Product, Tag


def new_issue(agent=None):
    issue = Issue.objects.create(agent=agent or Agent.objects.create(name="a"))
    issue.labels.add("bug")
    issue.comments.create(text="first", author=Customer.objects.create(name="c"))
    return issue


@pytest.fixture
def issue(declare):
    issue = new_issue()
    issue.reader = Reader(declare(Issue, describing.issue, **describing.ISSUE)).skip()
    return issue


def test_a_field_that_a_path_leaves_out_writes_nothing_to_the_outbox(issue):
    issue.agent.logins = 1
    issue.agent.save()
    Agent.objects.update(logins=F("logins") + 1)
    Comment.objects.update(likes=5)
    Label.objects.update(slug="other")
    assert not OutboxRow.objects.exists()


WRITES = {
    "listed field": (lambda i: Agent.objects.update(name="b"), "agent", "b"),
    "own field": (lambda i: Issue.objects.update(title="t"), "title", "t"),
    "own link": (lambda i: Issue.objects.update(agent=None), "agent", None),
    "tag added": (lambda i: i.labels.add("new"), "labels", ["bug", "new"]),
    "tag removed": (lambda i: i.labels.remove("bug"), "labels", []),
    "tag renamed": (lambda i: Label.objects.update(name="fault"), "labels", ["fault"]),
    "tag deleted": (lambda i: Label.objects.get().delete(), "labels", []),
    "comment edited": (lambda i: Comment.objects.update(text="x"), "comments", [["x", "c"]]),
    "comment deleted": (lambda i: run("DELETE FROM shop_comment"), "comments", []),
    "comment moved": (lambda i: Comment.objects.update(about_id="no id"), "comments", []),
    "comment moved to another model": (
        lambda i: Comment.objects.update(kind=ContentType.objects.get_for_model(Agent)),
        "comments",
        [],
    ),
    "onward link": (lambda i: Comment.objects.update(author=None), "comments", [["first", None]]),
    "unnarrowed model": (
        lambda i: Customer.objects.update(name="d"),
        "comments",
        [["first", "d"]],
    ),
}


@pytest.mark.parametrize(("write", "name", "value"), WRITES.values(), ids=WRITES)
def test_listed_fields_and_links_still_count(issue, write, name, value):
    write(issue)
    assert issue.reader.told(name) == [("updated", value)]


def test_a_narrowed_rows_text_stays_out_of_the_outbox(issue):
    Agent.objects.update(name="private")
    [row] = OutboxRow.objects.values_list("old_image", "new_image")
    assert "private" not in str(row)


def test_own_fields_are_narrowed_too_when_some_are_listed(declare):
    issue, options = new_issue(), describing.ISSUE | {"fields": ["title", "agent__pk"]}
    reader = Reader(declare(Issue, describing.issue, **options)).skip()
    Issue.objects.update(views=1)
    Agent.objects.update(name="b")
    assert not OutboxRow.objects.exists()
    issue.comments.update(likes=1)
    assert reader.told("agent") == [("updated", "b")]


def test_a_path_narrows_each_table_of_a_multi_table_model(declare):
    line = Line.objects.create(
        invoice=Invoice.objects.create(customer=Customer.objects.create()),
        product=Book.objects.create(),
    )
    options = {"related": ["product__book"], "fields": ["product__pk", "product__book__author"]}
    reader = Reader(declare(Line, describing.fields(), **options)).skip()
    Product.objects.update(name="other")
    assert not OutboxRow.objects.exists()
    Book.objects.update(author="other")
    assert reader.told("id") == [("updated", str(line.pk))]


def test_generic_rows_of_another_model_with_the_same_id_give_nothing(issue):
    agent, _ = Agent.objects.get_or_create(pk=issue.pk)
    issue.reader.skip()
    agent.labels.add("other")
    agent.comments.create(text="other", author=Customer.objects.create())
    assert issue.reader.news() == []
    Label.objects.filter(name="other").update(name="renamed")
    Customer.objects.filter(name="").update(name="renamed")
    assert issue.reader.news() == []


@pytest.mark.parametrize("snapshot", [False, True])
def test_a_snapshot_gives_no_event_if_the_description_stays_the_same(declare, snapshot):
    new_issue()
    options = describing.ISSUE | {"fields": None, "snapshot": snapshot}
    reader = Reader(declare(Issue, describing.issue, **options)).skip()
    Agent.objects.update(logins=1)
    assert reader.told("agent") == ([] if snapshot else [("updated", "a")])
    Agent.objects.update(name="b")
    assert reader.told("agent") == [("updated", "b")]
    Issue.objects.update(views=1)
    assert reader.told("agent") == [("updated", "b")]


def with_previous(issue, change, previous):
    told = describing.issue(issue, change)
    was = previous and describing.issue(previous, change).data
    return Change(change, told.data | {"was": was}, scopes=told.scopes)


@pytest.mark.parametrize("related", [describing.ISSUE["related"], []], ids=["stored", "images"])
def test_a_batch_costs_the_same_queries_whatever_its_size(declare, monkeypatch, related):
    monkeypatch.setattr(driver, "SECONDS", 60)
    options = describing.ISSUE | {"related": related, "fields": None}
    options["select_related"] = [] if related else ["agent"]
    feed, counts = declare(Issue, with_previous, **options), []
    for more in (1, 1, 25):
        for _ in range(more):
            new_issue()
        numbering.number_all(feed)
        Issue.objects.update(title=f"{more} more", agent=Agent.objects.create())
        with CaptureQueriesContext(connection) as queries:
            numbering.number_all(feed)
        counts.append(len(queries))
    # The first batch also looks up the tables' types.
    assert counts[1] == counts[2]
    assert Reader(feed).told("title", "labels")[-27:] == [("updated", "25 more", ["bug"])] * 27


def liked(issue, change):
    return Change(change, {"id": issue.pk, "shares": [it.share for it in issue.liked]})


@pytest.mark.parametrize("in_transaction", [False, True])
def test_a_prefetch_object_works_wherever_a_record_is_described(declare, in_transaction):
    first, comments = new_issue(), Comment.objects.annotate(share=F("likes") + 1)
    lookups = [Prefetch("comments", comments, to_attr="liked"), "liked__author"]
    options = {"prefetch_related": lookups, "in_transaction": in_transaction, "exact": True}
    reader = Reader(declare(Issue, liked, **options))
    first.save()
    assert reader.told("shares") == [("created", [1]), ("updated", [1])]
    assert not any(repairs.findings(reader.feed.sources[0], lambda count: None))


def test_previous_has_its_own_prefetched_attributes(declare):
    def describe(issue, change, previous):
        return Change(change, {"id": 1, "agents": [previous and previous.who.name, issue.who.name]})

    new_issue()
    options = {"related": ["agent"], "prefetch_related": [Prefetch("agent", to_attr="who")]}
    reader = Reader(declare(Issue, describe, **options)).skip()
    Issue.objects.update(agent=Agent.objects.create(name="b"))
    assert reader.told("agents") == [("updated", ["a", "b"])]


def test_a_prefetch_that_fails_for_one_record_holds_only_that_one(declare):
    fails = {"sqlite": "abs(-9223372036854775807 - likes)", "postgresql": "1 / (1 - likes)"}
    comments = Comment.objects.annotate(share=RawSQL(fails[connection.vendor], []))
    lookups = [Prefetch("comments", comments, to_attr="liked")]
    bad, good = new_issue(), new_issue()
    reader = Reader(declare(Issue, liked, related=["comments"], prefetch_related=lookups)).skip()
    bad.comments.update(likes=1)
    good.comments.update(text="second")
    assert reader.told("id") == [("updated", good.pk)]
    assert held() == [str(bad.pk)]


@pytest.mark.django_db
@pytest.mark.parametrize(
    ("model", "name"),
    [
        (Issue, "labels"),
        (Issue, "comments"),
        (Agent, "issue_set"),
        (Invoice, "tags"),
        (Tag, "invoice_set"),
    ],
)
def test_prefetched_rows_behave_as_djangos_do(model, name):
    new_issue(), new_issue(), Issue.objects.create()
    Invoice.objects.create(customer=Customer.objects.first()).tags.create()

    def use(record):
        rows = getattr(record, name)
        with CaptureQueriesContext(connection) as queries:
            found = [[*rows.all()], rows.count(), rows.exists(), len(rows.all()), rows.all()[:1]]
            found += [list(rows.filter(pk__gt=0)), isinstance(rows.all(), QuerySet)]
        return found, len(queries)

    prefetch(ours := list(model.objects.order_by("pk")), [name])
    theirs = list(model.objects.order_by("pk").prefetch_related(name))
    assert list(map(use, ours)) == list(map(use, theirs))
    assert use(ours[0])[0][1] == 1
