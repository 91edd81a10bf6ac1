"""A confirmation says whose posts it touches, shows them, and acts on no others."""

import pytest

from notes.admin import previews
from notes.models import Account, Flag, Note, Report
from tests.admin.forms import Form, stored, verb_url
from tests.support.api import Author, ok

pytestmark = pytest.mark.django_db

AGAIN = "Nothing has been done yet"


def flag(author, note, evidence="spam"):
    return stored(Flag, ok(author.report(note, outcome="flag", evidence=evidence), 201))


def test_each_destructive_confirmation_counts_its_authors(admin_client, alice, bob):
    carol, posted = Author("carol"), [alice.post(), alice.post(), bob.post()]
    flags = [flag(carol, posted[0], "first"), flag(carol, posted[1]), flag(bob, posted[0], "third")]
    notes, reports = [stored(Note, it) for it in posted], list(Report.objects.all())
    account = notes[0].account
    for target, verb, *said in [
        (notes[2], "withdraw", "1 author, who wrote 1 note."),
        (notes, "withdraw", "3 authors: 2 who wrote 3 notes, and 1 whose reports", "first"),
        (flags, "withdraw", "3 authors: 1 who wrote 2 notes, and 2 whose reports", "third"),
        (notes, "dismiss", "2 authors, who wrote 3 flags.", "first"),
        (flags[:2], "dismiss", "1 author, who wrote 2 flags.", "first"),
        (reports, "erase", "2 authors, who wrote 3 reports.", "third"),
        (account, "remove_posts", "3 authors.", "2 published notes", "first", "third"),
        (flags[0].account, "remove_posts", "1 author, who has: 0 published notes 2 reports"),
        (account, "erase_label", "1 author, who has: 2 published notes"),
    ]:
        text = Form(admin_client, verb_url(target, verb)).text
        assert f"touches {said[0]}" in text
        assert [it for it in said if it not in text] == []


@pytest.mark.parametrize(
    ("model", "verb"),
    [(Note, "withdraw"), (Note, "dismiss"), (Flag, "withdraw"), (Account, "remove_posts")],
)
def test_a_report_that_arrives_after_a_shortened_preview_makes_it_ask_again(
    admin_client, alice, monkeypatch, model, verb
):
    monkeypatch.setattr(previews, "MOST_REPORTS_SHOWN", 1)
    note = alice.post()
    first, _ = flag(Author(), note), flag(Author(), note)
    target = {Note: first.note, Flag: first, Account: first.note.account}[model]
    form = Form(admin_client, verb_url(target, verb))
    assert "These are 1 of 2 reports." in form.text
    flag(Author(), note, "a later one")
    untouched = Report.objects.filter(is_erased=False, dismissed_at=None)
    assert AGAIN in form.submit(notes="on")
    assert ("a later one" in form.text, untouched.count()) == (True, 3)
    form.submit(notes="on")
    assert untouched.count() == 0


def test_an_account_that_keeps_posting_can_still_be_removed(admin_client, alice):
    form = Form(admin_client, verb_url(stored(Note, alice.post()).account, "remove_posts"))
    assert "That includes what it posts before you confirm." in form.text
    alice.post()
    assert "Withdrew 2 notes" in form.submit(notes="on")
