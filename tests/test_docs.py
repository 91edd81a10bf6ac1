"""The manual names everything that users meet."""

import re

import pytest
from django.core.management import get_commands

from feedsite.directory.feeds import EVENT_FOR_STATE
from feedsite.directory.management.commands.directory import VERBS
from feedsite.directory.models import Binding, Claim, Delegation
from tests.support.environment import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CHANGELOG = ROOT / "CHANGELOG.md"


def found(pattern, *folders):
    files = [path for folder in folders for path in (ROOT / folder).rglob("*.py")]
    return {name for path in files for name in re.findall(pattern, path.read_text())}


SOURCE = ("changes", "notes", "feedsite")
EVENT_TYPES = {"binding.updated"} | {
    f"{kind}.{EVENT_FOR_STATE.get((kind, state), state)}"
    for kind, model in [("claim", Claim), ("delegation", Delegation), ("binding", Binding)]
    for state in model.State.values
}
MUST_NAME = {
    "site/settings.md": found(r'read\(\s*"([A-Z_]+)"', "feedsite"),
    "site/commands.md": {name for name, app in get_commands().items() if app.startswith(SOURCE)},
    "engine/feed-reference.md": found(r'id="(changes\.\w+)"', "changes"),
    "site/running-a-directory.md": set(VERBS),
    "site/directory-feed.md": EVENT_TYPES,
    "site/notes-feed.md": found(r'_change\("(\w+)"', "notes"),
    "site/api.md": found(r'code="(\w+)"', *SOURCE),
    "site/deploying.md": found(r'\(\s*"(feedsite_\w+)"', "feedsite"),
    "engine/production.md": found(r'\(\s*"(feedsite_\w+)"', "changes"),
}


@pytest.mark.parametrize("page", MUST_NAME)
def test_nothing_is_missing_from_its_page(page):
    text = (ROOT / "docs" / page).read_text()
    assert len(MUST_NAME[page]) >= 3
    assert {
        name for name in MUST_NAME[page] if not re.search(f"`{name}(_total)?[` ]", text)
    } == set()


def test_each_guarantee_names_a_test_that_exists():
    named = set(re.findall(r"`(test_\w+)`", (ROOT / "docs/engine/guarantees.md").read_text()))
    assert named
    assert named - found(r"def (test_\w+)", "tests") == set()


@pytest.mark.parametrize("page", [*PAGES, CHANGELOG], ids=lambda page: page.name)
def test_links_lead_somewhere_and_the_readme_lists_the_page(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists()
        if anchor:
            headings = re.findall("^#+ (.+)", linked.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", it.lower()).replace(" ", "-") for it in headings
            ]
    assert page.parent == ROOT or f"(docs/{page.name})" in PAGES[0].read_text()
