import time
from pathlib import Path

from django.conf import settings
from rest_framework.permissions import AllowAny

from changes.backends.postgresql import transactions
from changes.client.connections import silence
from changes.client.destinations import postgresql
from changes.feeds import Change, Feed
from changes.log import numbering
from changes.recovery.state import redis
from changes.subscriptions import leases
from changes.utils import sql
from changes.utils.times import SECOND
from shop.models import Order, Report
from tests.soak.own.project.haste import override

override(
    {
        silence: {
            "SILENT_SECONDS": 0.7,
            "RECHECK_SECONDS": 0.3,
            "PROBE_SECONDS": 2,
            "LONGEST_SILENCE_SECONDS": 3,
        },
        leases: {"LEASE": SECOND, "RENEW_SECONDS": 0.3, "LONGEST_BACKOFF": SECOND},
        numbering: {"CLAIM": SECOND},
        postgresql: {"LOST_SECONDS": 1},
        redis: {"REST_SECONDS": 0.3},
        sql: {"IDLE_SECONDS": 2},
        transactions: {"IDLE_SECONDS": 2},
    }
)
silence.CLIENT_DEFAULTS["connect_timeout"] = 2

orders = Feed("orders", snapshot=True, permission_classes=[AllowAny])
orders.track(Order)(lambda order, change: Change(change, {"total": order.total}))
orders.mirror("copy", "postgresql://postgres@127.0.0.1/postgres?table=orders")


@orders.subscribe("report", start="snapshot")
def report(events):
    with Path(settings.SOAK["received"]).open("a") as file:
        file.write("".join(f"{event['event_type']} {event['id']}\n" for event in events))
    for event in events:
        if event["event_type"] == "feed.resync":
            Report.objects.all().delete()
        elif event["change"] == "deleted":
            Report.objects.filter(pk=event["record"]["id"]).delete()
        else:
            Report(event["record"]["id"], event["data"]["total"]).save()
    # So that many faults find it holding locks.
    time.sleep(0.05)
