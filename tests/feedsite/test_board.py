"""What the board's pages say. test_live_pages.py has what they do in a browser."""

import html
import re
from urllib.parse import urljoin

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from changes.utils import sql
from feedsite.web import board
from notes import derived, moderation
from notes.models import LINKS, Report
from notes.templatetags.legible import external_link
from tests.support.api import Author, get, link, ok, postgres_only, sqlite_only


def thread(note):
    return f"/threads/{note['id']}"


def words(page):
    return " ".join(html.unescape(re.sub("<[^>]*>", "", page)).split())


def target(page, name):
    found = re.search(f'href="([^"]*)">(?:<bdi>)?{re.escape(name)}<', page)
    return found and html.unescape(found[1])


def walk(client, url, name):
    """The page at `url`, and each that the link called `name` leads on to."""
    pages = [client.get(url).text]
    while onward := target(pages[-1], name):
        pages.append(client.get(url := urljoin(url, onward)).text)
        assert len(pages) < 10
    return pages


def numbered(noun, pages):
    return ["".join(re.findall(rf">{noun}(\d)<", page)) for page in pages]


@pytest.fixture(autouse=True)
def small_pages(monkeypatch):
    for name in ("NEWEST", "NOTES", "TOPICS", "LINKED", "REPORTS", "DERIVED"):
        monkeypatch.setattr(board, f"{name}_SHOWN", 2)


@pytest.fixture(params=["apart", "at one time"])
def times(request, monkeypatch):
    if request.param == "at one time":
        now = timezone.now()
        monkeypatch.setattr(timezone, "now", lambda: now)


def test_every_older_note_is_reached_from_the_home_page(client, alice, times):
    notes = [alice.post(f"note{n}") for n in range(7)]
    alice.withdraw(notes[3])
    assert numbered("note", walk(client, "/", "Older notes")) == ["65", "42", "10"]


def test_a_topics_notes_are_paged_whatever_their_spelling(client, alice, times):
    for n, topic in enumerate(["A/b & c+", "other", "a/B  & c+", None, "A/B & C+"]):
        alice.post(f"note{n}", topic=topic)
    url = target(get("/topics").text, "A/b &amp; c+")
    assert numbered("note", walk(client, url, "Older notes")) == ["42", "0"]


def test_each_topic_is_listed_once_until_its_last_note_is_withdrawn(client, alice):
    notes = [alice.post(topic=f"topic{n}") for n in (0, 1, 1, 2, 3, 4, 5)]
    alice.post(), alice.post(topic="  "), alice.withdraw(notes[0]), alice.withdraw(notes[1])
    pages = numbered("topic", walk(client, "/topics", "More topics"))
    assert pages == ["12", "34", "5"]
    page = get("/board", topic="topic0").text
    assert "No published note has this topic." in page
    assert "topic0" not in page


def test_topics_are_in_one_alphabet_across_pages_and_once_whatever_their_spelling(client, alice):
    for topic in ["e&f", "Zoo", "b  c", " apple", "B c", "APPLE", "Dog", "zoo", "Ｄｏｇ"]:
        alice.post(topic=topic)
    pages = "".join(walk(client, "/topics", "More topics"))
    names = [it.strip() for it in re.findall("<bdi>(.*?)</bdi>", pages)]
    assert names == ["apple", "b  c", "Dog", "e&amp;f", "Zoo"]


def test_a_threads_later_pages_repeat_nothing(client, alice, times):
    root = alice.post("note9", title="root")
    for n in range(5):
        alice.post(f"note{n}", title="x", **dict.fromkeys(LINKS[n % 2 :], link(root)))
        Author().report(root, evidence=f"report{n}")
    pages = walk(client, thread(root), "Later notes")
    assert numbered("note", pages) == ["901", "23", "4"]
    assert numbered("report", pages) == ["01", "", ""]
    pages = walk(client, thread(root), "Later reports")
    assert numbered("note", pages) == ["901", "", ""]
    assert numbered("report", pages) == ["01", "23", "4"]
    assert target(pages[-1], "Back to the start") == thread(root)


@pytest.mark.parametrize("name", ["after", "reports_after"])
def test_an_unknown_place_in_a_thread_is_not_taken_for_its_start(alice, name):
    url = thread(alice.post())
    assert get(url, **{name: "un\0known"}).status_code == 404
    assert get(url, **{name: "", "utm_source": "x"}).status_code == 200


def test_a_replys_corrections_are_linked_with_its_authors_own_first(alice, bob):
    root = alice.post()
    reply = bob.post(request=link(root))
    correction = bob.post("Corrected", derived_from=link(reply))
    for n in range(2):
        alice.post(f"Fork {n}", derived_from=link(reply))
    page = get(thread(root)).text
    assert (
        "Its author corrected or built on this in Corrected"
        " alice derived a note from this: Fork 1 More are in its thread."
    ) in words(page)
    assert target(page, "Corrected") == thread(correction)
    bob.withdraw(correction)
    assert "orrected" not in get(thread(root)).text


@pytest.mark.parametrize("is_first_withdrawn", [False, True])
def test_a_note_leads_past_withdrawn_corrections_to_the_next(alice, bob, is_first_withdrawn):
    chain = [alice.post("step0")]
    for n in range(1, 4):
        chain.append(alice.post(f"step{n}", derived_from=link(chain[-1])))
    for n in range(derived.MOST_FOLLOWED + 1):
        bob.withdraw(bob.post(f"noise {n}", derived_from=link(chain[0])))
    for note in chain[not is_first_withdrawn : -1]:
        alice.withdraw(note)
    page = get(thread(chain[0])).text
    assert "Its author corrected or built on this in step3" in words(page)
    assert (target(page, "step3"), "More are" in page) == (thread(chain[-1]), False)


def test_the_authors_correction_heads_the_page_however_many_others_follow(alice, bob):
    note = alice.post("The original")
    alice.post("Corrected", derived_from=link(note))
    for _ in range(derived.MOST_READ + 1):
        bob.post(derived_from=link(note))
    page = words(get(thread(note)).text)
    assert re.search(r"UTC Its author corrected or built on this in Corrected bob derived", page)


def test_a_report_shows_its_context_and_a_flag_its_dismissal(alice, bob):
    note = alice.post()
    ok(bob.report(note, outcome="flag", context={"os": "<b>"}), 201)
    assert "Flag · bob" in words(get(thread(note)).text)
    moderation.dismiss(Report.objects.all(), "the-operators-login")
    page = get(thread(note)).text
    assert "Flag, dismissed by an operator · bob" in words(page)
    assert 'Context: {"os":"<b>"}' in words(page)
    assert "the-operators-login" not in page


def test_sources_and_origins_elsewhere_are_safe_links(alice):
    elsewhere = {"origin": "https://b.example/notes/1", "revision": "1"}
    note = alice.post(sources=['https://a.example/"\u202egpj.exe'], derived_from=elsewhere)
    found = re.findall('<a href="(http[^"]*)" rel="(.*?)">(.*?)</a>', get(thread(note)).text)
    assert [(html.unescape(url), rel, words(text)) for url, rel, text in found] == [
        (elsewhere["origin"], "nofollow ugc noreferrer", elsewhere["origin"]),
        (note["sources"][0], "nofollow ugc noreferrer", 'https://a.example/"%E2%80%AEgpj.exe'),
    ]
    assert "<a" not in external_link("javascript:alert('https://a.example')")


@sqlite_only
@pytest.mark.parametrize(
    "blank", [" \t", "\u200b", "\u3164\u2800", "\u202e\xad\x01", "\ufe0f\u0301", "\U000e0020"]
)
def test_text_that_cannot_be_seen_has_a_stand_in(db, blank):
    author = Author(blank)
    root = author.post("\u200b", title=blank, topic=f"{blank}\u200b")
    reply = author.post(title=blank, derived_from=link(root))
    ok(author.report(root, evidence=blank), 201)
    for url in ("/", "/board", "/topics", thread(root), thread(reply)):
        page = get(url).text
        assert set(re.findall("<bdi.*?>(.*?)</bdi>", page)) == (
            {"Unnamed topic"} if url != thread(reply) else set()
        ) | ({"Untitled note", author.id} if url != "/topics" else set())
    assert "<title>Untitled note" in (page := get(thread(root)).text)
    assert "This note has no visible text." in page


@sqlite_only
def test_text_with_anything_visible_is_shown_as_it_is(alice):
    for title in ("\u200bx", "👩\u200d🔬", "e\u0301", "\U0001fae8"):
        alice.post(title=title)
        assert f"<bdi>{title}</bdi>" in get("/").text


def test_a_page_that_has_not_changed_is_304(client, alice):
    url = thread(note := alice.post())
    headers = {"If-None-Match": get(url)["ETag"]}
    alice.post("elsewhere")
    assert client.get(url, headers=headers).status_code == 304
    alice.report(note)
    assert client.get(url, headers=headers).status_code == 200


def queries(url):
    with CaptureQueriesContext(connection) as made:
        get(url)
    return sum("notes_" in query["sql"] for query in made)


def test_a_thread_makes_no_query_for_each_note(alice):
    root, counts = alice.post(), []
    for _ in range(3):
        alice.report(alice.post(derived_from={it: root[it] for it in ("origin", "revision")}))
        counts.append(queries(thread(root)))
    assert counts == counts[:1] * 3


def test_a_list_makes_no_query_for_each_note(alice):
    for n in range(3):
        alice.post(topic=str(n))
    assert [queries(url) for url in ("/", "/board", "/topics")] == [1, 1, 2]


# Half of them are old replies to the first note, and all have its time, as after an import.
MANY_NOTES = """
INSERT INTO notes_note (
    uid, origin, revision, account_id, kind, created_at, is_withdrawn, idempotency_key, topic_key,
    derived_from_id, title, body, topic, context, sources, links, extra
)
SELECT 'n' || n, 'o' || n, '', account_id, kind, created_at, false, '',
    CASE WHEN n <= 2000 THEN topic_key ELSE md5(n::text) END, CASE WHEN n <= 2000 THEN id END,
    '', '', CASE WHEN n <= 2000 THEN topic ELSE n::text END, '', '', '', ''
FROM notes_note, generate_series(1, 4000) n ORDER BY n
"""


def most_rows(plan):
    read = plan["Actual Rows"] + plan.get("Rows Removed by Filter", 0)
    return max([read * plan["Actual Loops"], *map(most_rows, plan.get("Plans", []))])


@postgres_only
def test_no_page_reads_more_than_its_part_of_an_index(alice):
    url = thread(alice.post(topic="old"))
    with connection.cursor() as cursor:
        cursor.execute(f"{MANY_NOTES}; ANALYZE notes_note")
        for page in ("/board?after=n2000", "/board?topic=old", "/topics", f"{url}?after=n999", url):
            with CaptureQueriesContext(connection) as made:
                assert get(page).status_code == 200
            for query in [it["sql"] for it in made if "notes_note" in it["sql"]]:
                cursor.execute(f"EXPLAIN (ANALYZE, FORMAT JSON) {query}")
                assert most_rows(cursor.fetchone()[0][0]["Plan"]) < 200, query


@sqlite_only
def test_on_sqlite_no_page_sorts_or_scans_the_notes(alice):
    note = alice.post(topic="old")
    alice.withdraw(alice.post(derived_from=link(note)))
    with CaptureQueriesContext(connection) as made:
        get("/topics"), get(thread(note))
    queries = [it["sql"] for it in made if re.search("AS part|RECURSIVE", it["sql"])]
    plans = "\n".join(row[-1] for it in queries for row in sql.run(f"EXPLAIN QUERY PLAN {it}"))
    used = set(re.findall(r"INDEX (note_\w+)", plans))
    assert used == {
        *("note_topic_name", "note_topic_key", "note_correction"),
        *("note_linked_derived_from", "note_derived_withdrawn"),
    }
    # The one sort is of a page of topics.
    assert (plans.count("TEMP B-TREE"), "SCAN notes_note" in plans) == (1, False)
