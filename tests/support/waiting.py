import itertools
import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from random import SystemRandom

from django.db import connection

_turns = itertools.count(SystemRandom().randrange(1000))


def eventually(check, seconds=30):
    """The first true result. The limit only keeps a broken test from hanging."""
    deadline = time.monotonic() + seconds
    while not (result := check()):
        assert time.monotonic() < deadline, f"{check.__name__} never came true"
        time.sleep(0.02)
    return result


def free_port():
    """A server may bind it much later, so it is given out once, and to no other xdist worker."""
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:])
    while True:
        # Below the range that the system hands to clients, one of which could take it meanwhile.
        port = 12_000 + next(_turns) % 1000 * 18 + worker % 18
        with suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port))
            return port


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def in_thread(function, *args, **kwargs):
    """A future for a call made on a database connection of its own."""

    def call():
        try:
            return function(*args, **kwargs)
        finally:
            connection.close()

    pool = ThreadPoolExecutor(1)
    future = pool.submit(call)
    pool.shutdown(wait=False)
    return future


def blocked_on_a_lock():
    """Whether another PostgreSQL connection to this database is waiting for a lock."""
    with connection.cursor() as cursor:
        cursor.execute("SELECT pg_stat_clear_snapshot()")
        cursor.execute(
            "SELECT count(*) FROM pg_stat_activity"
            " WHERE datname = current_database() AND wait_event_type = 'Lock'"
        )
        return cursor.fetchone()[0]
