import json

from changes.log import reading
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
