"""Runs Django for the event loop, with one hop to a thread and back."""

import asyncio
import select
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from django.conf import settings
from django.core.handlers.base import BaseHandler
from django.db import connection
from django.http import HttpRequest, HttpResponseBase
from django.urls import set_script_prefix

from feedsite.web.browser import is_for_browser

READ_THREADS = 4
WRITE_THREADS = 8


class Answer(NamedTuple):
    status: int
    headers: list[tuple[bytes, bytes]]
    body: bytes


class Threads:
    def __init__(self) -> None:
        self.django = BaseHandler()
        self.django.load_middleware()
        # Apart, so that writers stuck behind a lock cannot take every thread from readers.
        self.reads = _pool(READ_THREADS, "read")
        self.writes = _pool(WRITE_THREADS, "write")

    def answer(self, request: HttpRequest) -> asyncio.Future[Answer]:
        read = request.method == "GET" and not is_for_browser(request)
        pool = self.reads if read else self.writes
        return asyncio.get_running_loop().run_in_executor(pool, self._answer, request)

    def _answer(self, request: HttpRequest) -> Answer:
        _drop_dead_connection()
        response = self.django.get_response(request)
        try:
            return pack(response)
        finally:
            response.close()


def pack(response: HttpResponseBase) -> Answer:
    body = b"".join(response)
    headers = [*response.items()]
    headers += [("Set-Cookie", cookie.OutputString()) for cookie in response.cookies.values()]
    if body and "Content-Length" not in response:
        headers.append(("Content-Length", str(len(body))))
    encoded = [(name.encode(), value.encode("latin-1")) for name, value in headers]
    return Answer(response.status_code, encoded, body)


def _pool(size: int, name: str) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(size, name, set_script_prefix, (settings.FORCE_SCRIPT_NAME or "/",))


def _drop_dead_connection() -> None:
    """An idle connection has something to read only if PostgreSQL has hung up on it.

    CONN_HEALTH_CHECKS would learn the same with a round trip on every request.
    """
    if connection.vendor == "postgresql" and (idle := connection.connection) and not idle.closed:
        poller = select.poll()
        poller.register(idle.fileno(), select.POLLIN)
        if poller.poll(0):
            connection.close()
