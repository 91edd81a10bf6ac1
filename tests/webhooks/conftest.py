import io
import json
from contextlib import ExitStack

import pytest
from django.core.management import call_command

from changes.subscriptions.due import scan
from changes.subscriptions.failures import Failure
from changes.subscriptions.leases import Lease
from changes.webhooks import actions
from changes.webhooks.models import Webhook
from changes.webhooks.worker import WebhookWorker
from tests.support.api import identities
from tests.support.receiver import Receiver

URL = "http://127.0.0.1:9/never-sent"


def command(*arguments):
    call_command("webhook", *arguments, stdout=(out := io.StringIO()))
    return json.loads(out.getvalue())


def due():
    return [row.pk for row in scan([Webhook]).due]


class Attempt:
    """A worker's try at a webhook's next message, with no request. It is made at once."""

    def __init__(self, webhook):
        self.lease = Lease.take(Webhook, webhook.pk, at_once=True)
        self.worker = WebhookWorker(self.lease, None)
        self.batch = self.worker.next_batch(self.worker.page_size)
        self.message = self.worker.messages_of(self.batch)[0]
        self.body = json.loads(self.message.body(self.lease.row))

    def end(self, outcome):
        try:
            self.worker.record(self.message, outcome, self.batch)
        except Failure as failure:
            self.lease.fail(failure)
        self.lease.release()


def answer(webhook, outcome):
    """Tries its next message now, with this outcome. Gives the message and the time."""
    (attempt := Attempt(webhook)).end(outcome)
    webhook.refresh_from_db()
    return attempt.message, attempt.lease.now


@pytest.fixture
def webhook(alice, settings):
    """With one event to send, and no runner."""
    settings.CHANGES_WEBHOOK_NETWORKS = ["127.0.0.1"]
    alice.post(), identities()
    return actions.add("notes", URL, start="start")


@pytest.fixture
def receiver():
    with ExitStack() as stack:
        yield lambda *script, **options: stack.enter_context(Receiver(*script, **options))
