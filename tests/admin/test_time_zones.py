"""Every time in the admin is in the project's zone, and says so."""

import re
from datetime import UTC, datetime, timedelta
from html import unescape
from zoneinfo import ZoneInfo

import pytest
from django.contrib import admin
from django.utils import timezone

from changes.models import Epoch, Event, HeldRecord
from changes.recovery import epochs
from changes.subscriptions.models import FailedDelivery, Subscription
from changes.utils.times import microseconds_of
from feedsite.ops import demo
from tests.admin.forms import list_url, listed, look_up, page_url, words
from tests.support.api import read_all

pytestmark = pytest.mark.django_db

# An event's own JSON has a T or a colon before its times.
TIME = re.compile(r"(?<![T:\d])(\d\d?:\d\d)(?::\d\d)?(?![:\d]) ?(\S*)")


@pytest.fixture(autouse=True)
def in_tokyo(settings):
    settings.TIME_ZONE, settings.FORMAT_MODULE_PATH = "Asia/Tokyo", None


def load():
    demo.load()
    read_all(), read_all("/v1/changes")


@pytest.mark.parametrize("use_tz", [True, False])
def test_each_page_has_one_zone_and_names_it(admin_client, settings, use_tz):
    settings.USE_TZ = use_tz
    load()
    now, cursor = datetime.now(ZoneInfo("Asia/Tokyo")), read_all()[1]
    at = microseconds_of(now)
    Subscription.objects.create(id="it", position=0)
    FailedDelivery.objects.create(subscription_id="it", failures=1, since=at, retry_at=at)
    HeldRecord.objects.create(id=5, cause=0, since=at, retry_at=at, timeouts=0)
    epochs.rotate(by="test", reason="drill")
    # The first was stored under the suite's own settings.
    Epoch.objects.update(started_at=timezone.now())
    models = [it for it in admin.site._registry if it._meta.app_label in ("changes", "notes")]
    urls = ["/admin/", f"{list_url(Event)}status/", *map(list_url, models)]
    lists = filter(None, (admin_client.get(list_url(it)).context.get("cl") for it in models))
    urls += [page_url(record) for it in lists for record in it.result_list[:1]]
    pages = {url: words(admin_client.get(url)) for url in urls}
    pages["lookup"] = look_up(admin_client, cursor)
    recent = {f"{now + timedelta(minutes=it):%H:%M}" for it in range(-30, 30)}
    for url, text in pages.items():
        assert "UTC" not in text, url
        for time, zone in TIME.findall(text):
            assert (time in recent, zone[:3]) == (True, "JST"), (url, time, zone)
    assert all(TIME.search(pages[it]) for it in (urls[0], list_url(Event), "lookup"))
    assert "On one day (Asia/Tokyo)" in pages[list_url(Event)]


@pytest.mark.parametrize(
    ("zone", "time", "start", "hours", "label"),
    [
        ("Asia/Tokyo", "2026-03-05", "2026-03-04T15:00", 24, "2026-03-05 JST"),
        ("Asia/Tokyo", "2026-03-05T09:00", "2026-03-05T00:00", 1, "2026-03-05 09:00:00 JST"),
        ("Europe/Berlin", "2026-10-25", "2026-10-24T22:00", 25, "2026-10-25 CEST"),
        ("Europe/Berlin", "2026-10-25T02:00+02:00", "2026-10-25T00:00", 1, "02:00:00 CEST"),
        ("Europe/Berlin", "2026-10-25T02:00+01:00", "2026-10-25T01:00", 1, "02:00:00 CET"),
    ],
)
def test_a_day_or_an_hour_is_the_zones_own(admin_client, settings, zone, time, start, hours, label):
    settings.TIME_ZONE = zone
    load()
    first = microseconds_of(datetime.fromisoformat(start).replace(tzinfo=UTC))
    end = first + hours * 3600 * 10**6
    for event, position in zip(Event.objects.all(), (first - 1, first, end - 1, end), strict=False):
        Event.objects.filter(pk=event.pk).update(position=position)
    assert [it.position for it in listed(admin_client, Event, time=time)] == [end - 1, first]
    assert f"{label} · Clear" in words(admin_client.get(list_url(Event), {"time": time}))


def test_a_time_that_is_none_is_refused(admin_client):
    for time in ("soon", "9999-12-31", "0001-01-01T00:00"):
        assert "cannot be filtered by time" in words(
            admin_client.get(list_url(Event), {"time": time})
        )


def test_the_charts_bars_lead_to_their_events(admin_client):
    load()
    links = re.findall(r'href="([^"]*feed=notes&amp;time=[^"]*)"', admin_client.get("/admin/").text)
    lists = [admin_client.get(unescape(it)).context["cl"].result_list for it in links[-2:]]
    assert sum(map(len, lists)) == Event.objects.filter(feed="notes").count()
