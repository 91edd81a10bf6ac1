from datetime import timedelta

import pytest
from django.contrib import admin
from django.db import connection
from django.db.models import F
from django.test.utils import CaptureQueriesContext
from django.urls import reverse
from django.utils import timezone

from changes.feeds import Change, registry
from changes.log import numbering
from changes.models import Event, HeldRecord, Status
from changes.recovery import epochs
from changes.subscriptions.models import FailedDelivery, Subscription
from changes.webhooks.models import Webhook
from feedsite.ops import demo
from notes.models import Report
from tests.admin.forms import look_up, page_url, words
from tests.factories import StaffFactory
from tests.support import events
from tests.support.api import get, ok, read_all

pytestmark = pytest.mark.django_db

EVENTS = "/admin/changes/event/"
OURS = [model for model in admin.site._registry if model._meta.app_label not in ("auth", "taggit")]
OURS.remove(Status)


@pytest.fixture(autouse=True)
def records(db):
    demo.load()
    read_all(), read_all("/v1/changes")


def browse(client, query=""):
    found, query = [], f"?{query}"
    while query:
        listing = client.get(EVENTS + query).context["cl"]
        found += listing.result_list
        query = listing.older_url
    return found


@pytest.mark.parametrize(
    ("query", "condition"),
    [
        ("", {}),
        ("feed=notes", {"feed": "notes"}),
        ("type=note", {"type": "note"}),
        ("audience=private", {"audience": "private"}),
        ("feed=directory&audience=public&time=hour", {"feed": "directory", "audience": "public"}),
        ("time=2001-01-01", {"pk": 0}),
        ("q=+example.com+", {"subject": "example.com"}),
        ("q=spiffe://Prod.example.com/web", {"subject": "prod.example.com"}),
        ("q=example.com&type=claim.verified", {"type": "claim.verified"}),
    ],
)
def test_filters_page_through_exactly_the_matching_events(
    admin_client, monkeypatch, query, condition
):
    monkeypatch.setattr(admin.site.get_model_admin(Event), "list_per_page", 2)
    assert browse(admin_client, query) == sorted(
        Event.objects.filter(**condition), key=lambda event: (-event.position, event.feed)
    )


def test_events_of_two_feeds_at_one_position_are_both_listed(admin_client, monkeypatch):
    monkeypatch.setattr(admin.site.get_model_admin(Event), "list_per_page", 1)
    Event.objects.filter(type__in=["report", "claim.verified"]).update(position=11)
    assert len(browse(admin_client)) == Event.objects.count()


def test_an_event_is_found_by_its_ids_shown_as_served_and_linked_to_its_record(admin_client):
    event = Event.objects.get(type="report")
    assert (
        browse(admin_client, f"q={event.uid}")
        == browse(admin_client, f"q={event.record_id}")
        == browse(admin_client, f"q={event.position}")
        == browse(admin_client, f"q=https://node.example/reports/{event.record_id}")
        == [event]
    )
    for event in Event.objects.all():
        page = admin_client.get(page_url(event)).text
        assert f"/admin/{event.record_type.replace('.', '/')}/" in page
        assert ("No client sees" in page) == (event.audience == "private")
    note = Event.objects.filter(type="note").first()
    assert f"&quot;sequence&quot;: {note.position}" in admin_client.get(page_url(note)).text


@pytest.mark.parametrize("model", OURS)
def test_every_record_opens_and_none_can_be_edited_added_or_deleted(admin_client, model):
    Webhook.objects.create(id="whk", position=0, attempts=[[0, "note", "HTTP 500", 3]])
    Subscription.objects.create(id="it", position=0)
    FailedDelivery.objects.create(subscription_id="it", failures=1, since=0)
    HeldRecord.objects.create(id=5, cause=0, since=0, retry_at=0, timeouts=0)
    listing = reverse(f"admin:{model._meta.app_label}_{model._meta.model_name}_changelist")
    with CaptureQueriesContext(connection) as queries:
        for query in (
            "",
            "?q=x",
            "?q=%00",
            "?before=x",
            "?before=%00",
            "?before=1",
            "?q=http://[",
            "?q=/%2500",
            f"?before={10**30}",
        ):
            assert admin_client.get(listing + query, follow=True).status_code == 200
    assert not [query for query in queries if "COUNT(*)" in query["sql"]]
    for query in ("?secret__startswith=w", "?id__range=1", "?key_hash__gt=a"):
        assert admin_client.get(listing + query).status_code == 400
    Report.objects.update(outcome="flag")
    url = page_url(model.objects.first())
    assert admin_client.get(url).status_code == 200
    for target in (url, url.replace("/change/", "/delete/"), f"{listing}add/"):
        assert admin_client.post(target, {"post": "yes"}).status_code == 403


def test_an_event_that_no_client_gets_says_so(admin_client, monkeypatch):
    event = Event.objects.get(type="claim.verified")
    assert "Clients of its feed" in admin_client.get(page_url(event)).text
    monkeypatch.setattr(registry["directory"], "retention", timedelta(microseconds=1))
    assert "past the feed's retention" in words(admin_client.get(page_url(event)))
    Event.objects.filter(pk=event.pk).update(audience="test")
    assert "serves no test events" in admin_client.get(page_url(event)).text


def test_times_are_those_of_recording_and_the_oldest_served_is_public(admin_client):
    Event.objects.update(occurred_at=timezone.now() - timedelta(days=4000))
    page = admin_client.get("/admin/")
    assert page.context["panels"][1]["status"].oldest.type == "claim.verified"
    assert str(Event.objects.first().occurred_at.year) + "-" not in words(page)
    assert "recorded 0 minutes ago" in look_up(admin_client, "/changes")


def test_the_lookup_says_what_the_api_answers(admin_client):
    scoped = ok(get("/changes", topic="dns", limit=1))["next_cursor"]
    whole, directory = read_all()[1], read_all("/v1/changes")[1]
    urls = [
        *(f"/changes?{it}since={scoped}" for it in ("topic=DNS&", "topic=dsn&", "", "thread=x&")),
        *(f"/changes?since={whole}&{it}" for it in ("", "limit=1000", "wait=0", "include=record")),
        *(f"/changes?{it}" for it in ("", "since=now", f"cursor={whole}", "thread=x", "since=%ff")),
        *(f"/v1/changes?cursor={it}" for it in (whole, directory, "now", "snapshot")),
    ]
    seen = set()
    for _ in range(2):
        for url in urls:
            body, said = (
                (answer := get(url)).json(),
                look_up(admin_client, f"https://node.example{url}"),
            )
            if answer.status_code == 200:
                assert f"200, with {len(body.get('items') or body.get('events', ()))} event" in said
            else:
                assert f"gets {answer.status_code} {body['code']}. {body['message']}" in said
                assert "Good" not in said
            seen.add(answer.status_code)
        epochs.rotate(by="test", reason="drill")
    assert seen == {200, 400, 404, 410}
    for text in (
        f"curl 'localhost:80/changes?since={whole}'",
        f"changes?since={whole}",
        f"since={whole}",
    ):
        assert "410 cursor_expired" in look_up(admin_client, text)
    assert "No feed of this node is at that path" in look_up(admin_client, f"/notes?since={whole}")


def test_a_bare_cursor_shows_its_scope_its_lag_and_who_ended_its_epoch(admin_client):
    scoped = ok(get("/changes", topic="dns", limit=1))["next_cursor"]
    assert "Scope topic=DNS" in look_up(admin_client, scoped)
    assert "Good, 2 events behind" in look_up(admin_client, scoped)
    assert "Good, 4 events behind" in look_up(
        admin_client, ok(get("/changes", limit=1))["next_cursor"]
    )
    assert "caught up" in look_up(admin_client, f' "{read_all("/v1/changes")[1]}" ')
    assert "400 invalid_cursor" in look_up(admin_client, "junk")
    epochs.rotate(by="another", reason="not this feed", feed="directory")
    ended = epochs.rotate(by="test", reason="drill").started_at
    epochs.rotate(by="later", reason="later")
    assert f"Ended By test, at {ended:%F %T} UTC Reason drill" in look_up(admin_client, scoped)


def test_the_status_page_shows_heads_backlog_and_activity(admin_client, monkeypatch):
    read_all()
    monkeypatch.setattr(numbering, "BATCH", 2)
    Event.objects.filter(type="note").update(position=F("position") - 2 * 3600 * 10**6)
    events.append(
        registry["notes"].sources[0],
        [(id, Change("note", {"id": id}, audience="private")) for id in "xyz"],
    )
    panel = admin_client.get("/admin/").context["panels"][0]
    assert (panel["status"].backlog, panel["status"].oldest.type) == (1, "note")
    assert panel["status"].head == Event.objects.get(record_id="y").position
    assert [count for _, _, count, _ in panel["bars"] if count][0] == 3  # noqa: RUF015


def test_staff_without_permissions_see_no_events(client):
    client.force_login(StaffFactory())
    assert "Feed: notes" not in client.get("/admin/").text
    for path in ("", "status/", "cursor/"):
        assert client.get(EVENTS + path).status_code == 403
