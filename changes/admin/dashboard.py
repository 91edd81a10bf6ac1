from datetime import timedelta
from typing import Any

from django.apps import apps
from django.http import HttpRequest

from changes.feeds import Feed, registry
from changes.log import audits, liveness, status
from changes.models import Epoch, HeldRecord
from changes.recovery import witness
from changes.utils.times import time_of

EPOCHS_SHOWN, HELD_SHOWN = 5, 3


def dashboard(request: HttpRequest) -> dict[str, Any]:
    """The context of admin/changes/dashboard.html."""
    user = request.user
    return {
        "panels": [
            _panel(feed) for feed in registry.values() if user.has_perm("changes.view_event")
        ],
        # HTML from optional apps, such as changes.webhooks.
        "sections": [
            app.status_section(request)
            for app in apps.get_app_configs()
            if hasattr(app, "status_section")
        ],
        "upkeep": _upkeep() if user.has_perm("changes.view_event") else None,
        "epochs": Epoch.objects.order_by("-id")[:EPOCHS_SHOWN],
        "most_counted": status.MOST_COUNTED,
    }


def _upkeep() -> dict[str, Any]:
    seen = liveness.last_seen()
    return {
        "seen_at": time_of(seen) if seen else None,
        "is_running": liveness.is_recent(seen),
        "warning": witness.why_takebacks_may_be_lost(),
    }


def _panel(feed: Feed) -> dict[str, Any]:
    standing, hours = status.feed_status(feed), status.hourly_activity(feed)
    return {
        "status": standing,
        "retention_days": feed.retention and f"{feed.retention / timedelta(days=1):g}",
        "held": HeldRecord.objects.filter(feed=feed.name).order_by("retry_at")[:HELD_SHOWN],
        "audit": audits.status_of(feed) if feed.snapshot else None,
        "hours": hours,
        "peak": max(count for _, count in hours),
    }
