import asyncio

import pytest
from django.db import connections

from changes.models import Event
from changes.views.watcher import NextRead, Watcher
from tests.changes.reading import read
from tests.factories import OrderFactory
from tests.support.databases import another_program


def next_read():
    page = read()
    return NextRead("orders", None, page.epoch, page.head, "", 50)


@pytest.mark.django_db(transaction=True)
def test_an_event_between_a_readers_page_and_its_wait_still_wakes_it():
    behind = next_read()
    OrderFactory()
    caught_up = next_read()
    watcher = Watcher()

    async def wait():
        with watcher.watch(caught_up) as quiet:
            while watcher.new_waiters:
                await asyncio.sleep(0.01)
            # The watcher has passed the event by now.
            with watcher.watch(behind) as woken:
                await asyncio.wait_for(woken, 10)
            return quiet.done()

    try:
        assert asyncio.run(wait()) is False
    finally:
        watcher.thread.submit(connections.close_all).result()


@pytest.mark.django_db(transaction=True)
def test_it_numbers_another_programs_write_and_wakes_those_who_wait():
    OrderFactory()
    caught_up, watcher = next_read(), Watcher()

    async def wait():
        with watcher.watch(caught_up) as woken:
            await asyncio.to_thread(another_program, "UPDATE shop_order SET total = 9")
            await asyncio.wait_for(woken, 10)

    try:
        asyncio.run(wait())
    finally:
        watcher.thread.submit(connections.close_all).result()
    assert Event.objects.latest("position").type == "order.updated"
