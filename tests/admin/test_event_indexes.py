"""The event browser on a log that is long enough for a wrong plan to show."""

import pytest
from django.contrib import admin
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from changes.models import BLOCK_BITS, Event
from changes.utils.sql import run
from tests.admin.test_events import EVENTS, browse

pytestmark = pytest.mark.django_db


def uid(n):
    return f"evt_{n // 50:09}{n:017}"


@pytest.fixture(autouse=True)
def log(db):
    same = {"feed": "notes", "audience": "public", "occurred_at": timezone.now()}
    Event.objects.bulk_create(
        Event(
            uid=uid(n),
            # Eight to a block, the first of them on its edge.
            position=n << BLOCK_BITS - 3,
            type="early" if n <= 40 else "late",
            record_id=n,
            subject=f"s{n}" * (n % 2),
            **same,
        )
        for n in range(1, 3000)
    )
    if connection.vendor == "postgresql":
        run("ANALYZE changes_event")


@pytest.mark.parametrize("size", [1, 3, 8])
def test_a_type_is_paged_across_blocks(admin_client, monkeypatch, size):
    monkeypatch.setattr(admin.site.get_model_admin(Event), "list_per_page", size)
    assert [it.uid for it in browse(admin_client, "type=early")] == [*map(uid, range(40, 0, -1))]


@pytest.mark.parametrize(
    ("query", "column", "index"),
    [
        (f"q={uid(7)}", '"uid" BETWEEN', "event_uid"),
        ("q=s7", '"subject" = \'s7', "event_subject"),
        ("subject=s7", '"subject" = \'s7', "event_subject"),
        ("record=7", '"record_id" =', "event_record"),
        ("type=early", '"type" =', "event_kind"),
        (f"type=early&before={20 << BLOCK_BITS - 3}", '"type" =', "event_kind"),
    ],
)
def test_each_search_uses_its_index(admin_client, query, column, index):
    with CaptureQueriesContext(connection) as queries:
        assert admin_client.get(f"{EVENTS}?{query}").context["cl"].result_list
    searches = [it["sql"] for it in queries if f'"changes_event".{column}' in it["sql"]]
    # Any plan will do for a feed that has no events.
    searches = [it for it in searches if '"feed" =' not in it or "'notes'" in it]
    plans = [str(run(f"{connection.ops.explain_prefix} {it}")) for it in searches]
    assert plans
    assert [plan for plan in plans if index not in plan] == []
