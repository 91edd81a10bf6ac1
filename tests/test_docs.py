"""The manual names everything that users meet, and its two parts stand apart."""

import re

import pytest
from django.core.management import get_commands

from changes.conf import DEFAULTS
from feedsite.directory.feeds import EVENT_FOR_STATE
from feedsite.directory.management.commands.directory import VERBS
from feedsite.directory.models import Binding, Claim, Delegation
from tests.support.environment import ROOT

DOCS = ROOT / "docs"
PAGES = sorted(DOCS.rglob("*.md"))
ENGINE_PAGES = sorted((DOCS / "engine").glob("*.md"))
SITE_WORDS = (
    r"(?i:\b(notes?|board|spiffe|spire|bindings?|bundles?|nodes?|directory|topics?)\b|withdraw)"
    r"|`(serve|restore|backup)\b|\bfeedsite[ .]|FEEDSITE_|/healthz|/v1/|[ `]/changes[`?]"
)
EARLIER_RELEASE = r"(?i)\b0\.\d\.0\b|earlier release"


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
    "engine/feed-reference.md": found(r'id="(changes\.\w+)"', "changes")
    | {name for name, app in get_commands().items() if app.startswith("changes")},
    "site/running-a-directory.md": set(VERBS),
    "site/directory-feed.md": EVENT_TYPES,
    "site/notes-feed.md": found(r'_change\("(\w+)"', "notes"),
    "site/api.md": found(r'code="(\w+)"', *SOURCE),
    "site/deploying.md": found(r'\(\s*"(feedsite_\w+)"', "feedsite"),
    "engine/production.md": found(r'\(\s*"(feedsite_\w+)"', "changes"),
}


@pytest.mark.parametrize("page", MUST_NAME)
def test_nothing_is_missing_from_its_page(page):
    text = (DOCS / page).read_text()
    assert len(MUST_NAME[page]) >= 3
    assert {
        name for name in MUST_NAME[page] if not re.search(f"`{name}(_total)?[` ]", text)
    } == set()


def test_the_engines_pages_name_each_of_its_settings():
    text = "".join(page.read_text() for page in ENGINE_PAGES)
    assert {name for name in DEFAULTS if f"`CHANGES_{name}`" not in text} == set()


@pytest.mark.parametrize("part", ["engine", "site"])
def test_each_guarantee_names_a_test_that_exists(part):
    named = set(re.findall(r"`(test_\w+)`", (DOCS / part / "guarantees.md").read_text()))
    assert named
    assert named - found(r"def (test_\w+)", "tests") == set()


def name_of(page):
    return str(page.relative_to(ROOT))


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def links(page):
    """Each relative link's file and anchor."""
    return [
        ((page.parent / target).resolve() if target else page, anchor)
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page))
    ]


def anchors(page):
    headings = re.findall("^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", it.lower()).replace(" ", "-") for it in headings}


@pytest.mark.parametrize("page", [*sorted(ROOT.glob("*.md")), *PAGES], ids=name_of)
def test_every_link_and_anchor_resolves(page):
    assert [
        (file, anchor)
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ] == []


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_each_page_is_on_its_contents_page(page):
    is_top_level = page.parent == DOCS or page.name == "README.md"
    contents = (ROOT if is_top_level else page.parent) / "README.md"
    assert (page, "") in links(contents)


@pytest.mark.parametrize("page", ENGINE_PAGES, ids=name_of)
def test_the_engines_pages_leave_out_the_site_and_earlier_releases(page):
    text = page.read_text()
    assert [it[0] for it in re.finditer(SITE_WORDS, text)] == []
    assert re.findall(EARLIER_RELEASE, text) == []
    assert [file for file, _ in links(page) if file.is_relative_to(DOCS / "site")] == []


def test_each_page_that_the_source_names_exists():
    named = found(r"docs/[\w/-]+\.md", *SOURCE)
    assert named
    assert {name for name in named if not (ROOT / name).exists()} == set()
