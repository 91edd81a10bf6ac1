"""No request is answered from a database that has been away until it is checked for a restore."""

import select
import time
from urllib.parse import unquote

from django.db import DEFAULT_DB_ALIAS, connection, connections
from django.http import HttpRequest, HttpResponseBase

from changes.backends import backend
from changes.errors import being_restored
from changes.recovery import witness
from feedsite.web import errors
from feedsite.web.middleware import Handler
from notes.utils.coalescing import Coalescer

# Upkeep checks twice as often, so requests do it only when it has been held up.
FRESH_SECONDS = 0.5
FEEDS = ("/changes", "/v1/changes")


class Checks:
    """Requests that need a check share one."""

    def __init__(self) -> None:
        self.checks = Coalescer[None, None](self.check)
        self.invalidated_at = 0.0

    def invalidate(self) -> None:
        self.invalidated_at = time.monotonic()

    def await_fresh(self) -> None:
        if not self.is_fresh():
            self.checks.run(None)

    def check(self, requests: list[None]) -> list[None]:
        if not self.is_fresh():
            witness.check(remember=False)
        return requests

    def is_fresh(self) -> bool:
        return witness.passed.at > max(self.invalidated_at, time.monotonic() - FRESH_SECONDS)


# For all of a process's gates: each public feed has its own.
_checks = Checks()
# Requests that arrive together share the next query to start.
_last_loads = Coalescer[None, int | None](
    lambda waiting: [backend.load_state.last_load()] * len(waiting)
)


class RestoreGate:
    def __init__(self, get_response: Handler) -> None:
        self.get_response = get_response

    def __call__(self, request: HttpRequest) -> HttpResponseBase:
        is_read = request.method in ("GET", "HEAD")
        try:
            if _has_lost_connection() or not (is_read or _is_unchanged(witness.passed)):
                _checks.invalidate()
            _checks.await_fresh()
            passed = witness.passed
            response = self.get_response(request)
            # A small dump is loaded between two checks, or while a read waits for its locks.
            if is_read and _tells_of_records(request, response) and not _is_unchanged(passed):
                _checks.invalidate()
                raise being_restored()
        except Exception as error:
            connection.close()
            return errors.respond(request, error)
        return response


def _is_unchanged(passed: witness.Pass) -> bool:
    return passed.last_load is None or _last_loads.run(None) == passed.last_load


def _tells_of_records(request: HttpRequest, response: HttpResponseBase) -> bool:
    """A feed's plain page does not, and its cursors have a check of their own."""
    query = request.META.get("QUERY_STRING", "")
    is_plain_page = request.path_info in FEEDS and "include" not in unquote(query)
    return not is_plain_page and response.status_code not in (429, 503)


def _has_lost_connection() -> bool:
    """An idle connection has something to read only if PostgreSQL has hung up on it.

    CONN_HEALTH_CHECKS would learn the same with a round trip on every request.
    """
    database = connections[DEFAULT_DB_ALIAS]
    if database.vendor == "postgresql" and (idle := database.connection) and not idle.closed:
        poller = select.poll()
        poller.register(idle.fileno(), select.POLLIN)
        if poller.poll(0):
            database.close()
    return database.connection is None
