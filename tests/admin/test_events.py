import pytest
from django.contrib import admin
from django.db import connection
from django.db.models import F
from django.test.utils import CaptureQueriesContext
from django.urls import reverse

from changes.admin.markup import admin_url
from changes.feeds import Change, registry
from changes.models import Event
from changes.recovery import epochs
from changes.webhooks.models import Webhook
from feedsite.ops import demo
from tests.factories import StaffFactory
from tests.support import events
from tests.support.api import get, ok, read_all

pytestmark = pytest.mark.django_db

EVENTS = "/admin/changes/event/"
OURS = [model for model in admin.site._registry if model._meta.app_label != "auth"]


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
        == [event]
    )
    for event in Event.objects.all():
        page = admin_client.get(admin_url(event)).text
        assert f"/admin/{event.record_type.replace('.', '/')}/" in page
        assert ("No client sees" in page) == (event.audience == "private")
    note = Event.objects.filter(type="note").first()
    assert f"&quot;sequence&quot;: {note.position}" in admin_client.get(admin_url(note)).text


@pytest.mark.parametrize("model", OURS)
def test_every_record_opens_and_none_can_be_edited_added_or_deleted(admin_client, model):
    Webhook.objects.create(id="whk", position=0, attempts=[[0, "note", "HTTP 500", 3]])
    listing = reverse(f"admin:{model._meta.app_label}_{model._meta.model_name}_changelist")
    with CaptureQueriesContext(connection) as queries:
        for query in ("", "?q=x", "?q=%00", "?before=x", "?before=%00", "?time=x"):
            assert admin_client.get(listing + query, follow=True).status_code == 200
    assert not [query for query in queries if "COUNT(" in query["sql"]]
    url = admin_url(model.objects.first())
    assert admin_client.get(url).status_code == 200
    for target in (url, url.replace("/change/", "/delete/"), f"{listing}add/"):
        assert admin_client.post(target, {"post": "yes"}).status_code == 403


def test_a_pasted_cursor_shows_where_it_stands(admin_client):
    def standing(text):
        return admin_client.get(f"{EVENTS}cursor/", {"cursor": text}).text

    scoped = ok(get("/changes", topic="dns", limit=1))["next_url"]
    assert "Good, 2 events behind" in standing(scoped)
    assert "Good, 4 events behind" in standing(ok(get("/changes", limit=1))["next_cursor"])
    assert "caught up" in standing(f' "{read_all("/v1/changes")[1]}" ')
    assert "400 invalid_cursor" in standing("junk")
    epochs.rotate(by="test", reason="drill")
    assert "410 cursor_expired. This cursor belongs to another epoch" in standing(scoped)


def test_the_status_page_shows_heads_backlog_and_activity(admin_client):
    Event.objects.filter(type="note").update(position=F("position") - 2 * 3600 * 10**6)
    events.append(
        registry["notes"].sources[0], [("x", Change("note", {"id": "x"}, audience="private"))]
    )
    panel = admin_client.get("/admin/").context["panels"][0]
    assert (panel["status"].backlog, panel["status"].oldest.type) == (1, "note")
    assert panel["status"].head == read_all()[0][-1]["sequence"]
    assert [count for _, count in panel["hours"] if count][0] == 3  # noqa: RUF015


def test_staff_without_permissions_see_no_events(client):
    client.force_login(StaffFactory())
    assert "Feed: notes" not in client.get("/admin/").text
    for path in ("", "status/", "cursor/"):
        assert client.get(EVENTS + path).status_code == 403
