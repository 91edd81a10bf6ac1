import pytest
from django.contrib import admin
from django.contrib.admin.models import LogEntry

from changes.models import Confirmation
from notes import removals
from notes.models import Account, Flag, Note, Removal, Report
from tests.admin.forms import Form, list_url, listed, page_url, stored, verb_url, words
from tests.support.api import Author, get, ok, read_all, refused

pytestmark = pytest.mark.django_db

ALL = {"notes": "on", "reports": "on", "disable": "on"}


def flag(note, evidence="spam"):
    return stored(Flag, ok(Author().report(note, outcome="flag", evidence=evidence), 201))


def test_the_queue_goes_by_time_and_every_way_of_dealing_with_a_flag_empties_it(
    do, admin_client, alice, monkeypatch
):
    notes = [alice.post() for _ in range(4)]
    flags = [flag(note) for note in [*notes, notes[0]]]
    queue = listed(admin_client, Flag)
    assert [(it, it.open_flags) for it in queue] == list(
        zip(flags[::-1], [2, 1, 1, 1, 2], strict=True)
    )
    monkeypatch.setattr(admin.site.get_model_admin(Flag), "list_per_page", 3)
    assert listed(admin_client, Flag, before=flags[2].pk) == flags[1::-1]

    assert "Dismissed 2 flags." in do(stored(Note, notes[0]), "dismiss")
    assert "Dismissed 1 flag." in do([flags[1]], "dismiss")
    assert "Erased the text of 1 report." in do(flags[2], "erase")
    assert listed(admin_client, Note, flagged="yes") == [stored(Note, notes[3])]
    assert "Withdrew 1 note." in do([flags[3]], "withdraw")
    assert listed(admin_client, Flag) == listed(admin_client, Note, flagged="yes") == []
    assert "dismissed by admin" in words(admin_client.get(page_url(flags[1])))
    assert ok(get(f"/reports/{flags[1].uid}"))["evidence"] == "spam"


def test_erase_shows_the_text_and_then_the_report_is_marked_and_not_counted(admin_client, alice):
    report = flag(note := alice.post(), "rude words")
    before = ok(get(f"/reports/{report.uid}"))
    assert "1 report, 1 open flag" in words(admin_client.get(page_url(stored(Note, note))))
    form = Form(admin_client, verb_url(stored(Report, before), "erase"))
    assert (before["erased"], "rude words" in form.text) == (False, True)
    form.submit()
    assert ok(get(before["url"])) == before | {"evidence": "", "erased": True}
    assert "0 reports, 0 open flags" in words(admin_client.get(page_url(stored(Note, note))))


def test_ticked_notes_are_withdrawn_and_the_list_keeps_its_filter(admin_client, alice):
    notes = [alice.post(f"secret {n}", topic="spam") for n in range(4)]
    ticked = {"action": "withdraw", "index": 0}
    ticked["_selected_action"] = [stored(Note, note).pk for note in notes[:3]]
    form = Form(admin_client, admin_client.post(f"{list_url(Note)}?q=spam", ticked)["Location"])
    assert [f"secret {n}" in form.text for n in range(4)] == [True, True, True, False]
    alice.withdraw(notes[0])
    assert "Withdrew 2 notes. It did not apply to 1 other" in form.submit()
    assert form.response.redirect_chain == [(f"{list_url(Note)}?q=spam", 302)]
    assert [get(note["url"]).status_code for note in notes] == [410, 410, 410, 200]
    assert [item["type"] for item in read_all()[0]].count("withdrawal") == 3
    assert "secret" not in str([*LogEntry.objects.values(), *Confirmation.objects.values()])


def test_an_accounts_page_lists_its_posts_and_all_can_be_removed(do, admin_client, alice, bob):
    own, others = alice.post(), bob.post()
    report, answer = ok(alice.report(others, evidence="rude"), 201), ok(bob.report(own), 201)
    account = Account.objects.get(uid=alice.id)
    page = admin_client.get(page_url(account)).text
    assert (page_url(stored(Note, own)) in page, page_url(stored(Report, report)) in page) == (
        True,
        True,
    )
    assert "Withdrew 1 note and erased 1 report." in do(account, "remove_posts", **ALL)
    refused(get(own["url"]), 410, "withdrawn"), refused(get(answer["url"]), 404, "not_found")
    refused(alice.withdraw(own), 401, "unauthorized")
    assert (ok(get(report["url"]))["erased"], get(others["url"]).status_code) == (True, 200)


def test_a_long_removal_goes_on_in_chunks_and_spares_later_posts(do, alice, bob, monkeypatch):
    for name, value in [("CHUNK", 2), ("FIRST_SECONDS", 0), ("PAUSE_SECONDS", 0)]:
        monkeypatch.setattr(removals, name, value)
    for _ in range(5):
        alice.post(), alice.report(bob.post(), evidence="rude")
    page = do(Account.objects.get(uid=alice.id), "remove_posts", notes="on", reports="on")
    assert "Withdrew 2 notes and erased 0 reports so far." in page
    later = alice.post()
    removals.go_on()
    assert Removal.objects.values_list("withdrawn", "erased", "is_done").get() == (5, 5, True)
    assert [it["id"] for it in ok(get("/notes", actor_id=alice.id))["items"]] == [later["id"]]
    assert not Report.objects.exclude(evidence="").exists()


def test_search_takes_what_an_operator_has(admin_client, alice, bob):
    note = alice.post("Cheap Watches", topic="Offers")
    report = ok(bob.report(note, evidence="an advert"), 201)
    bob.post()
    for term in (note["url"], f"{note['url']}/reports", "offers", "p wat", "ALIC", alice.id):
        assert listed(admin_client, Note, q=term) == [stored(Note, note)], term
    for term in (report["url"], note["id"], bob.id, "Bob", "advert"):
        assert listed(admin_client, Report, q=term) == [stored(Report, report)], term
    assert listed(admin_client, Account, q="lic") == [Account.objects.get(uid=alice.id)]


@pytest.mark.parametrize(("term", "wanted"), [("", range(6)), ("odd", [1, 3, 5]), ("no", [])])
def test_older_is_offered_only_while_there_is_more_to_list_or_search(
    admin_client, alice, monkeypatch, term, wanted
):
    notes = [stored(Note, alice.post("an odd one" if n % 2 else "even")) for n in range(6)]
    monkeypatch.setattr(admin.site.get_model_admin(Note), "list_per_page", 3)
    monkeypatch.setattr(admin.site.get_model_admin(Note), "most_scanned", 2)
    pages, query = [], f"?q={term}"
    while query:
        listing = admin_client.get(list_url(Note) + query).context["cl"]
        pages, query = [*pages, listing.result_list], listing.older_url
    assert [note for page in pages for note in page] == [notes[n] for n in reversed(wanted)]
    assert len(pages) == (3 if term else 2)


def test_the_pages_of_a_note_and_of_its_flag_show_all_that_the_api_serves(admin_client, alice):
    sources = [f"https://example.com/{n}/{'x' * 300}" for n in range(20)]
    link = {"origin": "https://example.org/abuse-in-a-link", "revision": "more abuse"}
    texts = {"body": "<b>ody", "title": "a title", "topic": "a topic"}
    note = alice.post(**texts, context={"a": "context"}, sources=sources, request=link)
    for record in (stored(Note, note), flag(note), Report.objects.get()):
        page = words(admin_client.get(page_url(record)))
        assert all(it in page for it in [*sources, *link.values(), *texts.values(), '"context"'])


def test_withdrawn_notes_can_be_left_out_or_listed_alone(admin_client, alice):
    kept, gone = alice.post(), alice.post()
    alice.withdraw(gone)
    assert listed(admin_client, Note, state="published") == [stored(Note, kept)]
    assert listed(admin_client, Note, state="withdrawn") == [stored(Note, gone)]


def test_erase_label_says_what_pages_then_show(admin_client, alice):
    note, form = alice.post(), Form(admin_client, verb_url(Account.objects.get(), "erase_label"))
    assert "pages show the account's id in its place" in form.text
    form.submit()
    assert f">{alice.id}<" in get(f"/threads/{note['id']}").text


def test_a_flag_that_the_page_did_not_show_is_not_dismissed(admin_client, alice):
    flag(note := alice.post(), "the first")
    form = Form(admin_client, verb_url(stored(Note, note), "dismiss"))
    flag(note, "a later one")
    assert ("Nothing has been done yet" in form.submit(), "a later one" in form.text) == (
        True,
        True,
    )
    assert "Dismissed 2 flags." in form.submit()


def test_what_is_done_from_the_queue_is_in_the_history_of_the_report_or_note(
    do, admin_client, alice
):
    first, second = flag(note := alice.post()), flag(note)
    assert (
        listed(admin_client, Flag, q="alice")
        == listed(admin_client, Flag, q=alice.id)
        == [second, first]
    )
    do(first, "erase"), do(second, "withdraw")
    for record, what in [
        (Report.objects.get(pk=first.pk), "Erase text."),
        (first.note, "Withdraw note."),
    ]:
        assert f"admin {what}" in words(
            admin_client.get(page_url(record).replace("change", "history"))
        )
