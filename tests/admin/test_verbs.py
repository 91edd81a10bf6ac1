import io
import re

import pytest
from django.contrib.admin.models import LogEntry
from django.test import Client

from changes.admin.markup import admin_url
from changes.models import Epoch
from changes.webhooks.models import Webhook
from feedsite.directory.models import Binding, Claim, Delegation, Organization
from notes.models import Account, Note, Report
from tests.directory.making import bundle, published
from tests.factories import StaffFactory
from tests.support.api import get, ok, refused

pytestmark = pytest.mark.django_db

ROTATE = "/admin/changes/epoch/do/rotate/"


@pytest.fixture
def do(admin_client):
    def do(target, verb, expect=302, **data):
        record = "" if isinstance(target, type) else f"{target.pk}/"
        url = f"/admin/{target._meta.label_lower.replace('.', '/')}/{record}do/{verb}/"
        assert admin_client.get(url).status_code == 200
        response = admin_client.post(url, data)
        assert response.status_code == expect, response.text
        return response.text

    return do


def test_rotation_needs_a_post_a_reason_and_a_csrf_token_and_records_who(client):
    operator = StaffFactory(permissions=["rotate_epoch"])
    strict = Client(enforce_csrf_checks=True)
    client.force_login(operator), strict.force_login(operator)
    assert "410" in client.get(ROTATE, {"reason": "by a link"}).text
    assert "required" in client.post(ROTATE, {"reason": " "}).text
    assert strict.post(ROTATE, {"reason": "forged"}).status_code == 403
    assert Epoch.objects.count() == 1
    assert client.post(ROTATE, {"reason": "drill"}, follow=True).status_code == 200
    epoch = Epoch.objects.latest()
    assert (epoch.started_by, epoch.reason) == (operator.username, "drill")


def test_viewers_can_run_no_verb(client, alice):
    alice.post()
    client.force_login(StaffFactory(permissions=["view_epoch", "view_event", "view_note"]))
    for url in (ROTATE, f"/admin/notes/note/{Note.objects.get().pk}/do/withdraw/"):
        assert client.post(url, {"reason": "x"}).status_code == 403


def test_moderation(do, admin_client, alice, bob):
    fine, abusive = alice.post(), alice.post()
    report = ok(bob.report(fine, evidence="rude"), 201)
    bob.report(abusive, outcome="flag")
    [flagged] = admin_client.get("/admin/notes/note/?flagged=yes").context["cl"].result_list
    do(flagged, "withdraw")
    refused(get(abusive["url"]), 410, "withdrawn")
    assert not admin_client.get("/admin/notes/note/?flagged=yes").context["cl"].result_list

    do(Report.objects.get(uid=report["id"]), "erase")
    do(account := Account.objects.get(uid=bob.id), "erase_label")
    assert ok(get(report["url"])) == report | {"evidence": "", "author": ""}
    do(account, "disable")
    refused(bob.withdraw(fine), 401, "unauthorized")
    do(account, "enable")
    bob.post()
    assert LogEntry.objects.count() == 5


def test_operators_create_accounts_and_replace_keys(do, client, settings):
    def status(page):
        headers = {"Authorization": f"Bearer {re.search('<code>(.*?)<', page)[1]}"}
        return client.post("/notes", "x", "text/plain", headers=headers).status_code

    settings.NOTES_OPEN_REGISTRATION = False
    first = do(Account, "create", 200, label="bot")
    assert status(first) == 201
    second = do(Account.objects.get(), "replace_key", 200)
    assert (status(first), status(second)) == (401, 201)


def test_every_directory_verb(do, zone, admin_client):
    do(Organization, "create", name="One")
    org = Organization.objects.get().pk
    assert "public suffix" in do(Claim, "create", 200, organization=org, domain="com")
    do(Claim, "create", organization=org, domain="example.com")
    claim = Claim.objects.get()
    assert (
        f"<code>{claim.txt_value}</code>"
        in admin_client.get(f"/admin/directory/claim/{claim.pk}/change/").text
    )
    assert "no TXT record" in do(claim, "verify", 200)
    zone.publish(claim)
    do(claim, "verify")
    do(claim, "recheck")
    do(claim, "delegate", organization=org, subdomain="a.example.com")
    saved_on_windows = io.BytesIO(bundle().decode().encode("utf-16"))
    do(Binding, "create", organization=org, trust_domain="example.com", file=saved_on_windows)
    do(binding := Binding.objects.get(), "activate")
    assert "it is not JSON" in do(binding, "set_bundle", 200, pasted="x")
    do(binding, "set_bundle", pasted=bundle().decode())
    do(binding, "suspend")
    for record in (binding, Delegation.objects.get(), claim):
        do(record, "revoke")
    do(Claim, "create", organization=org, domain="corp.internal")
    do(Claim.objects.get(state="pending"), "vouch", reason="ours")
    assert [type for type, _ in published()] == [
        *("claim.verified", "delegation.granted", "binding.activated", "binding.updated"),
        *("binding.suspended", "binding.revoked", "delegation.revoked", "claim.revoked"),
        "claim.verified",
    ]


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
    assert "not a public address" in do(Webhook, "create", 200, **form)
    settings.CHANGES_WEBHOOK_NETWORKS = ["127.0.0.1"]
    shown, webhook = do(Webhook, "create", 200, **form), Webhook.objects.get()
    assert webhook.secret in shown
    assert "whsec_" not in admin_client.get(admin_url(webhook)).text
    for verb, state in [("pause", "paused"), ("resume", "active")]:
        do(webhook, verb)
        assert Webhook.objects.get().state == state
    shown = do(webhook, "roll_secret", 200)
    assert (Webhook.objects.get().secret in shown, webhook.secret in shown) == (True, False)
    do(webhook, "remove")
    assert not Webhook.objects.exists()
