import re

import pytest
from django.contrib.admin.models import LogEntry
from django.test import Client

from changes.models import Epoch
from changes.webhooks.models import Webhook
from notes.models import Account, Note
from tests.admin.forms import Form, page_url
from tests.factories import StaffFactory
from tests.support.api import get, ok, refused

pytestmark = pytest.mark.django_db

ROTATE = "/admin/changes/epoch/do/rotate/"


def test_rotation_needs_a_post_a_reason_and_a_csrf_token_and_records_who(client):
    operator = StaffFactory(permissions=["rotate_epoch"])
    strict = Client(enforce_csrf_checks=True)
    client.force_login(operator), strict.force_login(operator)
    assert "410" in client.get(ROTATE, {"reason": "by a link"}).text
    assert "required" in client.post(ROTATE, {"reason": " "}).text
    assert strict.post(ROTATE, {"reason": "forged"}).status_code == 403
    assert Epoch.objects.count() == 1
    assert "Rotated the epoch of every feed" in Form(client, ROTATE).submit(reason="drill")
    epoch = Epoch.objects.latest()
    assert (epoch.started_by, epoch.reason) == (operator.username, "drill")


def test_viewers_can_run_no_verb(client, alice):
    alice.post()
    client.force_login(StaffFactory(permissions=["view_epoch", "view_event", "view_note"]))
    for url in (ROTATE, f"/admin/notes/note/{Note.objects.get().pk}/do/withdraw/"):
        assert client.post(url, {"reason": "x"}).status_code == 403


def test_an_accounts_verbs(do, bob):
    note = bob.post()
    account = Account.objects.get()
    assert "Erased the label" in do(account, "erase_label")
    assert ok(get(note["url"]))["author"] == ""
    do(account, "disable")
    refused(bob.withdraw(note), 401, "unauthorized")
    do(account, "enable")
    bob.post()
    assert LogEntry.objects.count() == 3


def test_operators_create_accounts_and_replace_keys(do, client, settings):
    def status(page):
        headers = {"Authorization": f"Bearer {re.search('once. (key_[^ ]*)', page)[1]}"}
        return client.post("/notes", "x", "text/plain", headers=headers).status_code

    settings.NOTES_OPEN_REGISTRATION = False
    first = do(Account, "create", label="bot")
    assert status(first) == 201
    second = do(Account.objects.get(), "replace_key")
    assert (status(first), status(second)) == (401, 201)


def test_login_is_throttled_even_for_the_right_password(client, admin_user, limits):
    def attempt(password):
        return client.post("/admin/login/", {"username": "admin", "password": password})

    assert {attempt("guess").status_code for _ in range(10)} == {200}
    response = attempt("password")
    assert (response.status_code, "Too many attempts" in response.text) == (429, True)
    limits.now += int(response["Retry-After"])
    assert attempt("password").status_code == 302


def test_a_webhooks_verbs_and_its_secret_is_shown_once(do, admin_client, settings):
    form = {"feed": "notes", "url": "http://127.0.0.1:9/never-sent", "scope": "topic=dns"}
    assert "not a public address" in do(Webhook, "create", **form)
    settings.CHANGES_WEBHOOK_NETWORKS = ["127.0.0.1"]
    shown, webhook = do(Webhook, "create", **form), Webhook.objects.get()
    assert webhook.secret in shown
    assert "whsec_" not in admin_client.get(page_url(webhook)).text
    for verb, state in [("pause", "paused"), ("resume", "active")]:
        do(webhook, verb)
        assert Webhook.objects.get().state == state
    shown = do(webhook, "roll_secret")
    assert (Webhook.objects.get().secret in shown, webhook.secret in shown) == (True, False)
    do(webhook, "remove")
    assert not Webhook.objects.exists()
