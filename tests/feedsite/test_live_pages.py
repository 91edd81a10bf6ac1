"""Open pages in Chromium, behind nginx with a path prefix. The test moves the page's clock."""

from uuid import uuid4

import pytest
from playwright.sync_api import expect

from tests.admin.browsing import click
from tests.operations.test_deployment import nginx_command
from tests.support.api import link, ok, sqlite_only
from tests.support.services import running
from tests.support.streams import chromium
from tests.support.templates import copy_of
from tests.support.waiting import eventually, free_port

pytestmark = sqlite_only

# The seconds in which a page is up to date after an event, and without one.
SOON, LATER = 4, 11
SPY = """
window.seen = {streams: 0, open: 0, message: 0, resync: 0, fetches: 0, fetching: 0};
window.EventSource = class extends EventSource {
    constructor(url) {
        super(url);
        seen.streams++;
        for (const type of ["open", "message", "resync"]) {
            this.addEventListener(type, () => seen[type]++);
        }
    }
};
const plainFetch = fetch;
window.fetch = async (...request) => {
    seen.fetches++, seen.fetching++;
    try {
        const answer = await plainFetch(...request), text = await answer.clone().text();
        return Object.assign(answer, {text: async () => text});
    } finally {
        seen.fetching--;
    }
};
"""
# Headless Chromium hides no tab.
HIDE = """value => {
    Object.defineProperty(document, "hidden", {value, configurable: true});
    document.dispatchEvent(new Event("visibilitychange"));
}"""


class Tab:
    """A page whose clock stands still."""

    def __init__(self, context, path):
        self.page = context.new_page()
        self.page.goto(path)
        self.main = self.page.locator("main")
        self.hear("open")

    def seen(self, what):
        return self.page.evaluate(f"seen.{what}")

    def hear(self, what, count=1):
        eventually(lambda: self.seen(what) >= count)

    def let_pass(self, seconds):
        """For all tabs, which share the clock. A fetch takes none of that time."""
        context = self.page.context
        for _ in range(seconds):
            context.clock.run_for(1000)
            eventually(lambda: not any(page.evaluate("seen.fetching") for page in context.pages))

    def shows(self, text):
        return text.lower() in self.page.content().lower()


@pytest.fixture(scope="module")
def site(tmp_path_factory, migrated):
    folder, port = tmp_path_factory.mktemp("site"), free_port()
    variables = {"FEEDSITE_URL": f"https://127.0.0.1:{port}/feeds"}
    with copy_of(migrated, folder, FEEDSITE_TRUSTED_PROXIES="127.0.0.1", **variables) as node:
        try:
            with running(nginx_command(folder, port, [node.start()]), port):
                yield node
        finally:
            node.kill()


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def context(browser, site):
    base_url = f"{site.variables['FEEDSITE_URL']}/"
    with browser.new_context(base_url=base_url, ignore_https_errors=True) as context:
        context.clock.install(time=0)
        context.clock.pause_at(60)
        context.add_init_script(SPY)
        yield context


def withdraw(site, auth, note):
    ok(site.http.post(f"/notes/{note['id']}/withdraw", headers=auth))


def test_a_reader_finds_an_old_note_and_follows_its_replys_correction(site, context):
    auth = site.register()
    question = site.post(auth, "An old question", topic="Zone files")
    reply = site.post(auth, "A wrong answer", request=link(question))
    site.post(auth, "The right answer", derived_from=link(reply))
    for _ in range(12):
        site.post(auth, title="\u200b")
    page, problems = context.new_page(), []
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(error))
    page.goto("")
    click(page, "Untitled note", "Feedsite", "Older notes", "An old question", "The right answer")
    expect(page.get_by_role("heading")).to_have_text("The right answer")
    click(page, "Topics", "Zone files")
    expect(page.locator("#notes li")).to_contain_text(["An old question"])
    click(page, "Topics")
    page.get_by_label("Go to a topic").fill("ZONE  FILES")
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading")).to_have_text("Notes on Zone files")
    assert problems == []
    assert page.goto("doc").status == 404
    click(page, "Notes", "An old question")


def test_what_is_taken_back_leaves_every_open_page(site, context):
    label, title, topic, evidence = (uuid4().hex for _ in range(4))
    author, other = site.register(label), site.register()
    note = site.post(author, title, topic=topic)
    reply = site.post(other, request=link(note))
    report = {"revision": reply["revision"], "outcome": "failed", "evidence": evidence}
    ok(site.http.post(f"/notes/{reply['id']}/reports", json=report, headers=author), 201)
    paths = ["", f"board?topic={topic}", f"threads/{note['id']}", f"threads/{reply['id']}"]
    tabs = [Tab(context, path) for path in [*paths, "topics"]]

    def shown(text):
        return [tab.shows(text) for tab in tabs]

    tabs[0].let_pass(SOON)
    assert (shown(label), shown(evidence)) == ([1, 1, 1, 1, 0], [0, 0, 1, 1, 0])
    site.python(
        "from notes import accounts, moderation; from notes.models import Account, Report;"
        f"accounts.erase_label(Account.objects.get(label='{label}'));"
        f"moderation.erase([Report.objects.get(evidence='{evidence}').pk])"
    )
    tabs[0].let_pass(LATER)
    assert not any(shown(label) + shown(evidence))
    assert (shown(title), shown(topic)) == ([1, 1, 1, 1, 0], [1, 1, 1, 0, 1])
    withdraw(site, author, note)
    tabs[0].let_pass(LATER)
    assert not any(shown(title) + shown(topic))
    expect(tabs[2].main).to_contain_text("This note was withdrawn")
    # Its page is now a 410, and still lists the reply.
    withdraw(site, other, reply)
    assert tabs[2].shows(reply["id"])
    tabs[0].let_pass(LATER)
    assert not tabs[2].shows(reply["id"])


def test_a_page_catches_up_after_a_lost_connection_and_a_new_epoch(site, context):
    auth = site.register()
    first, second = site.post(auth, "Before the outage"), site.post(auth, "Before the epoch")
    tab = Tab(context, "board")
    notice = tab.page.get_by_role("status")
    context.set_offline(True)
    withdraw(site, auth, first)
    tab.let_pass(LATER)
    expect(notice).to_contain_text("may be out of date")
    assert tab.shows("Before the outage")
    context.set_offline(False)
    tab.let_pass(LATER)
    expect(notice).to_be_hidden()
    assert not tab.shows("Before the outage")
    tab = Tab(context, "board")
    site.run("rotate_epoch", "--reason", "drill", "--no-input")
    tab.hear("resync")
    tab.let_pass(SOON)
    tab.hear("open", 2)
    tab.let_pass(SOON)
    withdraw(site, auth, second)
    tab.hear("message")
    tab.let_pass(SOON)
    assert not tab.shows("Before the epoch")


def test_a_hidden_tab_asks_for_nothing_until_it_is_shown(site, context):
    note = site.post(auth := site.register(), "While hidden")
    tab = Tab(context, "board")
    tab.page.evaluate(HIDE, True)
    withdraw(site, auth, note)
    tab.let_pass(LATER)
    assert (tab.seen("fetches"), tab.seen("message")) == (0, 0)
    tab.page.evaluate(HIDE, False)
    tab.let_pass(1)
    assert not tab.shows("While hidden")


def test_a_refusal_leaves_the_page_as_it_is_and_is_waited_out(site, context):
    site.post(site.register(), "Still here")
    tab = Tab(context, "board")
    page = {"content_type": "text/html", "body": '<main id="page">Too many</main>'}
    context.route(
        "**/board", lambda it: it.fulfill(status=429, headers={"Retry-After": "15"}, **page)
    )
    tab.let_pass(SOON + LATER)
    assert (tab.seen("fetches"), tab.shows("Still here")) == (1, True)


def test_a_press_on_a_link_outlasts_an_event(site, context):
    auth = site.register()
    site.post(auth, "Pressed")
    tab = Tab(context, "")
    tab.page.get_by_role("link", name="Pressed").hover()
    tab.page.mouse.down()
    site.post(auth, "Meanwhile")
    tab.let_pass(SOON)
    assert tab.seen("fetches") == 1
    tab.page.mouse.up()
    expect(tab.page.get_by_role("heading")).to_have_text("Pressed")


def test_a_busy_board_costs_few_requests_and_changes_only_what_differs(site, context):
    auth = site.register()
    site.post(auth, "Kept")
    tab = Tab(context, "")
    kept = tab.page.get_by_role("link", name="Kept").element_handle()
    kept.focus()
    for n in range(1, 10):
        site.post(auth, f"Busy {n}")
        tab.hear("message", n)
        tab.let_pass(1)
    assert tab.seen("fetches") <= 3
    tab.let_pass(SOON)
    assert tab.seen("streams") == 1
    assert kept.evaluate("link => link === document.activeElement")
    assert tab.shows("Busy 9")
    assert tab.main.inner_html() == Tab(context, "").main.inner_html()


def test_the_reference_says_why_it_could_not_load(context):
    refusal = {"code": "rate_limited", "message": "Try again in 5 s."}
    context.route("**/openapi.json", lambda it: it.fulfill(status=429, json=refusal))
    page = context.new_page()
    page.goto("docs")
    expect(page.locator("body")).to_contain_text("could not be loaded. Try again in 5 s.")
