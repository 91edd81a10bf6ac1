"""How much one worker takes on, given the database's connections and the limit on open files."""

import logging
import resource
from typing import NamedTuple

from django.conf import settings
from django.core.management import CommandError
from django.db import connection

from changes.utils import sql

logger = logging.getLogger(__name__)

MOST_THREADS, LEAST_THREADS = 14, 3
# Besides its request threads: the health check, the watcher, webhooks, and two upkeep jobs.
OTHER_CONNECTIONS = 5
# For each host: slow upkeep jobs, and commands.
SPARE_CONNECTIONS = 8
# For clients that are not waiting, and for the worker's own files.
SPARE_CLIENTS, SPARE_FILES = 2000, 200


class Capacity(NamedTuple):
    threads: int
    clients: int
    waiters: int


def of_each(workers: int) -> Capacity:
    wanted = settings.WAITERS_PER_PROCESS
    clients = _allow_open_files(wanted + SPARE_CLIENTS + SPARE_FILES) - SPARE_FILES
    if clients < 20:
        raise CommandError(f"The limit on open files is too low. Allow over {SPARE_FILES + 20}.")
    waiters = min(wanted, max(clients - SPARE_CLIENTS, clients * 2 // 3))
    if waiters < wanted:
        logger.warning("The limit on open files leaves room for %d waiters in a worker.", waiters)
    return Capacity(_threads(workers), clients, waiters)


def _threads(workers: int) -> int:
    if connection.vendor == "sqlite":
        return MOST_THREADS
    [(pid, free)] = sql.run(
        """SELECT pg_backend_pid(), least(
            current_setting('max_connections')::int
                - current_setting('superuser_reserved_connections')::int
                - (SELECT count(*) FROM pg_stat_activity WHERE datid IS NOT NULL),
            (SELECT nullif(rolconnlimit, -1) FROM pg_roles WHERE rolname = session_user),
            (SELECT nullif(datconnlimit, -1) FROM pg_database
                WHERE datname = current_database()))"""
    )
    # A pooler makes up a process id, and shares few connections among many clients.
    if pid != connection.connection.info.backend_pid:
        return MOST_THREADS
    threads = (free - SPARE_CONNECTIONS) // workers - OTHER_CONNECTIONS
    if threads < LEAST_THREADS:
        needed = workers * (LEAST_THREADS + OTHER_CONNECTIONS) + SPARE_CONNECTIONS
        raise CommandError(
            f"With --workers {workers}, serve needs {needed} database connections, and {free} are "
            "free. Use fewer workers, raise max_connections, or connect through PgBouncer."
        )
    return int(min(threads, MOST_THREADS))


def _allow_open_files(wanted: int) -> int:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    allowed = wanted if hard < 0 else min(wanted, hard)
    if 0 <= soft < allowed:
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
    return allowed
