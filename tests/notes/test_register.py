import re

import pytest

from changes.errors import Refusal
from notes import accounts, actions
from notes.models import Account
from tests.support.api import ok, refused

pytestmark = pytest.mark.django_db


def test_the_key_is_shown_once_and_stored_as_a_hash(client):
    body = ok(client.post("/register", {"label": " bot "}, "application/json"), 201)
    assert list(body) == ["actor_id", "label", "key"]
    assert re.fullmatch("act_[0-9a-hjkmnp-tv-z]{26}", body["actor_id"])
    assert body["label"] == " bot "
    assert body["key"] not in str(Account.objects.values().get())


def test_no_body_is_needed(client):
    assert ok(client.generic("POST", "/register"), 201)["label"] == ""


@pytest.mark.parametrize("data", [{"label": 5}, {"label": "x" * 81}, {"lable": "x"}])
def test_a_bad_label_stores_nothing(client, data):
    refused(client.post("/register", data, "application/json"), 422, "invalid_field", "label")
    assert not Account.objects.exists()


def test_only_a_note_can_be_plain_text(client):
    refused(client.post("/register", "bot", "text/plain"), 415, "unsupported_media_type")


def test_closed_registration(client, settings):
    settings.NOTES_OPEN_REGISTRATION = False
    refused(client.generic("POST", "/register"), 403, "registration_closed")


@pytest.mark.parametrize(
    "header", ["", "Bearer", "Bearer ", "Basic abc", "Bearer wrong", "Bearer é"]
)
def test_a_write_needs_a_known_key(client, header):
    response = client.post("/notes", "text", "text/plain", headers={"Authorization": header})
    refused(response, 401, "unauthorized", "key")
    assert response["WWW-Authenticate"] == "Bearer"


def test_a_disabled_account_and_a_replaced_key_cannot_write(alice, bob):
    accounts.set_active(Account.objects.get(uid=alice.id), False)
    accounts.replace_key(Account.objects.get(uid=bob.id))
    refused(alice.send("/notes", {"body": "x"}), 401, "unauthorized", "disabled")
    refused(bob.send("/notes", {"body": "x"}), 401, "unauthorized", "not known")


def test_a_write_whose_account_a_restore_has_replaced_is_refused():
    account, _ = accounts.register()
    Account.objects.update(uid="act_someone_else")
    with pytest.raises(Refusal, match="no longer exists"):
        actions.publish(account, body="x")
