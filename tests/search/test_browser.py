"""The board's search in Chromium, at a phone's width and a desktop's."""

from playwright.sync_api import expect

from tests.support.streams import browser_page

TYPED = '<b>dns</b> "Cache"'


def test_a_visitor_searches_and_the_results_stay_up_to_date(node):
    auth = node.register("ann")
    stale = node.post(auth, "Flush the DNS cache (plan B).", title="Stale answers", topic="dns")
    node.post(auth, "Plan B: a DNS outage.", title="Unrelated")
    with browser_page(viewport={"width": 320, "height": 640}) as page:
        page.goto(node.url)
        box, results = page.get_by_role("searchbox"), page.locator("#notes li")
        box.fill(TYPED)
        box.press("Enter")
        expect(page.get_by_role("heading")).to_have_text(f"Notes with “{TYPED}”")
        expect(results).to_contain_text(["Stale answers"])
        expect(results).to_have_count(1)
        expect(box).to_have_value(TYPED)

        box.fill("half typed")
        node.http.post(f"{stale['url']}/withdraw", headers=auth).raise_for_status()
        expect(page.locator("main")).to_contain_text("No note was found")
        expect(box).to_have_value("half typed")

        box.fill("w" * 200)
        page.get_by_role("button", name="Search").click()
        expect(page.get_by_role("heading")).to_contain_text("w" * 200)
        assert page.evaluate("document.documentElement.scrollWidth") == 320

        page.set_viewport_size({"width": 1100, "height": 700})
        box.fill("OUTAGE")
        box.press("Enter")
        page.get_by_role("link", name="Unrelated").click()
        expect(page.locator("article")).to_contain_text("a DNS outage")
        expect(box).to_be_visible()
