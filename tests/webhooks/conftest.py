import io
import json
from contextlib import ExitStack

import pytest
from django.core.management import call_command

from changes.webhooks import actions
from changes.webhooks.leases import Lease
from changes.webhooks.models import Webhook
from tests.support.api import identities
from tests.support.receiver import Receiver

URL = "http://127.0.0.1:9/never-sent"


def command(*arguments):
    call_command("webhook", *arguments, stdout=(out := io.StringIO()))
    return json.loads(out.getvalue())


def answer(webhook, outcome):
    """Tries its next message now, with this outcome. Gives the message and the time."""
    Webhook.objects.filter(pk=webhook.pk).update(retry_at=0)
    lease = Lease.take(webhook.pk, "me")
    lease.record(message := lease.next_messages()[0], outcome)
    webhook.refresh_from_db()
    return message, lease.now


@pytest.fixture
def webhook(alice, settings):
    """With one event to send, and no dispatcher."""
    settings.CHANGES_WEBHOOK_NETWORKS = ["127.0.0.1"]
    alice.post(), identities()
    return actions.add("notes", URL, from_start=True)


@pytest.fixture
def receiver():
    with ExitStack() as stack:
        yield lambda *script, **options: stack.enter_context(Receiver(*script, **options))
