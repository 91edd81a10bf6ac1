"""What an operator does in Chromium. Tests run it against a node, and behind nginx."""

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
    click(page, "Home")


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
    click(page, "Remove all posts")
    confirm(page, "Remove all posts", "Withdrew 2 notes")
    for note in notes:
        refused(node.get(f"/notes/{note['id']}"), 410, "withdrawn")
    click(page, "Home", "Queue of flags")
    expect(page.locator("#content")).to_contain_text("Nothing to show.")
    click(page, "Home")
