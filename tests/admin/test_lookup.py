"""The cursor lookup counts what a client gets, from whatever text the operator has."""

import pytest

from changes.feeds import Change
from changes.log import cursors, status
from notes import moderation
from notes.api import including
from notes.models import Report
from tests.admin.forms import look_up
from tests.changes.conftest import declare, publish  # noqa: F401
from tests.factories import CustomerFactory
from tests.shop.models import Customer
from tests.support.api import get, ok, read_all, sqlite_only

pytestmark = pytest.mark.django_db


def test_the_distance_is_what_the_client_goes_on_to_read(admin_client, alice, bob, monkeypatch):
    scopes = [{}, {"topic": "Zone Files"}, {"actor_id": bob.id}, {"actor_id": alice.id}]
    starts = [scope | {"since": read_all(**scope)[1]} for scope in scopes]
    notes = [alice.post(topic="Zone Files" if n % 2 else "dns") for n in range(6)]
    for note in notes:
        bob.report(note)
    moderation.erase(Report.objects.values_list("pk", flat=True)[:4])
    alice.withdraw(notes[-1])
    monkeypatch.setattr("changes.admin.cursor_lookup.MAX_LIMIT", 4)
    monkeypatch.setattr(including, "PAGE_BYTES", 3000)
    counts = []
    for params in (it | more for it in starts for more in ({"limit": 2}, {"include": "record"})):
        counts.append(len(read_all(**params)[0]))
        said = look_up(
            admin_client, "/changes?" + "&".join(map("{0[0]}={0[1]}".format, params.items()))
        )
        assert f"200, with {len(ok(get('/changes', **params))['items'])} event" in said
        assert f"Good, {counts[-1]} events behind" in said
    assert counts == [13, 17, 7, 9, 6, 11, 13, 17]

    monkeypatch.setattr(status, "MOST_COUNTED", 8)
    said = look_up(admin_client, f"/changes?since={starts[0]['since']}&limit=1")
    assert "Good, 9 events or more behind" in said


def test_a_snapshot_is_counted_with_the_events_after_it(admin_client, declare):  # noqa: F811
    CustomerFactory.create_batch(5)
    feed = declare(Customer, lambda it, change: Change(change, {"id": it.pk}), snapshot=True)
    view = feed.view(feed=feed)
    query = view.query_of("cursor=snapshot&limit=2")
    cursor = view.cursor_text(query, view.read(query).cursor)
    CustomerFactory()
    assert "reading a snapshot, with 4 events to go" in look_up(admin_client, cursor)


@sqlite_only
def test_a_url_without_a_cursor_is_never_called_good(admin_client, alice):
    cursor = read_all(topic="dns")[1]
    alice.post(topic="dns")
    for query, hint in [
        ("topic=dns", "1 event to read"),
        ("since=now", "starts at the head"),
        (f"topic=dnssince={cursor}", "An & seems to be missing"),
        (f"topic=dns since={cursor}", "An & seems to be missing"),
        (f"topic=dns?since={cursor}", "An & seems to be missing"),
        (f"thread=xsince={cursor}", "404 not_found"),
    ]:
        said = look_up(admin_client, f"https://node.example/changes?{query}")
        assert ("This URL has no cursor" in said, hint in said, "Good" in said) == (
            True,
            True,
            False,
        )


PASTED = r"""
/changes?topic=Bob's a/changes&since=CURSOR
/changes?since=CURSOR&topic=Bob's a/changes
topic=Bob's a/changes&since=CURSOR
?since=CURSOR&topic=Bob's a/changes
since=CURSOR
"next_cursor": "CURSOR",
{"items":[{"url":"https://node.example/notes/x"}],"next_cursor":"CURSOR"}
Last-Event-ID: CURSOR
"next_url": "https:\/\/node.example\/changes?SCOPE\u0026since=CURSOR",
::1 - - [02/Jan/2027:04:56:57 +0000] "GET /changes?since=CURSOR&SCOPE HTTP/1.1" 200 9 "-" "curl/8"
level=info path=/changes?since=CURSOR&SCOPE status=200
curl -s "node.example/changes?since=CURSOR&topic=Bob's a/changes" | jq .items
curl localhost:8000/changes\?SCOPE\&since\=CURSOR -H 'Accept: */*'
It is stuck (see https://node.example/changes?SCOPE&since=CURSOR).
<https://node.example/changes?SCOPE&since=CURSOR#top>
"""


@sqlite_only
def test_a_cursor_is_understood_in_what_an_operator_has(admin_client, alice):
    topic = "Bob's a/changes"
    cursor = read_all(topic=topic)[1]
    alice.post(topic=topic), alice.post(topic=topic), alice.post(), read_all()
    for line in PASTED.strip().splitlines():
        text = line.replace("SCOPE", "topic=Bob%27s+a%2Fchanges").replace("CURSOR", cursor)
        assert "Good, 2 events behind" in look_up(admin_client, text), line
    other = read_all("/v1/changes")[1]
    for text, said in [
        (f"v1/changes?cursor={other}", "Good, and caught up"),
        (f"limit=5&cursor={other}", "Feed directory"),
        (f"?since={cursor}", "400 cursor_scope_mismatch"),
        (f"sinse={cursor}&limit=5", "Unknown parameter 'sinse'"),
        (f'/changes?topic={topic}&since="{cursor}"', "400 invalid_cursor"),
        (f"{cursor}==", "400 invalid_cursor"),
        ("limit=5", "does not show which feed"),
        (f"from {cursor} to {other}", "holds 2 cursors"),
        ("http://[/changes?", "No feed of this node"),
        ("/changes?topic=\0", "contains a NUL"),
        (f"/changes?topic={'x' * 9000}&since={cursor}", "over 8,192 characters"),
    ]:
        assert said in look_up(admin_client, text), text


def test_a_scope_that_comes_from_the_login_is_read_from_the_cursor(admin_client, declare):  # noqa: F811
    def describe(customer, change):
        return Change(change, {"id": customer.pk}, scopes={"name": [customer.name]})

    feed = declare(Customer, describe, scopes=["name"], scope_for=lambda request: {"name": "a"})
    view = feed.view(feed=feed)
    query = view.query_of("name=a")
    cursor = view.cursor_text(query, view.read(query).cursor)
    CustomerFactory(name="a"), CustomerFactory(name="b")
    assert "Good, 1 event behind" in look_up(admin_client, f"?cursor={cursor}&limit=5")


def test_a_cursor_from_elsewhere_shows_its_own_feed_and_scope(admin_client, alice):
    alice.post(topic="dns")
    scoped, whole, other = read_all(topic="dns")[1], read_all()[1], read_all("/v1/changes")[1]
    for url, said in [
        (f"/changes?topic=tls&since={scoped}", "Scope topic=tls Cursor's scope topic=dns"),
        (f"/changes?since={scoped}", "Scope The whole feed Cursor's scope topic=dns"),
        (f"/changes?topic=dns&since={whole}", "Cursor's scope The whole feed"),
        (f"/changes?since={other}", "Cursor's feed directory Cursor's scope The whole feed"),
        (f"/v1/changes?cursor={scoped}", "Cursor's feed notes Cursor's scope topic=dns"),
        (f"/changes?since={cursors.encode(cursors.decode(whole)[0], '.f00')}", "feed None that"),
    ]:
        assert said in look_up(admin_client, url), url
    assert "Cursor's" not in look_up(admin_client, f"/changes?topic=dns&since={scoped}")


def test_a_scope_is_named_although_its_newest_record_is_gone(admin_client, publish):  # noqa: F811
    feed = publish(Customer, "name", scopes={"name": "name"})
    view = feed.view(feed=feed)
    CustomerFactory.create_batch(2, name="a")[1].delete()
    for text, said in [("name=a", "name=a"), ("name=a&name=b", "Several scopes")]:
        query = view.query_of(text)
        cursor = view.cursor_text(query, view.read(query).cursor)
        assert f"Cursor's scope {said}" in look_up(admin_client, f"?name=c&cursor={cursor}")
