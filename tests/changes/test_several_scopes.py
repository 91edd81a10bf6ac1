"""A reader with several values of one scope. test_own_models.py has waits and streams."""

import json
from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rest_framework.permissions import BasePermission
from rest_framework.test import APIRequestFactory

from changes.feeds import Change
from changes.models import Event, ScopeEntry
from changes.testing import events
from feedsite.web.errors import REQUEST_ID
from tests.shop.models import Customer, Invoice, Issue, Tag


def get(feed, query="", own=None, **options):
    request = APIRequestFactory().get(f"/?{query}", own=own, **{REQUEST_ID: "req"})
    response = feed.as_view(**options)(request)
    response = response.render() if hasattr(response, "render") else response
    return json.loads(response.content) | {"status": response.status_code}


def told(page):
    return [(it["change"], it["data"]["title"]) for it in page["events"]]


@pytest.fixture
def feed(publish):
    for customer in (1, 2, 3):
        Issue.objects.create(customer=customer, title=f"of {customer}")
    scopes = {"customer": "customer", "title": "title"}
    return publish(Issue, "title", scopes=scopes, scope_for=lambda request: request.META["own"])


@pytest.mark.parametrize("start", ["", "cursor=snapshot"])
def test_a_repeated_parameter_or_a_list_gives_each_scopes_records(feed, start):
    both = [("created", "of 1"), ("created", "of 3")]
    assert sorted(told(get(feed, f"customer=3&customer=1&customer=3&{start}"))) == both
    for own in (
        [1, 3],
        {3, 1, None},
        Issue.objects.exclude(customer=2).values_list("customer", flat=True),
    ):
        assert sorted(told(get(feed, start, {"customer": own}))) == both
    assert len(events(feed, customer=[1, 3])) == 2


def test_an_empty_list_gives_an_empty_feed(feed):
    for query in ("", "cursor=snapshot"):
        page = get(feed, query, {"customer": []})
        assert (page["events"], page["has_more"]) == ([], False)
    assert get(feed, "customer=1", {"customer": []})["status"] == 403
    assert events(feed, customer=[]) == []


def test_a_reader_may_narrow_its_list_and_not_widen_it(feed):
    own = {"customer": [1, 2]}
    assert told(get(feed, "customer=2", own)) == [("created", "of 2")]
    for query in ("customer=3", "customer=3&customer=1", "customer=1&customer=3", "title=1"):
        assert get(feed, query, own)["status"] == 403


def test_a_hundred_values_are_the_most(feed):
    def ask(count):
        query = "&".join(f"customer={it}" for it in range(count))
        return get(feed, query)["status"], get(feed, "", {"customer": [*range(count)]})["status"]

    assert (ask(100), ask(101)[0], ask(101)[1] in (401, 403)) == ((200, 200), 400, True)
    assert get(feed, "customer=1&customer=2&title=a")["status"] == 400


def test_a_record_that_moves_between_them_is_never_deleted(feed):
    cursors = {
        it: get(feed, f"{it}&cursor=now")["next_cursor"]
        for it in ("customer=1&customer=2", "customer=1&customer=3")
    }
    Issue.objects.filter(customer=1).update(customer=2)
    assert [told(get(feed, f"{it}&cursor={cursor}")) for it, cursor in cursors.items()] == [
        [("updated", "of 1")],
        [("deleted", "of 1")],
    ]


def test_a_record_that_leaves_one_with_no_event_stays_for_the_other(declare):
    def describe(issue, change):
        scopes = {"n": [issue.customer, issue.views]}
        return None if change == "updated" else Change(change, {"id": issue.pk}, scopes=scopes)

    feed = declare(Issue, describe, scopes=["n"])
    Issue.objects.create(customer=1, views=2)
    Issue.objects.update(customer=3)
    types = [[it["event_type"] for it in events(feed, n=n)] for n in ([1, 2], [1, 3])]
    assert types == [["created"], ["created", "deleted"]]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ([1, 2], [1, 3]),
        ([1], [1, 2]),
        ([1, 2], [1]),
        ([1], [2]),
        ([], [1]),
        ([1], []),
        ([1, 2], None),
    ],
)
def test_a_cursor_expires_when_the_set_changes(feed, before, after):
    cursor = get(feed, "", {"customer": before})["next_cursor"]
    assert get(feed, f"cursor={cursor}", {"customer": before[::-1]})["status"] == 200
    own = None if after is None else {"customer": after}
    answer = get(feed, f"cursor={cursor}", own)
    assert (answer["status"], answer["code"]) == (410, "cursor_expired")
    assert get(feed, f"cursor={answer['next_cursor']}", own)["events"] == []


def test_a_check_that_reads_one_value_of_the_parameter_is_asked_about_each(feed):
    class OnlyFirst(BasePermission):
        def has_permission(self, request, view):
            return request.query_params.get("customer") == "1"

    def ask(query):
        return get(feed, query, permission_classes=[OnlyFirst])["status"]

    assert (ask("customer=1"), ask("customer=2&customer=1") in (401, 403)) == (200, True)
    feed.scope_for = lambda it: None if it.query_params["customer"] == "1" else {"customer": 9}
    assert get(feed, "customer=2&customer=1")["status"] == 403


def test_an_entry_with_no_event_ends_no_page(feed):
    key, first = (
        feed.scope_key("customer", 1),
        Event.objects.filter(feed=feed.name).earliest("position"),
    )
    ScopeEntry.objects.bulk_create(
        ScopeEntry(key=key, position=first.position - n) for n in (1, 2, 3)
    )
    assert get(feed, "customer=1&customer=2&limit=2")["has_more"]


def test_a_page_is_one_statement(feed, django_assert_num_queries):
    get(feed)
    with django_assert_num_queries(1):
        assert len(get(feed, "customer=1&customer=2")["events"]) == 2


def test_any_moves_leave_a_copy_equal_with_each_event_once(publish):
    feed = publish(Invoice, "memo", scopes={"tag": "tags__name"}, retention=timedelta(days=1))
    customer, tags = Customer.objects.create(), [Tag.objects.create(name=it) for it in "abcd"]
    invoices = [Invoice.objects.create(customer=customer) for _ in range(5)]
    move = st.tuples(st.sampled_from(invoices), st.sets(st.sampled_from(range(4))))

    @given(st.lists(move, max_size=8), st.integers(1, 3))
    def check(moves, limit):
        copy, seen, cursor, more = set(), [], "snapshot", True
        while more or moves:
            page = get(feed, f"tag=a&tag=b&tag=c&limit={limit}&cursor={cursor}")
            cursor, more = page["next_cursor"], page["has_more"] or bool(moves)
            for event in page["events"]:
                seen.append(event["id"])
                (copy.discard if event["change"] == "deleted" else copy.add)(event["data"]["id"])
            if moves:
                invoice, chosen = moves.pop()
                invoice.tags.set([tags[it] for it in chosen])
        wanted = Invoice.objects.filter(tags__in=tags[:3]).values_list("pk", flat=True)
        assert (copy, len(seen)) == (set(wanted), len(set(seen)))

    check()
