"""A link from a record leads to a filter, which nothing widens."""

import html
import re

import pytest
from django.contrib import admin

from changes.models import Event, HeldRecord
from notes.models import Account, Flag, Note, Report
from tests.admin.forms import Form, list_url, listed, page_url, stored, words
from tests.support.api import get, ok, read_all

pytestmark = pytest.mark.django_db


def links(client, record, text):
    found = re.findall(f'href="([^"]*)">{text}</a>', client.get(page_url(record)).text)
    return [html.unescape(url) for url in found]


def rows(client, url):
    return client.get(url).context["cl"].result_list


def test_select_all_from_an_accounts_link_spares_those_who_mention_it(admin_client, alice, bob):
    own = [alice.post(), alice.post()]
    others = [bob.post(title=f"Beware of {alice.id}"), bob.post(topic=alice.id)]
    [url] = links(admin_client, Account.objects.get(uid=alice.id), "Show them in their list")
    assert f"Filtered by author: alice ({alice.id})" in words(admin_client.get(url))
    ticked = {"action": "withdraw", "index": 0, "select_across": 1}
    ticked["_selected_action"] = [note.pk for note in rows(admin_client, url)]
    form = Form(admin_client, admin_client.post(url, ticked)["Location"])
    assert "This touches 1 author, who wrote 2 notes." in form.text
    assert "Withdrew 2 notes." in form.submit()
    assert form.response.redirect_chain == [(url, 302)]
    assert [get(note["url"]).status_code for note in own + others] == [410, 410, 200, 200]


def test_a_ticked_record_outside_the_filter_is_left_out(admin_client, alice, bob):
    own, other = (stored(Note, author.post()) for author in (alice, bob))
    ticked = {"action": "withdraw", "index": 0, "_selected_action": [own.pk, other.pk, "x"]}
    url = admin_client.post(f"{list_url(Note)}?account={alice.id}", ticked)["Location"]
    form = Form(admin_client, url)
    assert "Left out 2 ticked records" in form.text
    form.submit()
    assert list(Note.objects.filter(is_withdrawn=True)) == [own]


def test_links_to_reports_show_those_that_were_counted(admin_client, alice, bob):
    note, other = bob.post(), bob.post()
    own = stored(Report, ok(alice.report(note), 201))
    ok(bob.report(other, evidence=f"Like {alice.id} on {note['id']}"), 201)
    erased = stored(Report, ok(alice.report(other), 201))
    Form(admin_client, f"{list_url(Report)}{erased.pk}/do/erase/").submit()
    for record in (own.account, own.note):
        [url] = links(admin_client, record, "Show them in their list")
        assert rows(admin_client, url) == [own]


def test_a_filter_survives_search_and_paging(admin_client, alice, bob, monkeypatch):
    monkeypatch.setattr(admin.site.get_model_admin(Note), "list_per_page", 2)
    monkeypatch.setattr(admin.site.get_model_admin(Note), "most_scanned", 4)
    own = [stored(Note, alice.post(title="an offer")) for _ in range(3)][::-1]
    for _ in range(5):
        bob.post(title="an offer")
    page = admin_client.get(list_url(Note), {"account": alice.id, "q": "offer"})
    assert f'<input type="hidden" name="account" value="{alice.id}">' in page.text
    assert page.context["cl"].result_list == own[:2]
    assert rows(admin_client, list_url(Note) + page.context["cl"].older_url) == own[2:]
    assert listed(admin_client, Note, account=alice.id, q=bob.id) == []


def test_a_bad_parameter_empties_the_list_and_is_named(admin_client, alice, bob):
    bob.report(alice.post(), outcome="flag"), read_all()
    HeldRecord.objects.create(id=5, feed="notes", cause=0, since=0, retry_at=0, timeouts=0)
    for model, queries in {
        Note: f"account=act_x account= account={bob.id}&account={alice.id} flagged= flagged=no",
        Report: "note=note_x note= account=1 outcome__exact=x outcome__exact=",
        Event: "record= subject= feed= type=x audience=x time=x time= before=x",
        HeldRecord: "feed= before=x",
        Flag: "before=x",
    }.items():
        assert listed(admin_client, model)
        for query in [*queries.split(), "q=%00", "before=%00"]:
            page = admin_client.get(f"{list_url(model)}?{query}")
            named = "NUL" if "%00" in query else query.partition("&")[0]
            assert named in page.context["cl"].error in words(page), query
            assert page.context["cl"].result_list == [], query


def test_links_to_events_are_filters(admin_client, alice, bob):
    note = alice.post()
    report = stored(Report, ok(bob.report(note), 201))
    alice.withdraw(note), alice.post(), read_all()
    for record, name, types in [
        (report.note, "subject", {"note", "report", "erasure", "withdrawal"}),
        (report.note.withdrawal, "record", {"note", "withdrawal"}),
        (report, "record", {"report", "erasure"}),
    ]:
        [url] = links(admin_client, record, "Show in the event browser")
        assert f"Filtered by {name}: " in words(admin_client.get(url))
        assert sorted(event.type for event in rows(admin_client, url)) == sorted(types)
        for type in types:
            [event] = rows(admin_client, f"{url}&type={type}&feed=notes")
            assert event.type == type
    [url] = links(admin_client, event, note["id"])
    assert url == f"{list_url(Event)}?subject={note['id']}"


def test_an_erasure_links_to_its_report_and_is_found_by_its_id(do, admin_client, alice, bob):
    other, report = (stored(Report, ok(bob.report(alice.post()), 201)) for _ in range(2))
    do(report, "erase"), do(other, "erase")
    item = next(it for it in read_all(include="record")[0] if it["type"] == "erasure")
    erasure = Event.objects.get(position=item["sequence"])
    assert links(admin_client, erasure, f"[^<]*of the report {report.uid}") == [page_url(report)]
    for term in (item["id"], item["url"]):
        assert [it.type for it in listed(admin_client, Event, q=term)] == ["erasure", "report"]
        assert listed(admin_client, Event, q=term, audience="extra") == [erasure]
