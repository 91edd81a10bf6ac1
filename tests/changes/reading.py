from changes import pages
from tests.shop.feeds import orders


def read(cursor=None, limit=500, customer=None):
    key = orders.scope_key("customer", customer.pk) if customer else None
    return pages.read(orders, cursor, scope_key=key, limit=limit)


def ids(page):
    return [payload["data"]["id"] for _, payload in page.events]


def history():
    return [(payload["event_type"], payload["data"]["id"]) for _, payload in read().events]
