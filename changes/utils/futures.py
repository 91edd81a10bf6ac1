"""Waiting on the event loop. `asyncio.wait` is too slow for thousands at once."""

import asyncio
from collections.abc import Iterable
from typing import Any


def wake(waiters: Iterable[asyncio.Future[None]]) -> None:
    for woken in waiters:
        if not woken.done():
            woken.set_result(None)


async def pause(
    woken: asyncio.Future[None], seconds: float, gone: asyncio.Future[Any] | None = None
) -> None:
    """Wait until `woken` or `gone` is done, or `seconds` have passed."""

    def end(*cause: object) -> None:
        wake([woken])

    timer = woken.get_loop().call_later(seconds, end)
    if gone:
        gone.add_done_callback(end)
    try:
        await woken
    finally:
        timer.cancel()
        if gone:
            gone.remove_done_callback(end)
