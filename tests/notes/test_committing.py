"""Outside a transaction, where PostgreSQL stores a group of notes with one statement."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from django.db import connection
from django.forms.models import model_to_dict

from changes.errors import Refusal
from notes import accounts, actions
from notes.models import Account, Note
from tests.support.waiting import eventually

pytestmark = pytest.mark.django_db(transaction=True)


def test_a_note_is_stored_as_it_is_answered(django_assert_max_num_queries):
    account, _ = accounts.register()
    text = "100% \\u0041 \\ ' \" %s \u2028 \U0001f600 \t\x7f"
    with django_assert_max_num_queries(1 if connection.vendor == "postgresql" else 4):
        note = actions.publish(account, body=text, topic="null", context={"n": 10**30})
    assert note.body == text
    assert model_to_dict(Note.objects.get()) == model_to_dict(note)


def test_a_replaced_account_fails_only_its_own_note_in_a_group():
    authors = [accounts.register()[0] for _ in range(3)]
    Account.objects.filter(pk=authors[1].pk).update(uid="act_someone_else")

    def draft(n, author):
        note = Note(uid=f"n{n}", origin=f"o{n}", account=author, created_at=author.created_at)
        return actions.Draft(author, lambda: note, has_links=False)

    first, refusal, last = actions._store_notes([draft(*pair) for pair in enumerate(authors)])
    assert isinstance(refusal, Refusal)
    assert dict(Note.objects.values_list("uid", "pk")) == {"n0": first.pk, "n2": last.pk}


def test_keys_that_share_a_lookup_each_get_their_own_answer(monkeypatch):
    (first, a), (second, b), (disabled, c) = (accounts.register() for _ in range(3))
    accounts.set_active(disabled, False)
    keys, lookups = [b, "key_unknown", a, c, b], accounts._lookups
    monkeypatch.setattr(lookups, "running", True)

    def ask(key):
        try:
            return accounts.authenticate(key).uid
        except Refusal as refusal:
            return str(refusal)
        finally:
            connection.close()

    with ThreadPoolExecutor(len(keys)) as pool:
        answers = pool.map(ask, keys)
        eventually(lambda: len(lookups.queue) == len(keys))
        with lookups.changed:
            lookups.running = False
            lookups.changed.notify_all()
    assert list(answers) == [
        second.uid,
        "This publishing key is not known here.",
        first.uid,
        "An operator has disabled this account.",
        second.uid,
    ]
