import io
import json
import re
from contextlib import suppress

from django.core.management import CommandError, call_command

from changes.log import reading
from changes.models import Epoch
from tests.shop.feeds import orders


def read(cursor=None, limit=500, customer=None):
    key = orders.scope_key("customer", customer.pk) if customer else None
    return reading.read(orders, cursor, scope_key=key, limit=limit)


def payloads(page):
    return [json.loads(payload) for _, payload in page.events]


def ids(page):
    return [event["data"]["id"] for event in payloads(page)]


def history():
    return [(event["event_type"], event["data"]["id"]) for event in payloads(read())]


class Reader:
    """Keeps a cursor, and a copy of the records by the `id` in each event's data."""

    def __init__(self, feed=orders, **scope):
        self.feed, self.cursor, self.copy, self.seen = feed, None, {}, []
        self.key = feed.scope_key(*scope.popitem()) if scope else None

    def news(self):
        """Pairs of change and data since the last call."""
        found, more = [], True
        while more:
            page = reading.read(self.feed, self.cursor, scope_key=self.key, limit=500)
            assert page.expiry is None, Epoch.objects.latest().reason
            self.cursor, more = page.cursor, page.has_more
            found += [(e["event_type"].rpartition(".")[2], e["data"]) for e in payloads(page)]
        for change, data in found:
            if change == "deleted":
                self.copy.pop(data["id"], None)
            else:
                self.copy[data["id"]] = data
        self.seen += found
        return found

    def told(self, *fields):
        return [(change, *map(data.get, fields)) for change, data in self.news()]

    def skip(self):
        self.news()
        return self


def verify(*arguments):
    """What verify_feed finds."""
    with suppress(CommandError):
        call_command("verify_feed", *arguments, stdout=(out := io.StringIO()))
    lines = out.getvalue().splitlines()
    return [line for line in lines if not re.search("agree|meanwhile|: Its function", line)]
