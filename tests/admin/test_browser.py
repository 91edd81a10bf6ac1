"""The admin and the public pages in headless Chromium, against a real server."""

from datetime import UTC, datetime, timedelta

import pytest
from playwright.sync_api import expect

from tests.admin import browsing
from tests.admin.browsing import click, confirm, log_in
from tests.support.api import ok, refused
from tests.support.streams import chromium

pytestmark = pytest.mark.portable

MARKUP = "<img src=x onerror=\"document.title='run'\"><b>bold</b>"
ADD_VIEWER = """
from django.contrib.auth.models import Permission, User
viewer = User.objects.create_user("viewer", password="viewer", is_staff=True)
viewer.user_permissions.set(Permission.objects.filter(codename__startswith="view_"))
"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser, shared_node):
    permissions = ["clipboard-read", "clipboard-write"]
    with browser.new_page(base_url=shared_node.url, permissions=permissions) as page:
        yield page


@pytest.fixture
def admin(page, shared_node):
    return log_in(page, "admin", shared_node.password)


@pytest.mark.parametrize("work", [browsing.repeat_a_rotation, browsing.look_up, browsing.moderate])
def test_an_operators_work(admin, shared_node, work):
    work(admin, shared_node)


def test_a_double_click_and_a_reload_make_one_account_and_keep_its_key(admin, shared_node):
    click(admin, "Accounts", "Create account")
    admin.get_by_label("Label").fill("only-once")
    admin.get_by_role("button", name="Create account").dblclick()
    auth = {"Authorization": f"Bearer {admin.locator('.secret code').inner_text()}"}
    admin.reload()
    expect(admin.locator("#content")).to_contain_text("confirmed this already")
    assert shared_node.post(auth)["author"] == "only-once"
    assert shared_node.sql("SELECT count(*) FROM notes_account WHERE label = 'only-once'") == [(1,)]


def test_a_verb_can_be_worked_by_keyboard_alone(admin, shared_node):
    def reach(name, key="Enter"):
        named = "name => (document.activeElement.value || document.activeElement.innerText) == name"
        assert any(admin.keyboard.press("Tab") or admin.evaluate(named, name) for _ in range(300))
        with admin.expect_navigation():
            admin.keyboard.press(key)

    note = shared_node.post(shared_node.register(), "By keyboard")
    for name in ("Notes", "By keyboard", "Withdraw", "Withdraw"):
        reach(name)
    refused(shared_node.get(note["url"]), 410, "withdrawn")


def test_an_upload_that_is_too_large_gets_a_page(admin):
    click(admin, "Bindings", "Register a binding")
    file = {"name": "big.json", "mimeType": "application/json", "buffer": b" " * 5_000_000}
    admin.get_by_label("Organization").select_option(index=1)
    admin.get_by_label("Trust domain").fill("big.example.com")
    admin.get_by_label("Bundle file").set_input_files(file)
    admin.get_by_role("button", name="Register a binding").click()
    expect(admin.locator("main")).to_contain_text("The request is over 4096 KiB.")


def test_browse_filter_and_follow_links_between_event_and_record(admin):
    click(admin, "Feed: directory")
    admin.locator("#changelist-filter").get_by_role("link", name="delegation.granted").click()
    expect(admin.locator("#result_list tbody tr")).to_have_count(1)
    admin.get_by_label("On one day").fill(f"{datetime.now(UTC) + timedelta(days=2):%F}")
    admin.get_by_role("button", name="Show").click()
    expect(admin.locator("#content")).to_contain_text("Nothing to show.")
    assert "type=delegation.granted" in admin.url
    admin.go_back()
    admin.locator("#result_list tbody a").click()
    expect(admin.locator("pre")).to_contain_text('"domain": "payments.example.com"')
    admin.locator(".field-record a").click()
    click(admin, "Show in the event browser")
    expect(admin.locator("#result_list tbody tr")).to_contain_text(["delegation.granted"])


def test_rotate_the_epoch(admin, shared_node):
    _, cursor = shared_node.items()
    click(admin, "Rotate epoch")
    admin.get_by_label("Reason").fill(MARKUP)
    confirm(admin, "Rotate epoch", "Rotated")
    click(admin, "Home")
    expect(admin.locator(".epochs")).to_contain_text(MARKUP)
    refused(shared_node.get("/changes", since=cursor), 410, "cursor_expired")


def test_staff_without_the_permission_cannot_rotate(page, shared_node):
    shared_node.python(ADD_VIEWER)
    log_in(page, "viewer", "viewer")
    expect(page.get_by_role("link", name="Rotate epoch")).to_have_count(0)
    assert page.goto("/admin/changes/epoch/do/rotate/").status == 403


def test_markup_stays_text_and_a_note_is_withdrawn(admin, shared_node):
    note = shared_node.post(shared_node.register(MARKUP), MARKUP, topic=MARKUP)
    for links in (["Accounts"], [MARKUP], ["Show them in their list"], [MARKUP]):
        click(admin, *links)
        expect(admin.locator("#content")).to_contain_text(MARKUP)
        expect(admin.locator("#content b, img[src=x]")).to_have_count(0)
    click(admin, "Withdraw")
    confirm(admin, "Withdraw", "Withdrew 1 note.")
    assert admin.url.endswith(f"?account={note['actor_id']}")
    expect(admin.locator("#content")).to_contain_text("Nothing to show.")
    refused(shared_node.get(note["url"]), 410, "withdrawn")


def test_activate_a_binding_and_copy_a_txt_record(admin, shared_node):
    click(admin, "Bindings", "staging.example.com", "Activate")
    confirm(admin, "Activate", "Activated")
    assert ok(shared_node.get("/v1/resolve", trust_domain="staging.example.com"))["bundle"]
    click(admin, "Home", "Claims", "example.org")
    admin.get_by_role("button", name="Copy").first.click()
    expect(admin.get_by_role("button", name="Copied")).to_be_visible()
    assert admin.evaluate("navigator.clipboard.readText()") == "_feedsite-challenge.example.org"
    # As on plain http.
    admin.evaluate("window.board = navigator.clipboard; delete Navigator.prototype.clipboard")
    admin.get_by_role("button", name="Copy", exact=True).first.click()
    assert admin.evaluate("board.readText()").startswith("feedsite-")


def test_the_home_page_and_reference_load_from_this_node_alone(page, shared_node):
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    page.goto("/")
    expect(page.locator("body")).to_contain_text("binding.activated")
    click(page, "API reference")
    expect(page.get_by_text("The directory feed")).to_be_visible()
    assert [url for url in requested if not url.startswith((shared_node.url, "data:"))] == []


def test_on_a_phone_the_home_page_keeps_each_name_in_one_piece(page, shared_node):
    page.set_viewport_size({"width": 360, "height": 740})
    page.goto("/")
    lines = page.locator("#directory td").evaluate_all(
        """cells => cells.map(cell => {
            const range = new Range();
            range.selectNodeContents(cell);
            return range.getClientRects().length;
        })"""
    )
    assert (set(lines), page.evaluate("document.documentElement.scrollWidth")) == ({1}, 360)


def test_the_home_page_follows_the_stream_also_across_an_epoch(page, shared_node):
    errors, auth = [], shared_node.register(MARKUP)
    page.on("console", lambda message: errors.append(message.text))
    page.goto("/")
    shared_node.post(auth, f"Live {MARKUP}")
    expect(page.locator("#notes li").first).to_contain_text(f"Live {MARKUP}")
    assert errors == []
    shared_node.run("rotate_epoch", "--reason", "drill", "--no-input")
    note = shared_node.post(auth, "After the epoch")
    expect(page.locator("#notes")).to_contain_text("After the epoch")
    shared_node.http.post(f"/notes/{note['id']}/withdraw", headers=auth)
    expect(page.locator("#notes")).not_to_contain_text("After the epoch")
    click(page, f"Live {MARKUP}")
    expect(page.get_by_role("heading")).to_have_text(f"Live {MARKUP}")
    expect(page.locator("b, img")).to_have_count(0)


def test_the_references_examples_work_as_prefilled_under_another_name(page, shared_node):
    page.goto(f"http://localhost:{shared_node.port}/docs")

    def execute(name):
        operation = page.locator(f"[id$='-{name}'].opblock")
        operation.locator(".opblock-summary-control").click()
        operation.get_by_role("button", name="Try it out").click()
        with page.expect_response(lambda it: it.request.resource_type == "fetch") as answer:
            operation.get_by_role("button", name="Execute").click()
        assert answer.value.ok, (name, answer.value.text())
        return answer.value.json()

    key = execute("register")["key"]
    page.get_by_role("button", name="Authorize").first.click()
    page.locator(".auth-container input").fill(key)
    page.locator(".auth-container button.authorize").click()
    page.locator(".auth-container .btn-done").click()
    for name in (
        *("postNote", "postReport", "getNote", "listNotes", "listReports", "getReport"),
        *("notesFeed", "directoryFeed", "resolve", "getBundle", "replaceKey"),
    ):
        execute(name)
