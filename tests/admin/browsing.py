"""What an operator does in Chromium. Tests run it against a node, and behind nginx."""

from urllib.parse import urlsplit

from playwright.sync_api import expect

from tests.support.api import ok, refused


def log_in(page, name, password, root=""):
    page.goto(f"{root}/admin/")
    page.get_by_label("Username").fill(name)
    page.get_by_label("Password").fill(password)
    page.get_by_role("button", name="Log in").click()
    expect(page.get_by_role("heading", name="Status")).to_be_visible()
    return page


def click(page, *links):
    for name in links:
        page.get_by_role("link", name=name, exact=True).first.click()


def confirm(page, verb, outcome):
    page.get_by_role("button", name=verb).click()
    expect(page.locator(".messagelist")).to_contain_text(outcome)


def repeat_a_rotation(page, node):
    before = node.epochs()
    click(page, "Rotate epoch")
    page.get_by_label("Reason").fill("a drill")
    page.get_by_role("button", name="Rotate epoch").dblclick()
    expect(page.locator(".messagelist")).to_contain_text("Rotated the epoch of every feed")
    page.go_back()
    # The browser may show the form that it kept, or ask for it again.
    if page.get_by_label("Reason").count():
        page.get_by_label("Reason").press("Enter")
    expect(page.locator("#content")).to_contain_text("admin confirmed this already")
    assert node.epochs() == before + 1
    click(page, "Home")


def look_up(page, node):
    url = ok(node.get("/changes", topic="dns", limit=1))["next_url"]
    click(page, "Look up a cursor")
    for tried in (url, url.replace("dns", "dsn"), url.replace("limit=1", "limit=1000")):
        page.get_by_label("A client’s URL").fill(tried)
        page.keyboard.press("Enter")
        answer = node.get(f"/changes?{tried.partition('?')[2]}")
        expect(page.locator("#content")).to_contain_text(answer.json().get("message", "200, with"))
    cursor = node.items(topic="Zone Files")[1]
    auth = node.register()
    for _ in range(3):
        node.post(auth, topic="Zone Files")
    feed = url.partition("?")[0]
    request = f"GET {urlsplit(feed).path}?topic=Zone+Files&since={cursor}&limit=1 HTTP/1.1"
    for tried, said in [
        (f"{feed}?topic=Zone Files&since={cursor}&include=record&limit=1", "3 events behind"),
        (f'::1 - - [02/Jan/2027:04:56:57 +0000] "{request}" 200 812', "3 events behind"),
        (f'"next_cursor": "{cursor}",', "3 events behind"),
        (f"{feed}?topic=Zone Filessince={cursor}", "This URL has no cursor"),
    ]:
        page.get_by_label("A client’s URL").fill(tried)
        with page.expect_navigation():
            page.keyboard.press("Enter")
        expect(page.locator("#content")).to_contain_text(said)
    click(page, "Home")


def withdraw_by_select_all(page, node, spammer, reader):
    """From the account's page, and back to it."""
    account = page.url
    spam = [node.post(spammer, "Buy now") for _ in range(2)]
    warning = node.post(reader, f"Buy nothing from {spam[0]['actor_id']}")
    click(page, "Show them in their list")
    page.get_by_role("textbox", name="Search").fill("Buy")
    with page.expect_navigation():
        page.keyboard.press("Enter")
    expect(page.locator(".filtered-by")).to_contain_text("Filtered by author: spammer")
    page.locator("#action-toggle").check()
    page.get_by_label("Action:").select_option(label="Withdraw")
    page.get_by_role("button", name="Go").click()
    expect(page.locator("#content")).to_contain_text("This touches 1 author, who wrote 2 notes.")
    confirm(page, "Withdraw", "Withdrew 2 notes.")
    expect(page.locator(".filtered-by")).to_contain_text("Filtered by author: spammer")
    statuses = [node.get(f"/notes/{note['id']}").status_code for note in [*spam, warning]]
    assert statuses == [410, 410, 200]
    page.goto(account)


def moderate(page, node):
    spammer, reader = node.register("spammer"), node.register()
    notes = [node.post(spammer, f"Offer {n}") for n in range(3)]
    for note in notes:
        flag = {"revision": note["revision"], "outcome": "flag"}
        ok(node.http.post(f"/notes/{note['id']}/reports", json=flag, headers=reader), 201)
    click(page, "Queue of flags")
    rows = page.locator("#result_list tbody tr")
    for title, verb, outcome in [
        ("Offer 0", "Dismiss", "Dismissed 1 flag."),
        ("Offer 1", "Withdraw note", "Withdrew 1 note."),
    ]:
        rows.filter(has_text=title).get_by_role("checkbox").check()
        page.get_by_label("Action:").select_option(label=verb)
        page.get_by_role("button", name="Go").click()
        confirm(page, verb, outcome)
    expect(rows).to_contain_text(["Offer 2"])
    click(page, "Offer 2")
    page.get_by_role("link", name="spammer").click()
    withdraw_by_select_all(page, node, spammer, reader)
    click(page, "Remove all posts")
    confirm(page, "Remove all posts", "Withdrew 2 notes")
    for note in notes:
        refused(node.get(f"/notes/{note['id']}"), 410, "withdrawn")
    click(page, "Home", "Queue of flags")
    expect(page.locator("#content")).to_contain_text("Nothing to show.")
    click(page, "Home")
