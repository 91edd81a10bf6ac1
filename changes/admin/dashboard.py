from datetime import timedelta
from typing import Any
from urllib.parse import quote

from django.apps import apps
from django.contrib import admin
from django.http import HttpRequest, HttpResponse
from django.urls import URLPattern, path

from changes.admin.markup import moment
from changes.admin.overview import Verdict, subscriptions_table
from changes.feeds import Feed, registry
from changes.log import audits, liveness, status
from changes.models import Epoch, Event, HeldRecord, Status
from changes.recovery import witness
from changes.utils.times import time_of

EPOCHS_SHOWN, HELD_SHOWN = 5, 3


@admin.register(Status)
class StatusAdmin(admin.ModelAdmin):  # type: ignore[type-arg]
    """Only an entry on the admin's home, which leads to the status page."""

    def get_model_perms(self, request: HttpRequest) -> dict[str, bool]:
        return {"view": request.user.has_perm("changes.view_event")}

    def get_urls(self) -> list[URLPattern]:
        view = self.admin_site.admin_view(self.changelist_view)
        return [path("", view, name="changes_status_changelist")]

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        events: Any = self.admin_site.get_model_admin(Event)
        page: HttpResponse = events.status_view(request)
        return page


def dashboard(request: HttpRequest) -> dict[str, Any]:
    """The context of admin/changes/dashboard.html."""
    may_view = request.user.has_perm("changes.view_event")
    # The feeds come first: that numbers their backlogs, which makes each lag exact.
    panels = [_panel(feed) for feed in registry.values() if may_view]
    verdict, upkeep = Verdict(is_partial=not may_view), _upkeep()
    for panel in panels:
        verdict.add_feed(panel["status"])
    table = subscriptions_table(request, verdict)
    # An app that keeps a copy of its own can add a table, and its word to the verdict.
    apps_with_one: list[Any] = [it for it in apps.get_app_configs() if hasattr(it, "feed_status")]
    tables = [table, *(app.feed_status(request, verdict) for app in apps_with_one)]
    verdict.lacks_upkeep = not upkeep["is_running"] and bool(table or verdict.delays)
    latest = Epoch.objects.order_by("-id")[:EPOCHS_SHOWN]
    return {
        "panels": panels,
        "verdict": verdict if may_view or table else None,
        "tables": list(filter(None, tables)),
        "upkeep": upkeep if may_view else None,
        "epochs": [(it, moment(it.started_at)) for it in latest],
        "most_counted": status.MOST_COUNTED,
    }


def _upkeep() -> dict[str, Any]:
    seen = liveness.last_seen()
    return {
        "seen_at": moment(time_of(seen)) if seen else None,
        "is_running": liveness.is_recent(seen),
        "warning": witness.why_takebacks_may_be_lost(),
    }


def _panel(feed: Feed) -> dict[str, Any]:
    standing, hours = status.feed_status(feed), status.hourly_activity(feed)
    held = HeldRecord.objects.filter(feed=feed.name).order_by("retry_at")
    audit = audits.status_of(feed) if feed.snapshot else None
    peak = max(count for _, count in hours)
    ends = {"Newest event": standing.newest, "Oldest served": standing.oldest}
    return {
        "status": standing,
        "retention_days": feed.retention and f"{feed.retention / timedelta(days=1):g}",
        "held": held[:HELD_SHOWN] if standing.held else (),
        "ends": [(label, it, it and moment(it.recorded)) for label, it in ends.items()],
        "outages": [(it, moment(it.since)) for it in standing.outages],
        "audit": audit,
        "audited_at": audit and audit.ended_at and moment(audit.ended_at),
        "bars": [(quote(at.isoformat()), moment(at), n, 100 * n // (peak or 1)) for at, n in hours],
        "peak": peak,
    }
