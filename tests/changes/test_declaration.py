from datetime import timedelta

import pytest
from django.core.exceptions import ImproperlyConfigured
from rest_framework.permissions import AllowAny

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
    ],
)
def test_a_bad_declaration_is_refused(name, options, cause):
    with pytest.raises(ImproperlyConfigured, match=cause):
        Feed(name, permission_classes=[AllowAny], **options)


@pytest.mark.parametrize(
    ("scopes", "cause"), [({"client": [1]}, "no scope"), ({"customer": "12"}, "takes a list")]
)
def test_scopes_that_would_lose_an_event_are_refused(scopes, cause):
    with pytest.raises(ImproperlyConfigured, match=cause):
        orders.scope_keys(Change("order.created", scopes=scopes))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"fields": "memo"}, "must be a list"),
        ({"fields": ["nothing"]}, "no field named 'nothing'"),
        ({"fields": ["tags"]}, "List it in related"),
        ({"related": ["lines__quantity"]}, "'quantity' in related="),
        ({"related": ["lines"], "append_only": True}, "cannot be append_only"),
    ],
)
def test_bad_options_are_refused(options, cause):
    with pytest.raises(ImproperlyConfigured, match=cause):
        orders.track(Invoice, **options)(lambda invoice, change: None)
    assert len(orders.sources) == 1
