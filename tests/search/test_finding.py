"""What a search finds. Both databases must give these same answers."""

import random

import pytest

from notes import moderation
from notes.models import Note
from notes.search import terms
from notes.search.backends import store
from notes.transfer.lines import MAX_TEXT
from tests.admin.forms import list_url, listed, words
from tests.search.searching import found, index, line, load
from tests.support.api import get, link, ok, refused

pytestmark = pytest.mark.django_db

LONG = "x" * 5000
# A body, the searches that find it, and some that do not.
CASES = [
    ("The DNS_cache isn't stale.", ["dns CACHE", "stale, the", "isn't"], ["cach", "stales"]),
    ("Straße ΟΔΟΣ Привет İzmir", ["STRASSE", "οδος", "пРИВЕТ", "izmir"], ["прив"]),
    ("cafe\u0301 \ufb01ne hy\xadphen", ["CAFÉ", "fine", "hyphen"], ["cafe", "phen"]),
    ("किताब مَرْحَبًا", ["किताब", "مَرْحَبًا"], ["क", "कताब"]),
    ("東京都のnginx設定です。", ["東京", "京", "nginx", "設定 京都", "の"], ["京東", "大阪"]),
    ("ภาษาไทยง่าย 서울에서", ["ไทย", "서울"], ["ลาว", "울서"]),
    (f"{LONG} {'y' * 199}a", ["y" * 199 + "a"], ["x" * 200, "y" * 199 + "b"]),
    ("this or not that", ["this OR that", "NOT that", '"that this"', "-that", "that*"], ["th*"]),
    ("near tokens", ["NEAR(tokens)", "tokens:near", "!near & 'tokens' \\"], ["near | absent"]),
    ("🙂 * _", [], ["🙂", "*", '"', "_", "kind note"]),
]


def test_words_are_whole_in_any_case_and_script_and_never_operators(alice):
    ids = [alice.post(body, title="-")["id"] for body, _, _ in CASES]
    index()
    expected = {q: [id] for id, (_, hits, _) in zip(ids, CASES, strict=True) for q in hits}
    expected |= {q: [] for _, _, misses in CASES for q in misses}
    assert {q: found(q) for q in expected} == expected


def test_only_the_title_and_body_are_searched(alice):
    other = {"topic": "gamma", "context": {"a": "gamma"}, "sources": ["https://gamma.example/"]}
    note = alice.post("beta", title="alpha", **other)
    index()
    assert (found("alpha beta"), found("gamma")) == ([note["id"]], [])


def test_the_largest_notes_are_indexed(alice, tmp_path):
    dice = random.Random(1)
    han = "".join(chr(dice.randrange(0x4E00, 0x9FFF)) for _ in range(MAX_TEXT))
    posted = alice.client.post("/notes", han[-21_800:].encode(), "text/plain").json()["id"]
    spaced = " ".join(f"{n:x}" for n in range(26_000))
    load(tmp_path, lines := [line(han), line(spaced)])
    index()
    assert found(han[-4:])[0] == posted
    assert found(han[:4]) == [lines[0]["id"]]
    assert found(spaced[-9:]) == [lines[1]["id"]]


def test_a_search_past_a_limit_is_refused(client):
    most = " ".join(map(str, range(terms.MOST_WORDS)))
    assert found(most) == found("x" * terms.MOST_CHARACTERS) == []
    for q, cause in [(f"{most} more", "12 words"), ("x" * 201, "200 characters")]:
        refused(get("/notes", q=q), 400, "invalid_parameter", cause)
        page = client.get("/board", {"q": q}, headers={"Accept": "text/html"})
        assert (page.status_code, cause in page.text) == (400, True)
    refused(get("/notes", q=" "), 400, "invalid_parameter", "empty")


@pytest.mark.parametrize("seed", range(3))
def test_it_agrees_with_a_plain_model(seed, small_blocks, tmp_path):
    dice, vocabulary = random.Random(seed), ["ab", "abc", "été", "ωμέγα", "or", "7"]
    choices = {"topic": ["t", "u"], "actor_id": ["act_a", "act_b"], "kind": ["note", "request"]}
    notes, gone = [], set()

    def some_words(most):
        return dice.sample(vocabulary, dice.randint(1, most))

    def spell(words):
        return dice.choice([" ", ", ", "\n"]).join(dice.choice([it, it.upper()]) for it in words)

    def check(q, filters):
        matching = [
            (note["created_at"], number, note["id"])
            for number, (note, has, threads) in enumerate(notes)
            if note["id"] not in gone and has >= set(q)
            if all(it in threads if by == "thread" else note[by] == it for by, it in filters)
        ]
        expected = [id for *_, id in sorted(matching, reverse=True)]
        assert found(spell(q), limit=dice.choice([2, 5, 100]), **dict(filters)) == expected

    for _ in range(3):
        for _ in range(25):
            has, fields = some_words(5), {name: dice.choice(it) for name, it in choices.items()}
            # Times that are equal, in order, or shuffled.
            seconds = [0, len(notes) // 3, dice.randrange(20)][seed]
            note = line(spell(has), seconds, **fields)
            threads = {note["id"]}
            if notes and dice.random() < 0.4:
                note["derived_from"] = link(parent := dice.choice(notes[:2])[0])
                threads.add(parent["id"])
            notes.append((note, set(has), threads))
        load(tmp_path, [note for note, _, _ in notes[-25:]])
        index()
        gone |= {note["id"] for note, _, _ in dice.sample(notes, 5)}
        moderation.withdraw(Note.objects.filter(uid__in=gone).values_list("pk", flat=True), "op")
        filters = [(name, it) for name in choices for it in choices[name]]
        filters += [("thread", notes[0][0]["id"]), ("actor_id", "act_nobody")]
        for _ in range(12):
            check(some_words(3), dict(dice.sample(filters, dice.randint(0, 2))).items())


def test_a_page_reads_few_blocks_after_a_shuffled_import(small_blocks, tmp_path, monkeypatch):
    notes = [line("common former" if n < 30 else "common", n) for n in range(120)]
    # These must not take the notes that they are linked to out of order.
    replies = [line("reply", it, derived_from=link(notes[-1 - it])) for it in range(0, 12, 2)]
    load(tmp_path, random.Random(1).sample(notes + replies, 126))
    index()
    matches, read = store.matches, []
    monkeypatch.setattr(store, "matches", lambda *it: read.append(matches(*it)) or read[-1])
    for q, after, expected in [("common", 120, 119), ("former", 120, 29), ("common", 60, 59)]:
        read.clear()
        params = {"after": notes[after]["id"]} if notes[after:] else {}
        page = ok(get("/notes", q=q, limit=2, **params))
        assert [it["id"] for it in page["items"]] == [notes[expected - n]["id"] for n in (0, 1)]
        # Of 16 blocks. A later page also reads those of the replies.
        assert sum(map(bool, read)) <= (5 if params else 2)


def test_the_board_pages_through_a_search_within_a_topic(alice, client, monkeypatch):
    monkeypatch.setattr("feedsite.web.board.NOTES_SHOWN", 1)
    for title, topic in [("first a&b", "dns"), ("second", "dns"), ("a&b", "x"), ("b a", "dns")]:
        alice.post(title, topic=topic)
    index()
    page = client.get("/board", {"q": "a&b", "topic": "DNS"})
    assert "Notes on dns with “ a&b ” b a" in words(page)
    older = page.text.partition('id="older" href="')[2].partition('"')[0].replace("&amp;", "&")
    page = client.get(f"/board{older}")
    assert "first a&b" in words(page)
    assert 'id="older"' not in page.text
    assert 'href="/board?q=a%26b&amp;topic=dns"' in page.text


def test_the_admin_finds_words_and_links(alice, bob, admin_client):
    def search(q, **filters):
        return [note.uid for note in listed(admin_client, Note, q=q, **filters)]

    innocent = alice.post("https://shop.example/ has no pills", title="What to buy")
    spam = bob.post("See (HTTP://Pills.example/buy?ref=1).", title="Cheap")["id"]
    cited = bob.post("Trust me", sources=["https://pills.example/buy/now"])["id"]
    other = bob.post("https://pills.example/buyers", title="Other")["id"]
    assert "being built" in words(admin_client.get(list_url(Note), {"q": "pills"}))
    index()
    assert search("https://pills.example/buy") == [cited, spam]
    assert search("https://pills.example/buy?ref=1") == [spam]
    assert search("https://pills.example/") == [other, cited, spam]
    assert search("https://elsewhere.example/buy") == []
    assert search(innocent["url"]) == search("hat to bu") == [innocent["id"]]
    assert search("PILLS") == [other, spam, innocent["id"]]
    assert search("pills", account=alice.id) == [innocent["id"]]
    too_long = admin_client.get(list_url(Note), {"q": "x" * 201})
    assert "Bodies were not searched" in words(too_long)


def test_the_admin_pages_through_notes_of_any_age(
    admin_client, small_blocks, tmp_path, monkeypatch
):
    monkeypatch.setattr("changes.admin.lists.ListAdmin.most_scanned", 5)
    monkeypatch.setattr("changes.admin.lists.ListAdmin.list_per_page", 4)
    load(tmp_path, lines := [line("old" if n < 20 and n % 2 else "new") for n in range(40)])
    index()
    ids, query = [], "?q=old"
    while query:
        page = admin_client.get(list_url(Note) + query).context["cl"]
        ids, query = ids + [note.uid for note in page.result_list], page.older_url
    assert ids == [it["id"] for it in reversed(lines) if it["body"] == "old"]
