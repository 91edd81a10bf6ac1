"""What the state folder takes for a copy, and what for a successor."""

import os
import shutil

import pytest
from django.db import connection

from changes.recovery import identity, state
from changes.recovery.identity import WAIT_LOOKS, Succession
from changes.subscriptions.failover import Adopter
from changes.subscriptions.leases import Lease
from changes.subscriptions.models import COPIED
from changes.webhooks.models import Webhook
from tests.admin.forms import Form, page_url, verb_url, words
from tests.support.api import postgres_only
from tests.webhooks.conftest import due


@pytest.fixture(autouse=True)
def folder(settings, tmp_path):
    settings.CHANGES_STATE_DIR = tmp_path / "state"
    return tmp_path / "state"


def run(name, stored, *, beside=None, looks=WAIT_LOOKS + 1):
    """Whether a runner that starts in the database `name` adopts what is stored there."""
    succession = Succession()
    for _ in range(looks):
        found = succession.look([name], {stored})
        if beside:
            # A file's time is too coarse to differ between two looks in a row.
            marker = state.store().path / identity._marker(state.store(), beside)
            os.utime(marker, ns=(0, marker.stat().st_mtime_ns + 1))
    return found == {stored}


def test_a_successor_adopts_after_its_wait_and_only_what_the_folder_saw():
    run("old", "old")
    assert not run("new", "old", looks=WAIT_LOOKS)
    assert run("new", "old")
    assert not run("new", "stranger")
    # As when a file gets an inode that it has had before.
    assert run("old", "new")


def test_a_database_that_ran_beside_the_original_never_adopts():
    run("production", "production")
    assert not run("staging", "production", beside="production")
    assert not run("staging", "production")


def test_a_copy_from_before_a_failover_does_not_adopt_beside_the_successor():
    run("old", "old")
    assert run("new", "old")
    assert not run("staging", "old", beside="new")


def test_a_copy_of_the_folder_has_witnessed_nothing(folder):
    run("old", "old")
    shutil.copytree(folder.rename(folder.with_name("original")), folder)
    assert not run("new", "old")


def test_a_folder_that_cannot_be_written_stops_nothing(webhook, folder):
    folder.touch()
    assert Adopter().check()
    assert Lease.take(Webhook, webhook.pk)


def test_with_no_webhook_it_takes_one_query_and_no_file(db, folder, django_assert_num_queries):
    with django_assert_num_queries(1):
        assert not Adopter().check()
    assert not folder.exists()


def test_another_secret_key_pauses_it_until_it_is_resumed(webhook, settings, client, admin_user):
    settings.SECRET_KEY, settings.CHANGES_STATE_DIR = "staging", None
    client.force_login(admin_user)
    assert (due(), Lease.take(Webhook, webhook.pk)) == ([], None)
    assert f"Paused: {COPIED}" in words(client.get(page_url(webhook)))
    Form(client, verb_url(webhook, "resume")).submit()
    assert due() == [webhook.pk]


def test_a_fallback_key_counts_and_can_then_be_dropped(webhook, settings):
    settings.SECRET_KEY, settings.SECRET_KEY_FALLBACKS = "new", [settings.SECRET_KEY]
    assert Webhook.objects.get().state == "active"
    Adopter().check()
    settings.SECRET_KEY_FALLBACKS = []
    assert Webhook.objects.get().state == "active"


@postgres_only
def test_any_role_gets_the_same_identity_and_one_without_the_right_still_gets_one(db):
    expected = identity.present()
    with connection.cursor() as cursor:
        cursor.execute("SET LOCAL ROLE pg_signal_backend")
        assert identity.present() == expected
        cursor.execute("RESET ROLE; REVOKE EXECUTE ON FUNCTION pg_control_system FROM PUBLIC")
        cursor.execute("SET LOCAL ROLE pg_signal_backend")
        assert identity.present() != expected
