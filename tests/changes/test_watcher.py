import asyncio

import pytest
from django.db import connections

from changes.views.waiting import Hold, Watcher
from tests.changes.reading import read
from tests.factories import OrderFactory


def hold():
    page = read()
    return Hold("orders", None, page.epoch, page.head, "", 50)


@pytest.mark.django_db(transaction=True)
def test_an_event_between_a_readers_page_and_its_wait_still_wakes_it():
    behind = hold()
    OrderFactory()
    caught_up = hold()
    watcher = Watcher()

    async def wait():
        with watcher.watch(caught_up) as quiet:
            while watcher.newcomers:
                await asyncio.sleep(0.01)
            # The watcher has passed the event by now.
            with watcher.watch(behind) as woken:
                await asyncio.wait_for(woken, 10)
            return quiet.done()

    try:
        assert asyncio.run(wait()) is False
    finally:
        watcher.thread.submit(connections.close_all).result()
