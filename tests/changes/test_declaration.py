from datetime import timedelta

import pytest
from django.contrib.auth.models import AnonymousUser, User
from django.core.exceptions import ImproperlyConfigured
from django.db.models import Prefetch
from rest_framework.permissions import AllowAny

from changes.checks import check_scopes
from changes.feeds import Change, Feed
from tests.shop.feeds import orders
from tests.shop.models import Invoice


def test_a_feed_must_name_its_permissions():
    with pytest.raises(TypeError, match="permission_classes"):
        Feed("open")
    with pytest.raises(ImproperlyConfigured, match="AllowAny"):
        Feed("open", permission_classes=[])


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("orders", {}, "Two feeds"),
        ("My Feed", {}, "lower-case"),
        ("other", {"scopes": ["limit"]}, "is a parameter"),
        ("other", {"retention": timedelta(0)}, "positive"),
        ("other", {"retention": 30}, "timedelta"),
        ("other", {"scopes": "customer"}, "a list"),
        ("other", {"scope_for": lambda request: None}, "needs scopes"),
        ("other", {"scopes": ["customer"], "scope_for": {"customer": 5}}, "must be a function"),
    ],
)
def test_a_bad_declaration_is_refused(name, options, cause):
    with pytest.raises(ImproperlyConfigured, match=cause):
        Feed(name, permission_classes=[AllowAny], **options)


@pytest.mark.parametrize(
    ("scopes", "cause"),
    [
        ({"client": [1]}, "Choose from: customer."),
        ({"customer": "12"}, "takes a list"),
        ({"customer": [AnonymousUser()]}, "of type AnonymousUser"),
        ({"customer": [User(username="1")]}, "of type User"),
        ({"customer": [(1,)]}, "of type tuple"),
    ],
)
def test_scopes_that_would_lose_an_event_are_refused(scopes, cause):
    with pytest.raises(ImproperlyConfigured, match=cause):
        orders.scope_keys(Change("order.created", scopes=scopes))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"fields": "memo"}, "must be a list"),
        ({"fields": ["nothing"]}, "shop.Invoice. Choose from: customer, id, memo."),
        ({"fields": ["tags"]}, "belongs in related"),
        ({"fields": ["customer__name"], "related": ["lines"]}, "to related, which has: lines."),
        ({"fields": ["lines__count"], "related": ["lines"]}, "id, invoice, product, quantity."),
        ({"fields": ["line__quantity"], "related": ["lines"]}, "from: customer, lines, tags."),
        ({"related": ["lines__quantity"]}, "shop.Line. Choose from: invoice, product."),
        ({"related": ["customer__comment_set__about"]}, "Choose from: author, kind."),
        ({"select_related": ["lines"]}, "to one row of shop.Invoice. Choose from: customer."),
        ({"select_related": ["customer_id"]}, "Choose from: customer."),
        ({"prefetch_related": ["lines__products"]}, "Choose from: invoice, product."),
        ({"prefetch_related": [Prefetch("tag")]}, "Choose from: customer, lines, tags."),
        ({"prefetch_related": "lines"}, "must be a list"),
        ({"key": "number"}, "'number' in key='number' is not a field"),
        ({"related": ["lines"], "append_only": True}, "cannot be append_only"),
    ],
)
def test_bad_options_are_refused(options, cause):
    with pytest.raises(ImproperlyConfigured, match=cause):
        orders.track(Invoice, **options)(lambda invoice, change: None)
    assert len(orders.sources) == 1


def test_a_misspelt_scope_fails_the_system_checks(declare):
    def describe(invoice, change):
        data = dict({"id": 1}, scopes={"read": 1})
        return Change(change, data, scopes={"customer": [1], "client": [2]})

    def scope_for(request):
        return None if request.user.is_staff else {"custmer": request.user.pk}

    assert check_scopes() == []
    feed = declare(Invoice, describe, scopes=["customer", "team"], scope_for=scope_for)
    assert [error.msg for error in check_scopes()] == [
        f"The feed {feed.name!r} declares no scope {name!r}. Choose from: customer, team."
        for name in ("client", "custmer")
    ]
