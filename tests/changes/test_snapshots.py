"""At the first `has_more: false`, a snapshot's reader holds the tables, or has had a 410."""

import json
from datetime import timedelta

import pytest
from django.db import DatabaseError, connection, transaction
from django.test import RequestFactory
from django.test.utils import CaptureQueriesContext
from hypothesis import given, settings
from hypothesis import strategies as st

from changes import install
from changes.feeds import Change
from changes.guard import untracked
from changes.log import numbering, pruning
from changes.models import Epoch, Event, Head, Snapshot, SnapshotEntry
from changes.utils.sql import run
from feedsite.web.errors import REQUEST_ID
from tests.changes.reading import verify
from tests.shop.models import Ticket

SCOPES = {"scopes": ["group"], "snapshot": True}


def describe(ticket, change):
    if ticket.status == "broken":
        raise ValueError
    if ticket.status == "none":
        return None
    audience = ticket.status if ticket.status in ("private", "test") else "public"
    data = {"hours": ticket.hours, "group": ticket.text}
    return Change(f"ticket.{change}", data, scopes={"group": [ticket.text]}, audience=audience)


def ask(feed, **params):
    response = feed.as_view()(RequestFactory().get("/", params, **{REQUEST_ID: ""}))
    if hasattr(response, "render"):
        response.render()
    return response.status_code, json.loads(response.content)


class Copy:
    def __init__(self, feed, **params):
        self.feed, self.params, self.cursor, self.records = feed, params, "snapshot", {}
        self.resyncs = 0

    def turn_page(self):
        """Whether there is more."""
        status, page = ask(self.feed, cursor=self.cursor, **self.params)
        if status == 410:
            assert "cursor=snapshot" in page["resync"]
            self.cursor, self.records, self.resyncs = "snapshot", {}, self.resyncs + 1
            return True
        assert status == 200, page
        for event in page["events"]:
            assert event["record"]["type"] == "shop.ticket"
            if event["change"] == "deleted":
                self.records.pop(event["record"]["id"], None)
            else:
                self.records[event["record"]["id"]] = event["data"]
        self.cursor = page["next_cursor"]
        assert len(self.cursor) <= 96
        return page["has_more"]

    def catch_up(self):
        while self.turn_page():
            pass
        return self.records


def tables(key="pk", group=None, **params):
    tickets = Ticket.objects.filter(status="open", **({"text": group} if group else {}))
    return {str(getattr(t, key)): {"hours": t.hours, "group": t.text} for t in tickets}


ROWS = st.lists(st.integers(1, 6), min_size=1, max_size=3)
VALUES = st.fixed_dictionaries(
    {},
    optional={
        "text": st.sampled_from("ab"),
        "hours": st.integers(0, 3),
        "status": st.sampled_from(["open", "open", "open", "none", "private", "test"]),
    },
)
STEPS = st.one_of(
    st.tuples(st.sampled_from(["save", "update", "delete", "raw_delete", "rekey"]), ROWS, VALUES),
    st.tuples(st.sampled_from(["page", "page", "page", "prune"]), ROWS, st.just({})),
)


def write(verb, rows, values):
    chosen = Ticket.objects.filter(pk__in=rows)
    if verb == "save":
        for pk in rows:
            Ticket.objects.update_or_create(
                pk=pk, defaults=values, create_defaults={"code": pk, "text": "a"} | values
            )
    elif verb == "update":
        chosen.update(**{"hours": 9} | values)
    elif verb == "rekey":
        for ticket in chosen:
            chosen.filter(pk=ticket.pk).update(code=f"{ticket.pk}-{len(ticket.code)}", **values)
    elif verb == "delete":
        chosen.delete()
    else:
        chosen._raw_delete("default")


@pytest.mark.parametrize("key", ["pk", "code"])
def test_a_snapshot_equals_the_tables_through_writes_and_pruning(declare, key):
    Ticket.objects.bulk_create(Ticket(pk=n, code=n, text="ab"[n % 2]) for n in range(1, 6))
    feed = declare(Ticket, describe, key=key, exact=True, retention=timedelta(days=1), **SCOPES)

    @settings(max_examples=40)
    @given(st.lists(STEPS, min_size=5, max_size=25), st.integers(1, 4))
    def check(steps, limit):
        with transaction.atomic():
            copies = [Copy(feed, limit=limit, **scope) for scope in ({}, {"group": "a"})]
            for verb, rows, values in steps:
                if verb == "prune":
                    feed.retention = timedelta(microseconds=1)
                    list(pruning.prune(feed))
                    feed.retention = timedelta(days=1)
                elif verb != "page":
                    write(verb, rows, values)
                for copy in copies if verb == "page" else ():
                    assert copy.turn_page() or copy.records == tables(key, **copy.params)
            for copy in [*copies, Copy(feed, limit=limit), Copy(feed, group="b")]:
                assert copy.catch_up() == tables(key, **copy.params)
            assert (
                SnapshotEntry.objects.count()
                == Ticket.objects.filter(status__in=["open", "test"]).count()
            )
            assert Epoch.objects.count() == 1
            transaction.set_rollback(True)

    check()


def test_a_snapshot_outlives_retention_and_costs_its_live_records_not_their_history(declare):
    feed = declare(Ticket, describe, **SCOPES)
    Ticket.objects.bulk_create(Ticket(code=n, text="a" if n else "b") for n in range(50))
    for hours in range(10):
        Ticket.objects.update(hours=hours)
    numbering.number_all(feed)
    with CaptureQueriesContext(connection) as queries:
        status, page = ask(feed, cursor="snapshot", group="b", limit=1)
    assert (status, len(page["events"]), page["has_more"], len(queries)) == (200, 1, False, 1)
    feed.retention = timedelta(microseconds=1)
    list(pruning.prune(feed))
    assert Event.objects.count() < 50
    assert Copy(feed).catch_up() == tables()


@pytest.mark.django_db(transaction=True)
def test_turning_it_on_fills_it_without_events_and_off_drops_it(declare):
    feed = declare(Ticket, describe, scopes=["group"])
    Ticket.objects.bulk_create(
        Ticket(code=n, text="a", status=s) for n, s in enumerate(["open", "open", "private"])
    )
    cursor = ask(feed, cursor="now")[1]["next_cursor"]
    assert ask(feed, cursor="snapshot")[1]["message"] == "This feed has no snapshot."

    feed.snapshot = True
    assert ask(feed, cursor="snapshot")[0] == 503
    install.after_migrate("default")
    assert ask(feed, cursor=cursor)[1]["events"] == []
    assert Copy(feed, limit=1).catch_up() == Copy(feed, group="a").catch_up() == tables()
    assert verify() == []

    # As a worker with the code from before would.
    feed.snapshot = False
    Ticket.objects.update(hours=1)
    with pytest.raises(DatabaseError, match="another declaration"):
        numbering.number(feed)
    install.after_migrate("default")
    assert len(ask(feed, cursor=cursor)[1]["events"]) == 2
    assert (Head.objects.get(feed=feed.name).snapshot, SnapshotEntry.objects.count()) == (
        Snapshot.OFF,
        0,
    )


@pytest.mark.django_db(transaction=True)
def test_a_record_that_could_never_be_described_joins_when_it_can(declare):
    broken, _ = Ticket.objects.bulk_create(Ticket(code=s, status=s) for s in ("broken", "open"))
    (copy := Copy(declare(Ticket, describe, **SCOPES))).catch_up()
    assert (len(copy.records), len(verify())) == (1, 1)
    Ticket.objects.filter(pk=broken.pk).update(status="open")
    assert (copy.catch_up(), len(copy.records), copy.resyncs) == (tables(), 2, 0)


@pytest.mark.django_db(transaction=True)
def test_verify_feed_finds_what_a_snapshot_has_too_many_or_too_few_of(declare):
    feed = declare(Ticket, describe, **SCOPES)
    gone, hidden = Ticket.objects.bulk_create(Ticket(code=n) for n in range(2))
    numbering.number_all(feed)
    with untracked():
        run("DELETE FROM shop_ticket WHERE id = %s", [gone.pk])
        Ticket.objects.update(status="none")
        [new] = Ticket.objects.bulk_create([Ticket(code="new")])
    assert [line.split()[2] for line in verify()] == [str(it.pk) for it in (hidden, new, gone)]
    assert verify("--repair") == []


def test_a_copy_stays_right_though_the_function_describes_only_creations(declare):
    feed = declare(
        Ticket, lambda t, change: describe(t, change) if change == "created" else None, **SCOPES
    )
    ticket = Ticket.objects.create(code="1", text="a")
    copies = [Copy(feed), Copy(feed, group="a")]
    for values in ({"seat": "unseen"}, {"hours": 2}, {"text": "b"}, None):
        Ticket.objects.update(**values) if values else ticket.delete()
        assert all(copy.catch_up() == tables(**copy.params) for copy in copies)
    assert [event["change"] for event in ask(feed)[1]["events"]] == [
        "created",
        "updated",
        "updated",
        "deleted",
    ]


def test_a_record_that_turns_private_is_deleted_with_nothing_of_its_new_state(declare):
    feed = declare(Ticket, describe, **SCOPES)
    Ticket.objects.create(code="1", text="a", hours=1)
    Ticket.objects.update(status="private", hours=2)
    told = [(event["change"], event["data"]["hours"]) for event in ask(feed)[1]["events"]]
    assert told == [("created", 1), ("deleted", 1)]


def test_a_snapshots_cursor_with_a_changed_character_never_gives_a_page(declare):
    feed = declare(Ticket, describe, **SCOPES)
    Ticket.objects.bulk_create(Ticket(code=n) for n in range(3))
    numbering.number_all(feed)
    cursor = ask(feed, cursor="snapshot", limit=1)[1]["next_cursor"]
    for n, old in enumerate(cursor):
        changed = cursor[:n] + ("B" if old == "A" else "A") + cursor[n + 1 :]
        assert ask(feed, cursor=changed)[0] == 400


def test_swapped_keys_lose_no_record_though_their_data_is_the_same(declare):
    def only_created(ticket, change):
        return describe(ticket, change) if change != "updated" else None

    feed = declare(Ticket, only_created, key="code", related=["team"], **SCOPES)
    Ticket.objects.bulk_create(Ticket(code=code, text="a") for code in "xy")
    (copy := Copy(feed)).catch_up()
    for old, new in ("xt", "yx", "ty"):
        Ticket.objects.filter(code=old).update(code=new)
    assert copy.catch_up() == Copy(feed, group="a").catch_up() == tables("code")


def test_an_event_for_scopes_alone_is_refused_where_descriptions_are_kept(declare):
    declare(
        Ticket,
        lambda ticket, change: Change(change, scoped_only=True),
        in_transaction=True,
        **SCOPES,
    )
    with pytest.raises(ValueError, match="needs append_only"):
        Ticket.objects.create()
