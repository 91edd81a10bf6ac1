"""The pages for events, held records and forgetting, in Chromium, in the walk-through's project."""

import re
import subprocess

import httpx
import pytest
from playwright.sync_api import expect

from tests.admin.browsing import click, confirm
from tests.support.project import manual
from tests.support.services import running
from tests.support.streams import browser_page
from tests.support.waiting import free_port

ADMIN = """
from django.contrib import admin
from changes.admin import HistoryMixin
from shop.models import Order

admin.site.register(Order, HistoryMixin)
"""
NAMED = """
Order.__str__ = lambda order: f"Order of {order.customer.username}"
"""
# Its events fail for as long as a file is there.
LABELS = """
from pathlib import Path
from changes.feeds import Change

labels = Feed("labels", permission_classes=[IsAuthenticated])

@labels.track(Order)
def describe(order, change):
    if order.status == "odd" and Path("broken").exists():
        raise ValueError("Нет адреса")
    return Change(f"label.{change}", {"status": order.status})
"""
RECORDS = """
from django.contrib.auth.models import User
from shop.models import Order
User.objects.create_superuser("staff", password="staff")
for name in ("ann", "bob"):
    Order.objects.create(customer=User.objects.create_user(name))
Order.objects.filter(pk=1).update(status="paid")
Order.objects.filter(pk=2).update(status="odd")
"""


@pytest.fixture
def url(project):
    project.add(manual())
    project.append("shop/admin.py", ADMIN)
    project.configure("TIME_ZONE = 'Asia/Tokyo'")
    project.append("shop/models.py", NAMED)
    project.append("shop/feeds.py", LABELS)
    project.run("makemigrations", "shop"), project.run("migrate")
    (project.folder / "broken").touch()
    project.python(RECORDS)
    command = [*project.command, "runserver", "--noreload", port := free_port()]
    options = {"cwd": project.folder, "env": project.environment, "stderr": subprocess.DEVNULL}
    with running(command, port, **options):
        yield f"http://127.0.0.1:{port}"


def shows(page, text):
    """At a phone's width too, where the page must not scroll sideways."""
    for width in (390, 1280):
        page.set_viewport_size({"width": width, "height": 800})
        expect(page.locator("#content")).to_contain_text(text)
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert "UTC" not in page.locator("#content").inner_text()


def search(page, text):
    page.get_by_role("textbox", name="Search").fill(text)
    with page.expect_navigation():
        page.keyboard.press("Enter")


def test_an_operator_finds_retries_and_forgets_a_record(project, url):
    with browser_page(base_url=url) as page:
        page.goto("/admin/changes/event/")
        page.get_by_label("Username").fill("staff")
        page.get_by_label("Password").fill("staff")
        page.keyboard.press("Enter")
        shows(page, "shop.order 2")
        search(page, "shop.order '1'")
        row = re.compile(r"shop\.order 1.*:\d\d JST")
        expect(page.locator("#result_list tbody tr")).to_contain_text([row] * 4)
        click(page, "order.updated")
        shows(page, "Readers can still see shop.order '1'")
        expect(page.get_by_role("link", name="Forget its record")).to_have_count(0)
        event = page.url
        click(page, "Show all events of this record")
        expect(page.locator("#result_list tbody tr")).to_have_text([row] * 2)

        page.goto("/admin/changes/heldrecord/")
        shows(page, "ValueError('Нет адреса')")
        click(page, "shop.order '2'")
        shows(page, "Not told yet")
        held = page.url
        click(page, "Retry now")
        (project.folder / "broken").unlink()
        confirm(page, "Retry now", "1 record will be retried")
        # Reading the feed retries it.
        page.goto("/admin/changes/event/")
        page.goto(held)
        shows(page, "No longer held")
        click(page, "shop.order 2")
        expect(page.locator("#content")).to_contain_text("Order of bob")

        answer = httpx.get(f"{url}/orders/changes?customer=2", auth=("staff", "staff")).json()
        page.goto("/admin/changes/event/cursor/")
        asked = f"/orders/changes?customer=3&cursor={answer['next_cursor']}"
        page.get_by_label("A client’s URL").fill(asked)
        page.keyboard.press("Enter")
        shows(page, re.compile(r"Cursor's scope\s*customer=2"))

        page.goto("/admin/shop/order/1/history/")
        shows(page, re.compile(r"Updated.*:\d\d JST"))
        page.goto("/admin/shop/order/1/delete/")
        confirm(page, "Yes, I’m sure", "was deleted")
        click(page, "Home")
        expect(page.locator("#recent-actions-module")).to_contain_text("Order of ann")
        page.goto(event)
        click(page, "Forget its record")
        shows(page, "Names are erased from 1 action")
        confirm(page, "Forget its record", "Erased 3 events")
        page.goto(event)
        shows(page, "nothing is left to erase")
        click(page, "Home")
        expect(page.locator("#recent-actions-module")).to_contain_text("(erased)")
        expect(page.locator("#recent-actions-module")).not_to_contain_text("Order of ann")
