"""The status and subscription pages in Chromium, in a project of one's own, with its upkeep."""

import re
import sqlite3
import subprocess
from contextlib import ExitStack, closing

import pytest
from playwright.sync_api import expect

from tests.admin.browsing import click, confirm
from tests.support.opensearch import opensearch
from tests.support.project import manual
from tests.support.receiver import Receiver
from tests.support.services import running
from tests.support.stores import OpenSearchStore
from tests.support.streams import chromium
from tests.support.waiting import eventually, free_port

PHONE = {"width": 360, "height": 740}
SETTINGS = """# mysite/settings.py
INSTALLED_APPS += ["changes.webhooks"]
CHANGES_WEBHOOK_NETWORKS = ["127.0.0.1"]
"""
MODELS = """# shop/models.py
class Summary(models.Model):
    status = models.CharField(max_length=20)
"""
ADMIN = """# shop/admin.py
from django.contrib import admin
from shop.models import Order
admin.site.register(Order)
"""
FEEDS = """# shop/feeds.py
from shop.models import Summary
Feed("plain", permission_classes=[IsAuthenticated])
orders.mirror("search", {destination!r})
orders.mirror("summaries", Summary)

@orders.on("receipts", Order)
def send_receipt(event):
    if event["data"]["status"] == "refunded":
        raise ValueError("There is no template for a refund.")

@orders.subscribe("ledger")
def book(events):
    for event in events:
        send_receipt(event)
"""
ORDERS = """
from django.contrib.auth.models import User
from changes.testing import run_subscriptions
from shop.models import Order, Summary
"""
BEGIN = """
staff = User.objects.create_superuser("staff", password="secret")
Order.objects.bulk_create(Order(customer=staff) for _ in range(3))
run_subscriptions()
"""


@pytest.fixture
def open_admin(project):
    """Serves the walk-through's project, with three orders that every subscription has had."""
    with ExitStack() as stack:

        def open_admin(destination):
            blocks = [*manual()[:3], SETTINGS, MODELS, ADMIN, FEEDS.format(destination=destination)]
            project.add(blocks).run("makemigrations", "shop")
            project.run("migrate"), project.python(ORDERS + BEGIN)
            command = [*project.command, "runserver", "--noreload", port := free_port()]
            options = {"cwd": project.folder, "env": project.environment}
            stack.enter_context(running(command, port, stderr=subprocess.DEVNULL, **options))
            page = stack.enter_context(chromium()).new_page(base_url=f"http://127.0.0.1:{port}")
            page.goto("/admin/")
            page.get_by_label("Username").fill("staff")
            page.get_by_label("Password").fill("secret")
            page.get_by_role("button", name="Log in").click()
            return page

        yield open_admin


def says(page, *texts):
    """Reloads until the page has them all."""

    def has_them():
        page.reload()
        return all(it in page.locator("#content").inner_text() for it in texts)

    eventually(has_them)


def status(page, *texts):
    click(page, "Home", "Status")
    expect(page.locator(".verdict")).to_be_visible()
    says(page, *texts)


def check_and_repair(page, name, found):
    status(page)
    click(page, name, "Check")
    confirm(page, "Check", "Requested a check")
    says(page, "1 difference in 3 records.", found)
    status(page, "Not everything is in step.", f"The mirror {name} had 1 difference")
    click(page, name, "Repair")
    confirm(page, "Repair", "Requested a repair")
    says(page, "Repaired 1 difference in 3 records.")


def add_webhook(page, url):
    page.locator(".model-webhook").get_by_role("link", name="Webhooks").click()
    click(page, "Add webhook")
    page.get_by_label("From").select_option("snapshot")
    page.get_by_label("Feed:").select_option("plain")
    expect(page.get_by_label("From")).to_have_value("now")
    expect(page.locator("option[value=snapshot]")).to_be_disabled()
    expect(page.get_by_label("Scope")).to_be_disabled()
    page.get_by_label("Feed:").select_option("orders")
    page.get_by_label("URL").fill(url)
    page.get_by_role("button", name="Add webhook").click()
    expect(page.locator(".secret")).to_contain_text("whsec_")


def fits(page, *texts):
    """Each text is within the screen's width, with nothing to scroll sideways."""
    page.wait_for_load_state()
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
    for text in texts:
        box = page.locator("#content td").filter(has_text=text).first.bounding_box()
        assert 0 <= box["x"] <= box["x"] + box["width"] <= PHONE["width"], text


def test_an_operator_brings_everything_into_step(project, open_admin):
    page = open_admin(str(file := project.folder / "search.db"))
    with Receiver() as receiver:
        add_webhook(page, receiver.url)
        project.python(ORDERS + "Order.objects.update(status='paid')")
        status(page, "Not everything is in step.", "search is behind, and nothing is running it")
        expect(page.get_by_role("cell", name="3 events behind")).to_have_count(5)
        with project.upkeep():
            says(page, "Everything is in step.")
            with closing(sqlite3.connect(file)) as copy, copy:
                copy.execute("DELETE FROM records WHERE id = '2'")
            project.python(ORDERS + "Summary.objects.filter(pk=2).update(status='lost')")
            check_and_repair(page, "search", "Missing from the copy")
            check_and_repair(page, "summaries", "Different in the copy")

            receiver.usually = 500
            project.python(ORDERS + "Order.objects.filter(pk=2).update(status='refunded')")
            status(page, "ledger is failing", "receipts has 1 failed delivery", "HTTP 500")
            page.set_viewport_size(PHONE)
            failure = ("Failing since", "1 event behind", "no template for a refund")
            fits(page, *failure)
            click(page, "All subscriptions")
            fits(page, *failure)
            status(page), click(page, "1 failed delivery")
            fits(page, "no template for a refund")
            page.get_by_role("link", name=re.compile(r"shop\.order 2")).click()
            click(page, "Discard"), confirm(page, "Discard", "Discarded 1 event.")

            status(page), click(page, "ledger", "Skip", "shop.order 2")
            expect(page.get_by_label("Status:")).to_have_value("refunded")
            page.go_back(), confirm(page, "Skip", "Skipped")
            status(page), click(page, receiver.url, "Resume")
            receiver.usually = 204
            page.get_by_role("button", name="Resume").click()
            expect(page.locator(".messagelist")).to_contain_text("Resumed")
            status(page, "Everything is in step.")
        assert [it["data"]["status"] for it in receiver.items()] == [*["paid"] * 3, "refunded"]


@pytest.mark.services
def test_an_opensearch_mirror_is_checked_repaired_and_rebuilt(project, open_admin):
    with opensearch() as url, closing(OpenSearchStore(url)) as index:
        page, whole = open_admin(index.target), index.seen()
        index.call("DELETE", f"/{index.name}/_doc/shop.order:2?refresh=true")
        with project.upkeep():
            page.goto("/admin/changes/")
            check_and_repair(page, "search", "Missing from the copy")
            assert (index.seen(), len(whole)) == (whole, 3)
            before = index.indexes()
            click(page, "Restart"), confirm(page, "Restart", "Restarted the mirror")
            status(page, "Everything is in step.", "A rebuild has begun since.")
        assert (index.seen(), index.indexes() == before) == (whole, False)
