"""A scope that comes from the login. test_own_models.py has it under a real server."""

import json

import pytest
from django.contrib.auth.models import User
from django.db import OperationalError
from django.utils.functional import SimpleLazyObject
from rest_framework.exceptions import NotFound
from rest_framework.test import APIRequestFactory

from changes.feeds import Change
from changes.views import FeedView
from feedsite.web.errors import REQUEST_ID
from tests.shop.feeds import orders
from tests.shop.models import Issue


def describe(issue, change):
    return Change(change, {"id": issue.title}, scopes={"customer": [issue.customer], "all": [1]})


@pytest.fixture
def ask(declare):
    """Asks as a reader for whom scope_for gives, or raises, `scope`."""

    def scope_for(request):
        if isinstance(scope := request.META["scope"], Exception):
            raise scope
        return scope

    def ask(scope, query=""):
        request = APIRequestFactory().get(f"/?{query}", scope=scope, **{REQUEST_ID: "req"})
        response = feed.as_view()(request)
        response = response.render() if hasattr(response, "render") else response
        is_json = response["Content-Type"] == "application/json"
        response.body = json.loads(response.content) if is_json else {}
        response.ids = [event["data"]["id"] for event in response.body.get("events", ())]
        return response

    Issue.objects.bulk_create([Issue(customer=5, title="mine"), Issue(customer=6, title="theirs")])
    feed = declare(Issue, describe, scopes=["customer", "all"], snapshot=True, scope_for=scope_for)
    return ask


MINE = {"customer": 5}


@pytest.mark.parametrize("query", ["", "customer=5", "cursor=snapshot", "wait=1"])
def test_a_reader_gets_its_own_scope_with_no_parameter(ask, query):
    assert ask(MINE, query).ids == ["mine"]


def test_a_model_instance_stands_for_its_primary_key(ask):
    user = SimpleLazyObject(lambda: User(pk=5, username="6"))
    assert ask({"customer": user}).ids == ["mine"]
    by_instance, by_key = (Change("created", scopes={"customer": [it]}) for it in (user, 5))
    assert orders.scope_keys(by_instance) == orders.scope_keys(by_key)


def test_a_stream_has_only_the_readers_scope(ask):
    text = ask(MINE, "stream=sse").content.decode()
    assert ("mine" in text, "theirs" in text) == (True, False)


@pytest.mark.parametrize("more", ["", "&cursor=snapshot", "&stream=sse", "&wait=1"])
@pytest.mark.parametrize("query", ["customer=6", "all=1", "customer=05"])
def test_any_other_scope_is_forbidden(ask, query, more):
    response = ask(MINE, query + more)
    assert (response.status_code, response.body["code"]) == (403, "forbidden")


def test_a_reader_who_may_choose_gets_everything_or_any_scope(ask):
    assert (ask(None).ids, ask(None, "customer=6").ids) == (["mine", "theirs"], ["theirs"])


def test_a_cursor_is_good_for_its_own_scope_alone(ask):
    mine, whole = (ask(scope).body["next_cursor"] for scope in (MINE, None))
    Issue.objects.update(views=1)
    assert ask(MINE, f"cursor={mine}").ids == ask(None, f"customer=5&cursor={mine}").ids == ["mine"]
    for scope, cursor in [({"customer": 6}, mine), (None, mine), (MINE, whole)]:
        assert ask(scope, f"cursor={cursor}").body["code"] == "cursor_scope_mismatch"


@pytest.mark.parametrize(
    "scope",
    [
        *({}, False, 5, {"customer": None}, {"customer": [5, [6]]}, {"client": 5}),
        *(
            {"customer": 5, "all": 1},
            {"customer": User(username="5")},
            AttributeError("no profile"),
        ),
    ],
    ids=repr,
)
def test_a_function_that_raises_or_names_no_one_scope_refuses_the_request(ask, scope):
    response = ask(scope)
    assert (response.status_code in (401, 403), response.ids) == (True, [])


def test_its_own_answer_and_an_outage_are_passed_on(ask):
    assert ask(NotFound()).status_code == 404
    assert ask(OperationalError("down")).status_code == 503


def test_no_cache_may_keep_a_page_whatever_the_view_says(ask, monkeypatch):
    monkeypatch.setattr(FeedView, "cache_control", "public, max-age=10")
    assert {ask(scope)["Cache-Control"] for scope in (MINE, None)} == {"no-store"}
