"""What takes days, with the real runner, a receiver on loopback and a clock that is moved."""

import threading
from types import SimpleNamespace

import pytest
from standardwebhooks import WebhookVerificationError

from changes import claims
from changes.backends import backend
from changes.subscriptions import due, leases, runner
from changes.utils import sql
from changes.utils.times import HOUR
from changes.webhooks import actions, worker
from changes.webhooks.management.commands import webhook as webhook_command
from changes.webhooks.models import Webhook
from tests.support.waiting import eventually
from tests.webhooks.conftest import command
from tests.webhooks.test_delivery import verified

pytestmark = pytest.mark.django_db(transaction=True)


class Clock:
    """The database's clock as webhooks see it. The feeds keep the real one."""

    def __init__(self):
        self.sql = SimpleNamespace(**vars(sql) | {"clock": self.now})
        self.dialect = SimpleNamespace()
        self.set(hours=0)

    def set(self, hours):
        ahead = round(hours * HOUR)
        self.dialect.CLOCK = f"({backend.dialect.CLOCK} + {ahead})"

    def now(self):
        return sql.run(f"SELECT {self.dialect.CLOCK}")[0][0]


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    for module in (actions, worker, due, leases, webhook_command):
        monkeypatch.setattr(module, "sql", clock.sql)
    for module in (claims, leases):
        monkeypatch.setattr(module, "backend", backend._replace(dialect=clock.dialect))
    return clock


@pytest.fixture(autouse=True)
def running(transactional_db, clock, settings, monkeypatch):
    settings.CHANGES_WEBHOOK_NETWORKS = ["127.0.0.1"]
    monkeypatch.setattr(runner, "LOOK_SECONDS", 0.02)
    stop = threading.Event()
    (thread := threading.Thread(target=runner.run, args=[stop])).start()
    yield
    stop.set(), thread.join(30)


def test_three_days_of_failures_pause_it_and_lose_nothing(clock, alice, receiver, caplog):
    it = receiver(usually=500)
    id, note = command("add", "notes", it.url)["id"], alice.post()
    since = eventually(lambda: Webhook.objects.get().failing_since)

    def state_after_a_try_at(hours):
        clock.set(hours)
        eventually(lambda: Webhook.objects.get().last_error_at >= since + hours * HOUR)
        return command("list")["webhooks"][0]["state"]

    assert [state_after_a_try_at(hours) for hours in (1, 24, 48, 71.9)] == ["failing"] * 4
    assert state_after_a_try_at(72.1) == "paused"
    eventually(lambda: f"{id} is paused. It has failed for three days." in caplog.text)

    tries, it.usually = len(it.attempts), 204
    clock.set(hours=100)
    # Once another webhook has sent, the runner has passed this one over.
    command("add", "notes", (other := receiver()).url, "--from", "start")
    eventually(other.messages)
    assert len(it.attempts) == tries
    command("resume", id)
    assert [item["id"] for item in eventually(it.items)] == [note["id"]]


def test_each_old_secret_signs_for_its_own_day(clock, alice, receiver, caplog):
    added = command("add", "notes", (it := receiver()).url)
    secrets = {"first": added["secret"]}

    def roll(name, hours):
        clock.set(hours)
        secrets[name] = command("roll-secret", added["id"])["secret"]

    def signers_at(hours):
        clock.set(hours)
        id = alice.post()["id"]
        message, *_ = eventually(lambda: [m for m in it.messages() if m["data"]["id"] == id])
        names = [name for name, secret in secrets.items() if has_signed(secret, message)]
        assert len(message["headers"]["webhook-signature"].split()) == len(names)
        assert len(command("list")["webhooks"][0]["old_secrets_until"]) == len(names) - 1
        return names

    roll("second", hours=0), roll("third", hours=6), roll("fourth", hours=12)
    assert signers_at(23.9) == ["first", "second", "third", "fourth"]
    assert signers_at(24.1) == signers_at(29.9) == ["second", "third", "fourth"]
    assert signers_at(30.1) == ["third", "fourth"]
    roll("fifth", hours=31)
    assert signers_at(36.1) == ["fourth", "fifth"]
    assert signers_at(55.1) == ["fifth"]
    assert secrets["second"] not in str(Webhook.objects.values().get())
    assert "whsec_" not in caplog.text


def has_signed(secret, message):
    try:
        return bool(verified(message, secret))
    except WebhookVerificationError:
        return False
