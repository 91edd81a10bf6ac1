"""Old secrets: how many sign, who sees them, and what a restore does to them."""

import json

import pytest

from changes.errors import Refusal
from changes.recovery import takebacks
from changes.utils import sql
from changes.webhooks import actions, signatures
from changes.webhooks.messages import Outcome
from changes.webhooks.models import Webhook
from tests.admin.forms import list_url, page_url, verb_url, words
from tests.support.receiver import LOOPBACK
from tests.webhooks.conftest import URL, Attempt, command

ROLL_TWICE = """
from changes.webhooks import actions
print(*[actions.roll_secret(%r).secret for _ in range(2)])
"""
SIGNING = """
from changes.utils import sql
from changes.webhooks import models, signatures
print(*signatures.secrets_at(models.Webhook.objects.get(), sql.clock()))
"""


def roll(webhook, times):
    """All its secrets, newest first."""
    return [webhook.secret, *(actions.roll_secret(webhook.pk).secret for _ in range(times))][::-1]


def signers():
    return signatures.secrets_at(Webhook.objects.get(), sql.clock())


def test_a_worker_that_is_sending_learns_of_each_roll(webhook):
    attempt, secrets = Attempt(webhook), roll(webhook, 3)
    attempt.end(Outcome(204))
    assert signatures.secrets_at(attempt.lease.row, attempt.lease.now) == secrets


def test_a_roll_too_many_is_refused_and_ends_no_secret(webhook):
    secrets = roll(webhook, 20)
    with pytest.raises(Refusal, match=r"20 old secrets .* Roll it again after 2"):
        actions.roll_secret(webhook.pk)
    assert signers() == secrets


def test_pages_and_the_list_say_how_long_they_sign_and_show_none(webhook, admin_client):
    roll(webhook, 2)
    page = page_url(webhook)
    assert words(admin_client.get(page)).count("One signs until") == 2
    urls = [page, page.replace("/change/", "/history/"), list_url(Webhook), "/admin/"]
    urls += [verb_url(webhook, verb) for verb in ("pause", "roll_secret", "remove")]
    shown = [admin_client.get(url).text for url in urls] + [json.dumps(command("list"))]
    assert "whsec_" not in "".join(shown)
    assert admin_client.get(list_url(Webhook), {"older_secrets__icontains": "w"}).status_code == 400


def test_a_restore_that_loses_the_newest_leaves_no_old_one(webhook):
    roll(webhook, 3)
    takebacks.registry[actions.NEW_SECRET].repeat(webhook, None)
    assert "whsec_" not in str(Webhook.objects.values().get())
    assert [actions.roll_secret(webhook.pk).secret] == signers()


@pytest.mark.portable
def test_restore_keeps_those_rolled_since_and_a_backup_holds_its_own(make_node, tmp_path):
    node = make_node(**LOOPBACK)
    added = node.webhook("add", "notes", URL)
    before = [added["secret"], *node.python(ROLL_TWICE % added["id"]).stdout.split()]
    node.run("backup", backup := tmp_path / "backup")
    since = node.python(ROLL_TWICE % added["id"]).stdout.split()
    for options, expected in [([], before + since), (["--exact"], before)]:
        done = node.run("restore", backup, "--no-input", *options)
        assert "whsec_" not in done.stdout + done.stderr
        assert node.python(SIGNING).stdout.split() == expected[::-1]
