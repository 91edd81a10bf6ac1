import asyncio
import math
import random

from changes.views.open_requests import Answer, OpenRequests
from changes.views.watcher import NextRead


def test_a_stream_outlasts_errors_and_keeps_no_page_that_it_has_sent(monkeypatch):
    monkeypatch.setattr(random, "uniform", lambda *bounds: 0)
    first, second = (
        Answer(200, [], body, NextRead("orders", None, "", 0, "", math.inf, True, body.decode()))
        for body in (b"first", b"second")
    )
    answers = [Answer(500, [], b"error"), Answer(503, [], b"error"), second, Answer(410, [], b"{}")]
    sent = []

    async def read(next_read):
        return answers.pop(0)

    async def send(body):
        sent.append(body)

    async def stream():
        staying = asyncio.get_running_loop().create_future()
        await OpenRequests().stream(first, read, lambda: staying, send)

    asyncio.run(stream())
    assert sent == [b"first", b":\n", b":\n", b"second", b"event: resync\ndata: {}\n\n"]
    assert first.body == second.body == b""
