"""Random histories, compared with a plain model of the table in docs/site/notes-feed.md."""

from dataclasses import dataclass

import pytest
from django.db import transaction
from hypothesis import given
from hypothesis import strategies as st

from tests.support.api import Author, identities, link, ok

TOPICS = {None: None, "dns": 1, " ＤＮＳ ": 1, "Straße x": 2, "STRASSE \t X": 2, "tls": 3}

index = st.integers(0, 5)
links = st.none() | st.tuples(index, st.sampled_from([True, True, False]))
steps = st.one_of(
    st.tuples(st.just("post"), index, st.sampled_from(list(TOPICS)), links, links),
    st.tuples(st.sampled_from(["report", "withdraw"]), index, index),
)


@dataclass
class Posted:
    shown: dict
    author: Author
    topic: int | None
    parents: list
    withdrawn: bool = False


def play(script, authors):
    notes, events, reported = [], [], set()
    for action, who, *rest in script:
        author = authors[who % len(authors)]
        if action == "post":
            topic, *wanted = rest
            fields, parents = {"topic": topic}, []
            for name, choice in zip(("derived_from", "request"), wanted, strict=True):
                if choice and notes:
                    parent, matches = notes[choice[0] % len(notes)], choice[1]
                    fields[name] = link(parent.shown) | ({} if matches else {"revision": "stale"})
                    parents += [parent] * matches
            mention = " ".join(note.shown["origin"] for note in notes[:1])
            notes.append(
                Posted(author.post(f"see {mention}", **fields), author, TOPICS[topic], parents)
            )
            events.append(("note", notes[-1].shown["id"], notes[-1], author))
        elif notes and not (note := notes[rest[0] % len(notes)]).withdrawn:
            if action == "withdraw":
                note.withdrawn = True
                events.append(
                    ("withdrawal", ok(note.author.withdraw(note.shown))["id"], note, None)
                )
            elif (author.id, note.shown["id"]) not in reported:
                reported.add((author.id, note.shown["id"]))
                events.append(("report", ok(author.report(note.shown), 201)["id"], note, author))
    return notes, events


def concerns(author, type, note, by):
    if type == "report":
        return author in (by, note.author)
    return author in [member.author for member in (note, *note.parents)]


@pytest.mark.django_db
@given(script=st.lists(steps, min_size=8, max_size=25), limit=st.sampled_from([1, 2, 3, 7, 500]))
def test_every_scope_matches_the_model_at_any_page_size(script, limit):
    with transaction.atomic():
        authors = [Author() for _ in range(3)]
        notes, events = play(script, authors)

        assert identities(limit=limit) == [(type, id) for type, id, *_ in events]
        for root in notes:
            expected = [(t, id) for t, id, note, _ in events if root in (note, *note.parents)]
            assert identities(thread=root.shown["id"], limit=limit) == expected
        for topic in filter(None, TOPICS):
            expected = [(t, id) for t, id, note, _ in events if note.topic == TOPICS[topic]]
            assert identities(topic=topic, limit=limit) == expected
        for author in authors:
            expected = [(t, id) for t, id, note, by in events if concerns(author, t, note, by)]
            assert identities(actor_id=author.id, limit=limit) == expected
        transaction.set_rollback(True)
