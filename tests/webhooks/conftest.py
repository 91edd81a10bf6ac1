from contextlib import ExitStack

import pytest

from changes.webhooks import actions
from tests.support.api import identities
from tests.support.receiver import Receiver

URL = "http://127.0.0.1:9/never-sent"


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
