import io
import re
import time
import uuid
from dataclasses import replace
from datetime import UTC, datetime

import pytest
from django.apps import apps
from django.core.management import CommandError, call_command
from django.db import connection, transaction
from django.test.utils import CaptureQueriesContext

from changes.backends import backend
from changes.errors import Refusal
from changes.feeds import Change
from changes.guard import untracked
from changes.log import cursors, driver, erasure, numbering, reading, repairs
from changes.log.baseline import baseline
from changes.models import Epoch, Event, TakeBack
from changes.recovery import takebacks
from changes.recovery.journal import Entry
from changes.utils.sql import run
from tests.changes import describing
from tests.changes.holding import held, later
from tests.changes.reading import payloads, verify
from tests.shop.models import Book, Product, Seat, Team, Ticket
from tests.support.waiting import in_thread

SECRET = "someone@example.com"
pytestmark = pytest.mark.django_db(transaction=True)


def describe(ticket, change):
    if ticket.status == "bad":
        raise ValueError(ticket.text)
    if ticket.status == "hidden" and change != "deleted":
        return None
    told = {"data": {"id": ticket.pk, "text": ticket.text}, "subject": {"email": ticket.text}}
    audience = "private" if ticket.status == "private" else "public"
    return Change(f"ticket.{change}", **told, scopes={"team": [ticket.team_id]}, audience=audience)


def tables_with_the_text():
    models = apps.get_app_config("changes").get_models()
    return [it.__name__ for it in models if SECRET in str(list(it.objects.values_list()))]


def events(feed, cursor=None, **scope):
    key = feed.scope_key(*scope.popitem()) if scope else None
    return payloads(reading.read(feed, cursor, scope_key=key, limit=500))


@pytest.fixture
def ticket(db):
    return Ticket.objects.create(code="a", text=SECRET, team=Team.objects.create())


@pytest.mark.parametrize("key", ["pk", "code"])
@pytest.mark.parametrize("snapshot", [False, True])
def test_a_deleted_records_events_keep_their_places_without_its_text(
    declare, ticket, snapshot, key
):
    Ticket.objects.create(code="b", text="kept")
    feed, id = declare(Ticket, describe, scopes=["team"], snapshot=snapshot, key=key), ticket.pk
    Ticket.objects.filter(pk=id).update(team=None)
    cursor, before = reading.read(feed, None, limit=1).cursor, events(feed)
    Ticket.objects.filter(pk=id).delete()
    assert tables_with_the_text() == ["Event", "OutboxRow", "Description"]

    name = getattr(ticket, key)
    assert feed.forget(Ticket, name) == 4
    assert tables_with_the_text() == []
    *after, deletion = events(feed)
    assert [it["id"] for it in after] == [it["id"] for it in before]
    assert after[1] == before[1]
    marks = {"data": {}, "subject": {}, "erased": True}
    marks |= {"record": {"type": "shop.ticket", "id": str(name)}}
    marks |= {"change": "deleted"} if snapshot else {}
    assert [after[0], after[2]] == [before[0] | marks, before[2] | marks]
    assert deletion == deletion | marks
    assert len(events(feed, cursor)) == 3
    assert [it["erased"] for it in events(feed, team=ticket.team_id)] == [True, True]
    assert (feed.forget(Ticket, name), Epoch.objects.count(), verify()) == (0, 1, [])


@pytest.mark.parametrize("status", ["hidden", "private"])
@pytest.mark.parametrize("snapshot", [False, True])
def test_a_hidden_record_stays_forgotten_until_it_is_written(declare, ticket, snapshot, status):
    feed = declare(Ticket, describe, scopes=["team"], snapshot=snapshot, exact=True)
    Ticket.objects.update(status=status)
    feed.forget(Ticket, ticket.pk)
    repairs.repair(feed.sources[0])
    list(baseline(feed.sources[0]))
    assert (tables_with_the_text(), verify()) == ([], [])
    Ticket.objects.update(status="open", text="new")
    assert events(feed)[-1]["data"]["text"] == "new"


def test_readers_who_hold_a_hidden_record_still_get_its_deletion(declare, ticket):
    feed = declare(Ticket, describe, scopes=["team"])
    Ticket.objects.update(status="hidden")
    feed.forget(Ticket, ticket.pk)
    Ticket.objects.all().delete()
    last = events(feed, team=ticket.team_id)[-1]
    assert (last["event_type"], last["record"]["id"]) == ("ticket.deleted", str(ticket.pk))
    assert tables_with_the_text() == []


@pytest.mark.parametrize("key", ["pk", "code"])
def test_a_record_that_readers_may_see_is_refused(declare, ticket, key):
    feed = declare(Ticket, describe, scopes=["team"], snapshot=True, key=key)
    name = getattr(ticket, key)
    before = events(feed)
    with pytest.raises(Refusal, match="can still see"):
        feed.forget(Ticket, name)
    with transaction.atomic(), untracked():
        Ticket.objects.update(status="bad")
    with pytest.raises(Refusal, match="raised ValueError"):
        feed.forget(Ticket, name)
    with transaction.atomic(), untracked():
        run("DELETE FROM shop_ticket")
    with pytest.raises(Refusal, match="snapshot still has"):
        feed.forget(Ticket, name)
    assert (events(feed), TakeBack.objects.count()) == (before, 0)


@pytest.mark.parametrize("key", ["pk", "code"])
def test_held_writes_end_first_and_their_error_goes_too(declare, key):
    feed = declare(Ticket, describe, scopes=["team"], key=key)
    ticket = Ticket.objects.create(code="a", text=SECRET, status="bad")
    numbering.number_all(feed)
    name = getattr(ticket, key)
    ticket.delete()
    with pytest.raises(Refusal, match="writes that are held"):
        feed.forget(Ticket, name)
    later(feed, 61), later(feed)
    assert (held(), tables_with_the_text()) == ([], ["Epoch"])
    feed.forget(Ticket, name)
    assert tables_with_the_text() == []
    assert Epoch.objects.latest().reason.endswith("could not be described: ValueError")


def test_it_joins_the_transaction_that_deletes_the_record(declare, ticket):
    feed = declare(Ticket, describe, scopes=["team"])
    for is_rolled_back in (True, False):
        with transaction.atomic():
            Ticket.objects.all().delete()
            feed.forget(Ticket, ticket.pk)
            transaction.set_rollback(is_rolled_back)
        assert bool(tables_with_the_text()) == is_rolled_back


def test_a_batch_that_began_earlier_does_not_store_the_text_again(declare, ticket, monkeypatch):
    feed = declare(Ticket, describe, scopes=["team"], related=["team"])
    Ticket.objects.update(status="private")
    numbering.number_all(feed)
    append, meanwhile = backend.log.append, [lambda: feed.forget(Ticket, ticket.pk)]
    monkeypatch.setattr(erasure, "_number_backlog", lambda *arguments: None)

    def forget_then_append(*arguments):
        if meanwhile:
            in_thread(meanwhile.pop()).result()
        return append(*arguments)

    monkeypatch.setattr(backend.log, "append", forget_then_append)
    Team.objects.update(id=ticket.team_id)
    numbering.number(feed)
    assert tables_with_the_text() == []


def test_events_are_found_by_an_index(declare, ticket):
    feed = declare(Ticket, describe, scopes=["team"])
    Ticket.objects.bulk_create(Ticket(code=str(number)) for number in range(1500))
    Ticket.objects.filter(pk=ticket.pk).delete()
    numbering.number_all(feed)
    run("ANALYZE changes_event")
    with CaptureQueriesContext(connection) as queries:
        feed.forget(Ticket, ticket.pk)
    explain = "EXPLAIN QUERY PLAN" if connection.vendor == "sqlite" else "EXPLAIN"
    reads = [it["sql"] for it in queries if re.match('SELECT.*"changes_event"', it["sql"])]
    assert reads
    assert all("event_record" in str(run(f"{explain} {query}")) for query in reads)


def forget(*arguments):
    call_command("forget", *map(str, arguments), stdout=(out := io.StringIO()))
    return out.getvalue()


def test_the_command_says_what_it_did_and_names_a_mistake(declare):
    feed, other = (declare(Team, lambda team, change: Change(change)) for _ in range(2))
    Team.objects.create(id=(id := uuid.uuid4())).delete()
    numbering.number_all(other)
    assert forget(feed.name, "shop.Team", id.hex.upper()).splitlines() == [
        f"{feed.name}: erased 2 of the 2 events of shop.team '{id}'.",
        f"These feeds have events of it too: {other.name}.",
    ]
    assert "found no event" in forget(feed.name, "shop.team", uuid.uuid4())
    with pytest.raises(Refusal, match="clears it"):
        feed.forget(Team, None)
    for arguments, cause in [
        (("none", "shop.Team", id), "Choose from: "),
        ((feed.name, "shop.Ticket", 1), "It tracks: shop.team."),
        ((feed.name, "Team", 1), "It tracks: shop.team."),
        ((feed.name, "shop.team", "x"), "no key of shop.team"),
    ]:
        with pytest.raises(CommandError, match=cause):
            forget(*arguments)


def test_a_composite_key_is_a_tuple(declare):
    feed = declare(Seat, lambda seat, change: Change(change, {"text": seat.state}), snapshot=True)
    Seat.objects.create(row="a", number=1, state=SECRET)
    with pytest.raises(Refusal, match="can still see"):
        feed.forget(Seat, ("a", 1))
    Seat.objects.all().delete()
    assert (feed.forget(Seat, ("a", 1)), tables_with_the_text()) == (2, [])
    with pytest.raises(Refusal, match="cannot be looked up"):
        declare(Seat, describing.fields(), append_only=True).forget(Seat, ("a", 1))


def lose_the_forgetting(feed, key, model=Ticket):
    """Rolls back to now, as a restore would. Returns what the state folder would remember."""
    with transaction.atomic():
        model.objects.all().delete()
        feed.forget(model, key)
        lost = list(map(Entry.of, TakeBack.objects.all()))
        transaction.set_rollback(True)
    # SQLite's clock counts milliseconds, and no restore is that quick.
    time.sleep(0.002)
    return lost


@pytest.mark.parametrize("is_pending", [False, True])
def test_a_record_that_a_restore_brings_back_is_not_served_until_it_changes(declare, is_pending):
    feed = declare(Ticket, describe, scopes=["team"], snapshot=True)
    ticket = Ticket.objects.create(code="a", text=SECRET)
    if not is_pending:
        numbering.number_all(feed)
    lost = lose_the_forgetting(feed, ticket.pk)
    with transaction.atomic():
        takebacks.carry_over(lost)
    repairs.repair(feed.sources[0])
    assert (events(feed, cursors.SNAPSHOT), tables_with_the_text()) == ([], [])
    [problem] = verify()
    assert "a restore has brought it back" in problem
    ticket.save()
    assert [it["data"]["text"] for it in events(feed, cursors.SNAPSHOT)] == [SECRET]
    assert verify() == []


@pytest.mark.parametrize("snapshot", [False, True])
@pytest.mark.parametrize("status", ["private", "open"], ids=["hidden", "restored"])
def test_no_related_row_or_new_function_brings_its_text_back(
    declare, ticket, monkeypatch, status, snapshot
):
    def changing(ticket, change):
        return replace(told := describe(ticket, change), data=told.data | extra)

    extra, other = {}, Ticket.objects.create(pk=0, code="b", team=ticket.team)
    feed = declare(Ticket, changing, scopes=["team"], related=["team"], snapshot=snapshot)
    Ticket.objects.filter(pk=ticket.pk).update(status=status)
    if status == "private":
        feed.forget(Ticket, ticket.pk)
    else:
        with transaction.atomic():
            takebacks.carry_over(lose_the_forgetting(feed, ticket.pk))
    extra["more"] = 1
    # The first batch ends after the other ticket, and leaves a request for this one.
    monkeypatch.setattr(driver, "SECONDS", -1)
    Team.objects.update(id=ticket.team_id)
    repairs.repair(feed.sources[0])
    numbering.number_all(feed)
    assert (events(feed)[-1]["data"]["id"], tables_with_the_text()) == (other.pk, [])


def test_a_hidden_record_that_becomes_visible_without_a_write_is_published(declare, ticket):
    is_hidden = [True]
    feed = declare(Ticket, lambda it, change: None if is_hidden else Change(change, {"id": it.pk}))
    feed.forget(Ticket, ticket.pk)
    is_hidden.clear()
    repairs.repair(feed.sources[0])
    assert [event["data"] for event in events(feed)] == [{"id": ticket.pk}]


def test_a_restored_write_to_its_parents_table_is_dropped_too(declare):
    feed = declare(Book, describing.fields("name"), fields=["name"], snapshot=True)
    book = Book.objects.create()
    numbering.number_all(feed)
    Product.objects.update(name=SECRET)
    with transaction.atomic():
        takebacks.carry_over(lose_the_forgetting(feed, book.pk, Book))
    assert (tables_with_the_text(), events(feed, cursors.SNAPSHOT)) == ([], [])


def backdated(ticket, change):
    return replace(describe(ticket, change), occurred_at=datetime(2020, 1, 1, tzinfo=UTC))


@pytest.mark.parametrize(
    ("function", "is_pending"), [(describe, False), (describe, True), (backdated, False)]
)
def test_a_record_that_took_its_key_after_the_restore_is_left_alone(declare, function, is_pending):
    feed = declare(Ticket, function, scopes=["team"], snapshot=True)
    Ticket.objects.create(pk=5, code="a", text=SECRET).delete()
    numbering.number_all(feed)
    lost = lose_the_forgetting(feed, 5)
    Ticket.objects.create(pk=5, code="a", text="new")
    if not is_pending:
        numbering.number_all(feed)
    with transaction.atomic():
        takebacks.carry_over(lost)
    assert [it["data"]["text"] for it in events(feed, cursors.SNAPSHOT)] == ["new"]
    assert (Event.objects.count(), tables_with_the_text()) == (3, [])
