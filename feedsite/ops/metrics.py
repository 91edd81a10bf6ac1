"""Prometheus metrics, summed over a host's workers. Nothing is counted without a token."""

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from threading import Lock
from typing import NamedTuple

from django.conf import settings
from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    generate_latest,
    multiprocess,
)
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from changes.client.files import replacing
from changes.feeds import registry
from changes.log import reading
from changes.log.status import backlog_of, held_in, repairs_of
from changes.models import Epoch
from changes.subscriptions.lag import Lag
from changes.subscriptions.status import every as every_subscription
from changes.utils.times import SECOND
from changes.webhooks.models import Webhook

FILE_BYTES = 256 * 1024
# Two threads must not both register the meters.
_making = Lock()


class Meters(NamedTuple):
    requests: Counter
    seconds: Histogram
    waiters: Gauge


def _meters() -> Meters:
    with _making:
        return _make_meters()


@cache
def _make_meters() -> Meters:
    settings.METRICS_DIR.mkdir(mode=0o700, exist_ok=True)
    for kind in ("counter", "histogram", "gauge_livesum"):
        _set_aside(settings.METRICS_DIR / f"{kind}_{os.getpid()}.db")
    buckets = (0.0025, 0.01, 0.05, 0.25, 1, 5)
    return Meters(
        Counter("feedsite_requests", "Answers given.", ["route", "status"]),
        Histogram("feedsite_request_seconds", "Time to answer.", ["route"], buckets=buckets),
        Gauge(
            "feedsite_waiters", "Long polls and streams being held.", multiprocess_mode="livesum"
        ),
    )


def _set_aside(path: Path) -> None:
    """The library maps a sparse file, and on a full disk a write to that kills the process."""
    if not path.exists():
        with replacing(path) as draft:
            draft.write_bytes(bytes(FILE_BYTES))


def count_request(route: str, status: int | str, seconds: float) -> None:
    if settings.METRICS_TOKEN:
        # The counts live in files, and the disk may be full.
        with suppress(OSError):
            _meters().requests.labels(route, status).inc()
            _meters().seconds.labels(route).observe(seconds)


def count_waiters(total: int) -> None:
    if settings.METRICS_TOKEN:
        with suppress(OSError):
            _meters().waiters.set(total)


def reset() -> None:
    shutil.rmtree(settings.METRICS_DIR, ignore_errors=True)


def render() -> bytes:
    _meters()
    _forget_dead_workers()
    collected = CollectorRegistry()
    multiprocess.MultiProcessCollector(collected)  # type: ignore[no-untyped-call]
    collected.register(Feeds())
    collected.register(Subscriptions())
    return generate_latest(collected)


class Feeds(Collector):
    def collect(self) -> Iterator[GaugeMetricFamily]:
        by_feed = ["feed"]
        head = GaugeMetricFamily("feedsite_head_seconds", "The head, as a time.", labels=by_feed)
        backlog = GaugeMetricFamily("feedsite_backlog", "Writes not yet numbered.", labels=by_feed)
        held = GaugeMetricFamily("feedsite_held_records", "Not describable.", labels=by_feed)
        repairs = GaugeMetricFamily("feedsite_repairs", "Repairs not yet ended.", labels=by_feed)
        for name, feed in registry.items():
            head.add_metric([name], reading.peek(feed).head / SECOND)
            backlog.add_metric([name], backlog_of(feed))
            held.add_metric([name], held_in(feed))
            repairs.add_metric([name], len(repairs_of(feed)))
        started = Epoch.objects.latest().started_at.timestamp()
        yield from (head, backlog, held, repairs)
        yield GaugeMetricFamily("feedsite_epoch_start_seconds", "When the epoch began.", started)


class Subscriptions(Collector):
    """Webhooks are also under names of their own."""

    def collect(self) -> Iterator[GaugeMetricFamily]:
        of_all = [
            GaugeMetricFamily(name, meaning, labels=["subscription", "kind", "feed", "state"])
            for name, meaning in (
                ("feedsite_subscription_lag_events", "Events to deliver."),
                ("feedsite_subscription_lag_seconds", "The age of the oldest of those."),
                ("feedsite_subscription_resync", "1 if a resync comes next."),
                ("feedsite_subscription_last_error_seconds", "When it last failed, or 0."),
                ("feedsite_subscription_retry_seconds", "When its retry is due, or 0."),
            )
        ]
        of_webhooks = [
            GaugeMetricFamily(name, meaning, labels=["webhook", "feed", "state"])
            for name, meaning in (
                ("feedsite_webhook_lag_events", "Events to send."),
                ("feedsite_webhook_lag_seconds", "The age of the oldest that the receiver lacks."),
                ("feedsite_webhook_resync", "1 if an order to resync is sent next."),
                ("feedsite_webhook_last_error_seconds", "When it last failed, or 0."),
                ("feedsite_webhook_retry_seconds", "When its retry is due, or 0."),
            )
        ]
        for row in every_subscription():
            lag, times = Lag(row), (row.last_error_at / SECOND, row.next_retry / SECOND)
            values = (lag.events, lag.seconds, bool(lag.resync_because), *times)
            for general, own, value in zip(of_all, of_webhooks, values, strict=True):
                general.add_metric([row.pk, row.kind, row.feed, row.state], value)
                if isinstance(row, Webhook):
                    own.add_metric([row.pk, row.feed, row.state], value)
        yield from (*of_all, *of_webhooks)


def _forget_dead_workers() -> None:
    for file in settings.METRICS_DIR.glob("gauge_livesum_*.db"):
        try:
            os.kill(int(file.stem.rpartition("_")[2]), 0)
        except OSError:
            file.unlink(missing_ok=True)
