"""Prometheus metrics, summed over a host's workers. Nothing is counted without a token."""

import os
import shutil
from contextlib import suppress
from functools import cache
from pathlib import Path
from threading import Lock
from typing import NamedTuple

from django.conf import settings
from django.http import HttpResponse
from prometheus_client import Counter, Gauge, Histogram, multiprocess

from changes.client.files import replacing
from changes.monitoring import prometheus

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


def respond() -> HttpResponse:
    _meters()
    _forget_dead_workers()
    return prometheus.respond(multiprocess.MultiProcessCollector(None))  # type: ignore[no-untyped-call]


def _forget_dead_workers() -> None:
    for file in settings.METRICS_DIR.glob("gauge_livesum_*.db"):
        try:
            os.kill(int(file.stem.rpartition("_")[2]), 0)
        except OSError:
            file.unlink(missing_ok=True)
