"""Duplicates and scopes, and what release 0.2.0 stored before either was refused."""

import pytest
from django.core.management import CommandError, call_command
from django.db import connection, transaction

from changes.errors import Refusal
from changes.subscriptions.actions import pause, resume
from changes.utils import sql
from changes.webhooks import actions, addresses, signatures
from changes.webhooks.messages import Outcome
from changes.webhooks.models import Webhook
from tests.admin.forms import Form, page_url, verb_url, words
from tests.support.waiting import blocked_on_a_lock, eventually, in_thread
from tests.webhooks.conftest import URL, answer, command, due

VALID = "one NAME=VALUE, where NAME is one of: thread, topic, actor_id"


def test_the_same_webhook_twice_is_refused(webhook, admin_client):
    said = f"The webhook {webhook} has this feed, scope and URL already."
    assert said in Form(admin_client, verb_url(Webhook, "create")).submit(feed="notes", url=URL)
    pause(webhook, "A test.")
    with pytest.raises(CommandError, match=f"{said} It is paused"):
        command("add", "notes", URL.replace("http", "HTTP"), "--from", "start")

    actions.add("directory", URL), actions.add("notes", f"{URL}/2")
    actions.add("notes", URL, scope="topic=Zone Files")
    with pytest.raises(Refusal, match="already"):
        actions.add("notes", URL, scope="topic=zone  files")
    actions.remove(webhook.pk), actions.add("notes", URL)
    assert Webhook.objects.count() == 4


@pytest.mark.parametrize(
    ("one", "other", "is_same"),
    [
        ("https://example.org", "HTTPS://Example.ORG.:443/?", True),
        ("https://[2001:db8::1]/~%2f", "https://[2001:DB8:0::1]/%7e%2F", True),
        ("https://example.org/a/b", "https://example.org/a%2Fb", False),
        ("https://example.org/a", "https://example.org/A", False),
        ("https://example.org/?a", "https://example.org/?b", False),
        ("https://example.org/", "https://example.org:8443/", False),
        ("https://example.org:80/", "http://example.org/", False),
    ],
)
def test_spellings_of_a_url(one, other, is_same):
    assert (addresses.normalized(one) == addresses.normalized(other)) == is_same


@pytest.mark.django_db(transaction=True)
def test_of_two_at_once_one_is_refused(settings):
    settings.CHANGES_WEBHOOK_NETWORKS = ["127.0.0.1"]
    with transaction.atomic():
        first = actions.add("notes", URL)
        second = in_thread(actions.add, "notes", URL)
        if connection.vendor == "postgresql":
            eventually(lambda: second.done() or blocked_on_a_lock())
    with pytest.raises(Refusal, match=first.pk):
        second.result(30)
    assert Webhook.objects.count() == 1


def test_a_scope_that_is_not_one_name_and_value_is_refused(webhook, alice, admin_client):
    both = f"topic=dns&actor_id={alice.id}"
    others = ("topic=dns&limit=5", "topic=a,thread=b", "topic=a topic=b", "topic= ", "topic", "=a")
    for scope in (both, *others):
        with pytest.raises(CommandError, match=VALID):
            command("add", "notes", URL, "--scope", scope)
    with pytest.raises(CommandError, match="directory has no scopes"):
        command("add", "directory", URL, "--scope", "topic=dns")
    form = Form(admin_client, verb_url(Webhook, "create"))
    assert form.text.count(VALID) == 1
    assert form.submit(feed="notes", url=URL, scope=both).count(VALID) == 2
    assert Webhook.objects.count() == 1
    for topic in ("R&D", "e=mc2"):
        assert command("add", "notes", URL, f"--scope=topic={topic}")["scope"] == {"topic": topic}


@pytest.mark.django_db(transaction=True)
def test_duplicates_errors_and_secrets_of_release_0_2_go_on(webhook, admin_client):
    secrets = [actions.roll_secret(webhook.pk).secret, webhook.secret]
    answer(webhook, Outcome(500))
    twin = Webhook.objects.get()
    twin.pk, twin.attempts, twin.failures = "whk_twin", [], 0
    twin.save()
    try:
        call_command("migrate", "changes_webhooks", "0001", verbosity=0)
    finally:
        call_command("migrate", "changes_webhooks", verbosity=0)

    assert Webhook.objects.get(pk=webhook.pk).last_error_at == webhook.last_error_at > 0
    assert "Time unknown: HTTP 500" in words(admin_client.get(page_url(twin)))
    for it in (webhook, twin):
        pause(it, "A test."), resume(it)
        assert it.pk in due()
        assert answer(it, Outcome(204))[0].type == "note"
        assert signatures.secrets_at(it, sql.clock()) == secrets
