"""The engine's metrics. They are read from the database, so every process gives the same."""

import logging
from collections.abc import Iterator

from django.apps import apps
from django.db import Error, connection
from django.http import HttpResponse
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest, registry
from prometheus_client.core import GaugeMetricFamily

from changes import feeds
from changes.errors import RetryLater
from changes.log import liveness, reading
from changes.log.status import backlog_of, held_in, repairs_of
from changes.models import Epoch
from changes.subscriptions import check_results, failed_deliveries
from changes.subscriptions.lag import lags_of
from changes.subscriptions.status import every as every_subscription
from changes.utils.times import SECOND

logger = logging.getLogger(__name__)

OF_FEEDS = (
    ("feedsite_head_seconds", "The head, as a time."),
    ("feedsite_backlog", "Writes not yet numbered."),
    ("feedsite_held_records", "Not describable."),
    ("feedsite_repairs", "Repairs not yet ended."),
)
OF_SUBSCRIPTIONS = (
    ("feedsite_subscription_lag_events", "Events to deliver."),
    ("feedsite_subscription_lag_seconds", "The age of the oldest of those."),
    ("feedsite_subscription_resync", "1 if a resync is coming."),
    ("feedsite_subscription_last_error_seconds", "When it last failed, or 0."),
    ("feedsite_subscription_retry_seconds", "When its retry is due, or 0."),
)
OF_FAILED = (("feedsite_subscription_failed_deliveries", "Events that are set aside."),)
OF_UNATTENDED = (
    ("feedsite_subscription_unattended_seconds", "How long nothing has run the work that it has."),
)
OF_CHECKS = (
    ("feedsite_mirror_checked_seconds", "When its last check ended."),
    ("feedsite_mirror_differences", "Records that its last check left wrong."),
)
# Those of subscriptions, for webhooks alone.
OF_WEBHOOKS = (
    ("feedsite_webhook_lag_events", "Events to send."),
    ("feedsite_webhook_lag_seconds", "The age of the oldest that the receiver lacks."),
    ("feedsite_webhook_resync", "1 if an order to resync is coming."),
    ("feedsite_webhook_last_error_seconds", "When it last failed, or 0."),
    ("feedsite_webhook_retry_seconds", "When its retry is due, or 0."),
)
OF_ALL = (
    ("feedsite_epoch_start_seconds", "When the epoch began."),
    ("feedsite_upkeep_seen_seconds", "When an upkeep last said that it is alive, or 0."),
)


class Collector(registry.Collector):
    def __init__(self, *, may_fail: bool = False) -> None:
        """By default a database error is only logged, so that other collectors are still served."""
        self.may_fail = may_fail

    def describe(self) -> list[GaugeMetricFamily]:
        """Without this, registering the collector would query the database."""
        of_subscriptions = (*OF_SUBSCRIPTIONS, *OF_FAILED, *OF_UNATTENDED, *OF_CHECKS, *OF_WEBHOOKS)
        return _families((*OF_FEEDS, *OF_ALL, *of_subscriptions))

    def collect(self) -> list[GaugeMetricFamily]:
        was_connected = connection.connection is not None
        try:
            return [*_of_feeds(), *_of_subscriptions()]
        except (Error, RetryLater) as error:
            if self.may_fail:
                raise
            logger.error("The feeds' metrics cannot be read: %s", error)
            return []
        finally:
            # prometheus-client's own server calls this outside any request of Django's.
            if not was_connected:
                connection.close_if_unusable_or_obsolete()


def respond(*others: registry.Collector) -> HttpResponse:
    collected = CollectorRegistry()
    for collector in (*others, Collector(may_fail=True)):
        collected.register(collector)
    return HttpResponse(generate_latest(collected), content_type=CONTENT_TYPE_LATEST)


def _of_feeds() -> Iterator[GaugeMetricFamily]:
    families = _families(OF_FEEDS, "feed")
    for name, feed in feeds.registry.items():
        head = reading.peek(feed).head / SECOND
        values = (head, backlog_of(feed), held_in(feed), len(repairs_of(feed)))
        _add(families, [name], *values)
    yield from families
    times = (Epoch.objects.latest().started_at.timestamp(), liveness.last_seen() / SECOND)
    yield from _add(_families(OF_ALL), [], *times)


def _of_subscriptions() -> Iterator[GaugeMetricFamily]:
    of_all = _families(OF_SUBSCRIPTIONS, "subscription", "kind", "feed", "state")
    of_webhooks = _families(OF_WEBHOOKS, "webhook", "feed", "state")
    failed, counts = (
        _families(OF_FAILED, "subscription", "kind", "feed"),
        failed_deliveries.counts(),
    )
    unattended = _families(OF_UNATTENDED, "subscription", "kind", "feed")
    checked, rows = _families(OF_CHECKS, "subscription", "feed"), every_subscription()
    checks = check_results.of_all(rows)
    for lag in lags_of(rows):
        row = lag.row
        times = (row.last_error_at / SECOND, row.next_retry / SECOND)
        values = (lag.events, lag.seconds, bool(lag.resync_because), *times)
        _add(of_all, [row.pk, row.kind, row.feed, row.state], *values)
        _add(unattended, [row.pk, row.kind, row.feed], lag.unattended_seconds)
        if (check := checks.get(row.pk)) and check.last:
            _add(checked, [row.pk, row.feed], check.ended_at / SECOND, check.wrong)
        if row.has_failed_deliveries:
            _add(failed, [row.pk, row.kind, row.feed], counts.get(row.pk, 0))
        if row.kind == "webhook":
            _add(of_webhooks, [row.pk, row.feed, row.state], *values)
    yield from of_all
    yield from (*failed, *unattended, *checked)
    yield from of_webhooks if apps.is_installed("changes.webhooks") else ()


def _families(meanings: tuple[tuple[str, str], ...], *labels: str) -> list[GaugeMetricFamily]:
    return [GaugeMetricFamily(name, meaning, labels=labels) for name, meaning in meanings]


def _add(
    families: list[GaugeMetricFamily], labels: list[str], *values: float
) -> list[GaugeMetricFamily]:
    for family, value in zip(families, values, strict=True):
        family.add_metric(labels, value)
    return families
