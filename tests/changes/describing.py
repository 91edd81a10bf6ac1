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


def issue(issue, change):
    comments = [[it.text, it.author and it.author.name] for it in issue.comments.all()]
    data = {
        "id": issue.pk,
        "customer": issue.customer,
        "title": issue.title,
        "agent": issue.agent and issue.agent.name,
        "labels": sorted(label.name for label in issue.labels.all()),
        "comments": sorted(comments, key=str),
    }
    return Change(change, data, scopes={"customer": [issue.customer]})


ISSUE = {
    "related": ["agent", "labels", "comments__author"],
    "fields": ["agent__name", "labels__name", "comments__text"],
    "prefetch_related": ["labels", "comments__author"],
    "scopes": ["customer"],
    "exact": True,
}


def fields(*names):
    def describe(record, change):
        return Change(change, {"id": str(record.pk)} | {n: getattr(record, n) for n in names})

    return describe
