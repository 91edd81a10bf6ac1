"""Context and history. tests/platforms/test_context.py has them under real servers."""

import asyncio
from contextlib import suppress
from datetime import timedelta
from decimal import Decimal
from zoneinfo import ZoneInfo

import pytest
from asgiref.sync import async_to_sync
from django.contrib import admin
from django.contrib.auth.models import AnonymousUser, User
from django.db import IntegrityError, connection, transaction
from django.test import RequestFactory
from django.utils import timezone
from django.utils.functional import SimpleLazyObject
from psycopg import sql as composing

from changes.admin import HistoryMixin
from changes.context import ContextMiddleware, context
from changes.feeds import Change
from changes.log import pruning
from changes.models import Context, Event
from changes.pipeline import fan_out
from changes.testing import events
from changes.utils.sql import run
from tests.changes.reading import verify
from tests.shop.models import Agent, Book, Issue, Kit, Product, Rate, Reading, Recipe, Ticket
from tests.support.api import postgres_only
from tests.support.waiting import in_thread

committing = pytest.mark.django_db(transaction=True)
either_way = pytest.mark.parametrize(
    "commits", [pytest.param(True, marks=committing), False], ids=["autocommit", "atomic"]
)


@pytest.fixture
def feed(publish):
    return publish(Issue, "title", "agent__name", scopes={"customer": "customer"})


def without_transaction(event):
    return {name: it for name, it in event["context"].items() if name != "transaction"}


def contexts(feed, key):
    return list(map(without_transaction, feed.history(Issue, key)))


def run_many(statement, rows):
    with connection.cursor() as cursor:
        cursor.executemany(statement, rows)
        return cursor.rowcount


@either_way
def test_each_kind_of_write_keeps_its_context_and_its_result(feed, commits):
    odd = "it's 100% \\ %s é \0"
    with context(job=odd):
        issue = Issue.objects.create(title="0")
    for number, (write, result) in enumerate(
        [
            (lambda: Issue.objects.update(title="1"), 1),
            (lambda: Issue.objects.bulk_update([Issue(issue.pk, title="2")], ["title"]), 1),
            (lambda: run("/* a */ update shop_issue SET title = '%' RETURNING title"), [("%",)]),
            (lambda: run("WITH a AS (SELECT 1) UPDATE shop_issue SET title = %s", ["4"]), []),
            (lambda: run_many("UPDATE shop_issue SET title = %s", iter([["5"]])), 1),
            (lambda: Issue.objects.all().delete()[0], 1),
        ]
    ):
        with context(job=odd, step=number):
            assert write() == result
    assert contexts(feed, issue.pk) == [{"job": odd}, *({"job": odd, "step": n} for n in range(6))]


@either_way
def test_contexts_nest_and_end(feed, commits):
    user = User.objects.create()
    with context(job="import", user=user):
        with context(job="inner", file=["a"]):
            issue = Issue.objects.create()
        Issue.objects.update(title="1")
        with suppress(IntegrityError), context(job="undone"), transaction.atomic():
            Issue.objects.update(title="2")
            Issue.objects.create(pk=issue.pk)
    with suppress(IntegrityError), transaction.atomic():
        Issue.objects.update(title="undone too")
        Issue.objects.create(pk=issue.pk)
    Issue.objects.update(title="3")
    outer = {"job": "import", "user": user.pk}
    assert contexts(feed, issue.pk) == [outer | {"job": "inner", "file": ["a"]}, outer, {}]


def test_a_context_that_cannot_be_kept_is_refused_before_any_write():
    with (
        pytest.raises(ValueError, match="at most 2048 bytes"),
        context(a="x" * 1500),
        context(b="é" * 300),
    ):
        pass
    with pytest.raises(TypeError), context(a=object()):
        pass


def test_a_bulk_writes_context_is_stored_once_and_no_reader_gets_it(feed):
    with context(job="secret"):
        Issue.objects.bulk_create(Issue() for _ in range(50))
    assert "secret" not in str(events(feed))
    assert Context.objects.count() == 1


def test_a_related_rows_context_reaches_every_record_of_a_fan_out(feed, monkeypatch):
    monkeypatch.setattr(fan_out, "MOST_TOUCHED", 3), monkeypatch.setattr(fan_out, "SLICE", 2)
    agent = Agent.objects.create()
    issues = Issue.objects.bulk_create(Issue(agent=agent) for _ in range(7))
    events(feed)
    with context(job="rename"):
        Agent.objects.update(name="Al")
    with context(job="a reader"):
        assert [contexts(feed, it.pk) for it in issues] == [[{}, {"job": "rename"}]] * 7


def test_a_held_write_keeps_its_context(declare, monkeypatch):
    broken = [True]
    feed = declare(
        Issue, lambda it, change: Change(change, {"id": 1 // (not broken)}), snapshot=True
    )
    with context(job="held"):
        issue = Issue.objects.create()
    assert feed.history(Issue, issue.pk) == []
    broken.clear()
    with context(job="repair"):
        verify("--repair")
    assert contexts(feed, issue.pk) == [{"job": "held"}]


def test_an_event_that_no_write_caused_has_no_context(publish):
    issue = Issue.objects.create()
    with context(job="migrate"):
        feed = publish(Issue, "title")
    assert [it["context"] for it in feed.history(Issue, issue.pk)] == [{}]


def test_history_gives_the_earlier_values_and_no_departure(feed):
    issue = Issue.objects.create(title="a")
    Issue.objects.update(title="b", customer=2, agent=Agent.objects.create(name="Al"))
    Issue.objects.all().delete()
    assert [(it["change"], it["previous"]) for it in feed.history(Issue, str(issue.pk))] == [
        ("created", {}),
        ("updated", {"title": "a", "agent": None}),
        ("deleted", {}),
    ]
    assert feed.history(Issue, issue.pk + 1) == []


@either_way
def test_an_event_for_several_writes_has_only_the_context_that_they_share(publish, commits):
    feed = publish(Book, "name", "author")
    with context(user=1, job="a"):
        book = Book.objects.create(name="1")
    Book.objects.create()
    with context(user=2, job="a"):
        Book.objects.filter(pk=book.pk).update(author="2")
    [event] = feed.history(Book, book.pk)
    assert (event["data"]["author"], without_transaction(event)) == ("2", {"job": "a"})
    with context(user=3):
        book.save()
    assert without_transaction(feed.history(Book, book.pk)[-1]) == {"user": 3}


@either_way
def test_a_childs_creation_is_not_put_down_to_an_earlier_write_to_a_related_row(publish, commits):
    feed = publish(Kit, "base__name")
    with context(user=1):
        base = Recipe.objects.create()
    with context(user=2):
        Kit.objects.create(number=7, base=base)
    assert list(map(without_transaction, feed.history(Kit, 7))) == [{"user": 2}]


def test_history_takes_any_spelling_of_a_key_but_does_not_round_it(publish):
    Reading.objects.create(at=(at := timezone.now()))
    rates, readings = publish(Rate, "percent", snapshot=False), publish(Reading, "state")
    Rate.objects.create(percent="2.50"), Reading.objects.update(state="new")
    keys = ("2.5", Decimal("2.500"), "2.504", "1e99")
    assert [len(rates.history(Rate, it)) for it in keys] == [1, 1, 0, 0]
    elsewhere = at.astimezone(ZoneInfo("Asia/Tokyo"))
    assert readings.history(Reading, elsewhere)[-1]["data"]["state"] == "new"


def newest_rows_on_page(record):
    request = RequestFactory().get("/")
    request.user = User(is_superuser=True)
    page = HistoryMixin(type(record), admin.site).history_view(request, str(record.pk))
    return page.context_data["entries"][0].rows


def test_a_childs_page_has_its_own_events_though_its_parent_is_published(publish):
    publish(Product, "name"), publish(Book, "author")
    book = Book.objects.create(author="Ann")
    assert ("author", "", "Ann") in newest_rows_on_page(book)


def test_a_childs_page_finds_its_parents_events_by_the_parents_key(publish):
    publish(Recipe, "name")
    kit = Kit.objects.create(name="own", number=Recipe.objects.create(name="other").pk)
    assert ("name", "", "own") in newest_rows_on_page(kit)


def test_forget_erases_a_records_contexts_and_leaves_the_others(feed):
    with context(job="shared"):
        gone, kept = Issue.objects.bulk_create([Issue(), Issue()])
    with context(job="its own"):
        Issue.objects.filter(pk=gone.pk).delete()
    feed.forget(Issue, gone.pk)
    assert [(it["context"], it["previous"]) for it in feed.history(Issue, gone.pk)] == [
        ({}, {})
    ] * 2
    assert contexts(feed, kept.pk) == [{"job": "shared"}]
    assert Context.objects.count() == 1


def test_pruning_deletes_contexts(publish):
    feed = publish(Issue, "title", retention=timedelta(microseconds=1))
    with context(job="old"):
        Issue.objects.create()
    events(feed)
    assert Context.objects.exists()
    while Event.objects.filter(feed=feed.name).exists():
        list(pruning.prune(feed))
    assert not Context.objects.exists()


@committing
def test_threads_and_tasks_keep_their_own(feed):
    def write(name):
        for _ in range(10):
            with context(name=name), transaction.atomic():
                Issue.objects.create(title=name)
            Issue.objects.create(title="")

    async def write_async(name):
        for _ in range(10):
            with context(name=name):
                await Issue.objects.acreate(title=name)
            await Issue.objects.acreate(title="")

    async def tasks():
        await asyncio.gather(*map(write_async, "xyz"))

    threads = [in_thread(lambda name=name: (write(name), connection.close())) for name in "abc"]
    async_to_sync(tasks)()
    for thread in threads:
        thread.result(60)
    for issue in Issue.objects.all():
        assert contexts(feed, issue.pk) == [{"name": issue.title} if issue.title else {}]
    assert Issue.objects.count() == 120


def serve(view, user, **headers):
    request = RequestFactory().post("/", headers=headers)

    def respond(request):
        request.user = user
        return view()

    return ContextMiddleware(respond)(request)


def test_the_middleware_takes_only_sound_headers(feed):
    parent = f"00-{'a' * 32}-{'b' * 16}-01"
    issue = serve(Issue.objects.create, AnonymousUser(), x_request_id="r1", traceparent=parent)
    serve(lambda: Issue.objects.update(title="1"), User(5), x_request_id="r" * 999, traceparent="x")
    first, second = contexts(feed, issue.pk)
    common = {"method": "POST", "view": None}
    assert first == common | {"user": None, "request_id": "r1", "traceparent": parent}
    assert (len(second.pop("request_id")), second) == (32, common | {"user": 5})


def test_the_user_is_loaded_only_for_a_watched_table(feed):
    loads = []
    user = SimpleLazyObject(lambda: loads.append(1) or User.objects.create(pk=7))
    serve(Ticket.objects.create, user)
    assert loads == []
    assert contexts(feed, serve(Issue.objects.create, user).pk)[0]["user"] == 7
    broken = SimpleLazyObject(lambda: 1 / 0)
    assert contexts(feed, serve(Issue.objects.create, broken).pk)[0]["user"] is None


@postgres_only
@committing
def test_one_transactions_events_share_its_number(feed):
    with transaction.atomic():
        issue = Issue.objects.create()
        Issue.objects.update(title="1")
    Issue.objects.update(title="2")
    first, second, third = (it["context"]["transaction"] for it in feed.history(Issue, issue.pk))
    assert first == second != third


@postgres_only
@committing
@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ('{"job": "psql"}', {"job": "psql"}),
        ("me", {"text": "me"}),
        ("1" * 9999, {"text": "1" * 2048}),
    ],
    ids=["json", "text", "long"],
)
def test_another_program_sets_a_context_in_sql(feed, text, kept):
    issue = Issue.objects.create()
    run(f"SET LOCAL changes.context = '{text}'; UPDATE shop_issue SET title = '1'")
    Issue.objects.update(title="2")
    assert contexts(feed, issue.pk) == [{}, kept, {}]


@postgres_only
@committing
def test_functions_blocks_and_composed_statements_keep_it_too(feed):
    issue, update = Issue.objects.create(), "UPDATE shop_issue SET title = title || 'x'"
    run(f"CREATE FUNCTION pg_temp.touch() RETURNS int LANGUAGE sql AS $$ {update} RETURNING 7 $$")
    with context(job="raw"):
        assert run("SELECT pg_temp.touch()") == [(7,)]
        run(f"DO $$ BEGIN {update}; END $$")
        run(composing.SQL(update))
        run("VACUUM shop_issue")
        assert len(list(Issue.objects.iterator())) == 1
        run(f"DO $$ BEGIN {update}; COMMIT; END $$")
    assert contexts(feed, issue.pk) == [{}, *[{"job": "raw"}] * 3, {}]


@committing
def test_a_rollback_ends_no_open_read(feed):
    Issue.objects.bulk_create(Issue() for _ in range(30))
    connection.close()
    with context(job="loop"):
        for issue in Issue.objects.iterator(chunk_size=5):
            with transaction.atomic():
                Issue.objects.filter(pk=issue.pk).update(title="1")
                transaction.set_rollback(not Issue.objects.filter(title="").count() % 29)
    assert contexts(feed, issue.pk) == [{}]


def test_execute_wrappers_see_the_statement_as_it_was_given(feed):
    seen = []
    with connection.execute_wrapper(lambda run, *it: seen.append(it[0]) or run(*it)), context(a=1):
        Issue.objects.update(title="1")
    assert [it.split()[0] for it in seen] == ["UPDATE"]


def test_it_decorates_plain_and_async_functions(feed):
    @context(job="b")
    async def create():
        return await Issue.objects.acreate()

    plain, awaited = context(job="a")(Issue.objects.create)(), async_to_sync(create)()
    assert contexts(feed, plain.pk) + contexts(feed, awaited.pk) == [{"job": "a"}, {"job": "b"}]


def test_it_refuses_to_decorate_a_generator():
    def rows():
        yield

    async def async_rows():
        yield

    for function in (rows, async_rows):
        with pytest.raises(TypeError, match="inside it"):
            context(job="a")(function)


def test_one_context_object_serves_nested_and_overlapping_blocks(feed):
    job = context(job="a")

    async def overlap():
        with job:
            await asyncio.sleep(0)

    async def both():
        await asyncio.gather(overlap(), overlap())

    with job:
        with job:
            async_to_sync(both)()
        inside = Issue.objects.create()
    after = Issue.objects.create()
    assert contexts(feed, inside.pk) + contexts(feed, after.pk) == [{"job": "a"}, {}]


def test_a_block_that_outlives_its_request_does_not_bring_that_context_back(feed):
    def rows():
        with context(job="export"):
            yield

    serve((body := rows()).__next__, User(7))
    body.close()
    assert contexts(feed, Issue.objects.create().pk) == [{}]


def test_raw_sql_in_capitals_has_the_user(feed):
    issue = Issue.objects.create()
    serve(lambda: run("UPDATE SHOP_ISSUE SET title = 'a'"), SimpleLazyObject(lambda: User(7)))
    assert contexts(feed, issue.pk)[-1]["user"] == 7


def test_a_user_whose_loading_writes_is_loaded_once(feed):
    user = SimpleLazyObject(lambda: Issue.objects.create() and User(7))
    assert (serve(lambda: user.pk, user), Issue.objects.count()) == (7, 1)


@postgres_only
def test_no_statement_gets_an_earlier_context_of_its_transaction(feed):
    with context(user="ann"):
        issue = Issue.objects.create()
    with context(user="bob"):
        run("SET LOCAL lock_timeout = 0; UPDATE shop_issue SET title = '1'")
    assert contexts(feed, issue.pk) == [{"user": "ann"}, {"user": "bob"}]
