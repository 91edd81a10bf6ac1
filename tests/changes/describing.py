"""Describe functions for the feeds that tests declare."""

from changes.feeds import Change


def ticket(ticket, change, previous=None):
    data = {"id": ticket.pk, "code": ticket.code, "status": ticket.status, "team": ticket.team_id}
    data["was"] = previous and previous.status
    return Change(change, data, scopes={"team": [ticket.team_id]})


def invoice(invoice, change):
    lines = invoice.lines.order_by("pk").values_list("product__name", "quantity")
    data = {
        "id": invoice.pk,
        "customer": invoice.customer_id,
        "memo": invoice.memo,
        "lines": [list(line) for line in lines],
        "tags": sorted(invoice.tags.values_list("name", flat=True)),
    }
    return Change(change, data, scopes={"customer": [invoice.customer_id]})


INVOICE = {"related": ["lines", "tags", "lines__product"], "scopes": ["customer"], "exact": True}


def fields(*names):
    def describe(record, change):
        return Change(change, {"id": str(record.pk)} | {n: getattr(record, n) for n in names})

    return describe
