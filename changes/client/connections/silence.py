"""Tells a slow statement from a connection that has gone silent, by asking on a new connection.

A time limit alone would end long statements that are healthy. TCP's keepalives alone are answered
by any proxy, even if the server behind it has gone.
"""

import threading
import time
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from typing import Any, NamedTuple

# Makes a driver's connection, with these parameters in place of its usual ones.
Connect = Callable[[dict[str, Any]], Any]

# The server is asked after so much silence, and once more before the connection is given up.
SILENT_SECONDS, RECHECK_SECONDS = 10.0, 2.0
PROBE_SECONDS = 5
# While the server cannot be asked, as when it has no connection to spare.
LONGEST_SILENCE_SECONDS = 40.0
LONGEST_LOCK_WAIT_SECONDS = 60.0
# libpq's PQTRANS_ACTIVE.
RUNNING = 1

# Connection parameters, unless the user gives others.
CLIENT_DEFAULTS: dict[str, Any] = {
    "connect_timeout": 10,
    "keepalives_idle": 20,
    "keepalives_interval": 10,
    "keepalives_count": 3,
}
# With these, the server ends a transaction within a minute of losing its client's host.
SERVER_KEEPALIVES = """SET LOCAL tcp_keepalives_idle = 20; SET LOCAL tcp_keepalives_interval = 10;
    SET LOCAL tcp_keepalives_count = 3"""
SESSIONS = """SELECT pid, coalesce(extract(epoch FROM clock_timestamp() - query_start), 0)::float,
        application_name,
        state !~ '^idle' AND wait_event_type IS DISTINCT FROM 'Client', wait_event_type = 'Lock'
    FROM pg_stat_activity
    WHERE datname = current_database() AND usename = session_user AND pid != pg_backend_pid()"""


class Session(NamedTuple):
    pid: int
    # When its statement began, by this process's monotonic clock.
    started_at: float
    name: str
    is_working: bool
    waits_for_lock: bool


class Probe:
    """Lists the server's sessions, on one connection at a time. Callers share an answer."""

    def __init__(self) -> None:
        self.lock, self.asked_at = threading.Lock(), 0.0
        self.found: list[Session] | None = None

    def sessions(self, connect: Connect) -> list[Session] | None:
        """None if the server does not answer."""
        wanted_at = time.monotonic()
        with self.lock:
            if self.asked_at < wanted_at:
                self.asked_at, self.found = time.monotonic(), None
                with suppress(Exception):
                    self.found = _list_sessions(connect)
            return self.found


def _list_sessions(connect: Connect) -> list[Session]:
    with closing(connect({"connect_timeout": PROBE_SECONDS})) as driver:
        deadline, driver.autocommit = time.monotonic() + PROBE_SECONDS, True

        def check(started_at: float, heard_at: float) -> None:
            if time.monotonic() > deadline:
                raise TimeoutError

        _call_while_silent(driver, check)
        rows, now = driver.execute(SESSIONS).fetchall(), time.monotonic()
    return [Session(pid, now - age, *rest) for pid, age, *rest in rows]


class Watch:
    """Closes a connection whose server is not at work on its statement, and ends a long lock wait.

    The waiting statement then raises OperationalError.
    """

    connect: Connect

    def __init__(self, driver: Any, probe: Probe, on_silence: Callable[[], None]) -> None:
        self.driver, self.probe, self.on_silence = driver, probe, on_silence
        self.asked_at, self.is_suspect, self.is_cancelled = 0.0, False, False
        # psycopg2 has no such method, and relies on keepalives alone.
        if hasattr(driver, "wait"):
            _call_while_silent(driver, self._check)

    def _check(self, started_at: float, heard_at: float) -> None:
        self.is_suspect &= self.asked_at > heard_at
        pause = RECHECK_SECONDS if self.is_suspect else SILENT_SECONDS
        is_running = self.driver.info.transaction_status == RUNNING
        if not is_running or time.monotonic() < max(heard_at, self.asked_at) + pause:
            return
        sessions = self.probe.sessions(self.connect)
        self.asked_at = time.monotonic()
        if sessions is None and self.asked_at - heard_at < LONGEST_SILENCE_SECONDS:
            self.is_suspect = True
            return
        working = [it for it in self._candidates(sessions or [], started_at) if it.is_working]
        if self.is_suspect and (self.is_cancelled or not working):
            self.driver.close()
            self.on_silence()
            seconds = self.asked_at - heard_at
            raise self.driver.OperationalError(
                f"The connection has been silent for {seconds:.0f} s."
            )
        is_locked_out = bool(working) and all(it.waits_for_lock for it in working)
        self.is_cancelled = is_locked_out and self.asked_at - heard_at > LONGEST_LOCK_WAIT_SECONDS
        self.is_suspect = self.is_cancelled or not working
        if self.is_cancelled:
            self.driver.cancel_safe(timeout=PROBE_SECONDS)

    def _candidates(self, sessions: list[Session], started_at: float) -> list[Session]:
        """The sessions that may be this connection's. A pooler hides its real process id."""
        name = self.driver.info.parameter_status("application_name")
        sessions = [it for it in sessions if it.name == name]
        own = [it for it in sessions if it.pid == self.driver.info.backend_pid]
        return own or [it for it in sessions if -1 < it.started_at - started_at < SILENT_SECONDS]


def _call_while_silent(driver: Any, check: Callable[[float, float], None]) -> None:
    """Have psycopg call `check` ten times a second while it waits and hears nothing.

    `check` gets the times at which the wait began, and at which the server was last heard.
    """
    wait = driver.wait

    def watched(steps: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        started_at = heard_at = time.monotonic()
        try:
            wanted = next(steps)
            while True:
                if ready := (yield wanted):
                    heard_at = time.monotonic()
                else:
                    check(started_at, heard_at)
                wanted = steps.send(ready)
        except StopIteration as end:
            return end.value

    driver.wait = lambda steps, *args, **kwargs: wait(watched(steps), *args, **kwargs)
