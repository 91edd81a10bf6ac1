"""The admin and the public pages in headless Chromium, against a real server."""

import pytest
from playwright.sync_api import expect

from tests.support.api import ok, refused
from tests.support.streams import browser_page

MARKUP = "<img src=x onerror=\"document.title='run'\"><b>bold</b>"
ADD_VIEWER = """
from django.contrib.auth.models import Permission, User
viewer = User.objects.create_user("viewer", password="viewer", is_staff=True)
viewer.user_permissions.set(Permission.objects.filter(codename__startswith="view_"))
"""


@pytest.fixture
def page(shared_node):
    # Per test: while Playwright's event loop runs, Django refuses database calls in this thread.
    permissions = ["clipboard-read", "clipboard-write"]
    with browser_page(base_url=shared_node.url, permissions=permissions) as page:
        yield page


def log_in(page, name, password):
    page.goto("/admin/")
    page.get_by_label("Username").fill(name)
    page.get_by_label("Password").fill(password)
    page.get_by_role("button", name="Log in").click()
    expect(page.get_by_role("heading", name="Status")).to_be_visible()
    return page


@pytest.fixture
def admin(page, shared_node):
    return log_in(page, "admin", shared_node.password)


def click(page, *links):
    for name in links:
        page.get_by_role("link", name=name, exact=True).first.click()


def confirm(page, verb):
    page.get_by_role("button", name=verb).click()
    expect(page.locator(".messagelist")).to_contain_text(f"{verb}: done.")


def test_browse_filter_and_follow_links_between_event_and_record(admin):
    click(admin, "Feed: directory")
    admin.locator("#changelist-filter").get_by_role("link", name="delegation.granted").click()
    expect(admin.locator("#result_list tbody tr")).to_have_count(1)
    admin.locator("#result_list tbody a").click()
    expect(admin.locator("pre")).to_contain_text('"domain": "payments.example.com"')
    admin.locator(".field-record a").click()
    click(admin, "Show in the event browser")
    expect(admin.locator("#result_list tbody tr")).to_contain_text(["delegation.granted"])


def test_rotate_the_epoch(admin, shared_node):
    _, cursor = shared_node.items()
    click(admin, "Rotate epoch")
    admin.get_by_label("Reason").fill(MARKUP)
    confirm(admin, "Rotate epoch")
    expect(admin.locator(".epochs")).to_contain_text(MARKUP)
    refused(shared_node.get("/changes", since=cursor), 410, "cursor_expired")


def test_staff_without_the_permission_cannot_rotate(page, shared_node):
    shared_node.python(ADD_VIEWER)
    log_in(page, "viewer", "viewer")
    expect(page.get_by_role("link", name="Rotate epoch")).to_have_count(0)
    assert page.goto("/admin/changes/epoch/do/rotate/").status == 403


def test_markup_stays_text_and_a_note_is_withdrawn(admin, shared_node):
    note = shared_node.post(shared_node.register(MARKUP), MARKUP, topic=MARKUP)
    for links in (
        ["Accounts"],
        ["Home", "Accounts", note["actor_id"]],
        ["Show its published notes"],
        [note["id"]],
    ):
        click(admin, *links)
        expect(admin.locator("#content")).to_contain_text(MARKUP)
        expect(admin.locator("#content b, img[src=x]")).to_have_count(0)
    click(admin, "Withdraw")
    confirm(admin, "Withdraw")
    expect(admin.locator("#content")).not_to_contain_text("bold")
    refused(shared_node.get(note["url"]), 410, "withdrawn")


def test_activate_a_binding_and_copy_a_txt_record(admin, shared_node):
    click(admin, "Bindings", "staging.example.com", "Activate")
    confirm(admin, "Activate")
    assert ok(shared_node.get("/v1/resolve", trust_domain="staging.example.com"))["bundle"]
    click(admin, "Home", "Claims", "example.org")
    admin.get_by_role("button", name="Copy").first.click()
    expect(admin.get_by_role("button", name="Copied")).to_be_visible()
    assert admin.evaluate("navigator.clipboard.readText()") == "_feedsite-challenge.example.org"


def test_the_home_page_and_reference_load_from_this_node_alone(page, shared_node):
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    page.goto("/")
    expect(page.locator("body")).to_contain_text("binding.activated")
    click(page, "API reference")
    expect(page.get_by_text("The directory feed")).to_be_visible()
    assert [url for url in requested if not url.startswith((shared_node.url, "data:"))] == []
