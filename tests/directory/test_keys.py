"""An organization's key sets its own bundles, and nothing else."""

import pytest
from django.test import Client

from changes.models import Event
from feedsite.directory.actions import bindings, history, organizations
from feedsite.directory.actions.revoking import revoke
from feedsite.directory.models import Binding, Claim, HistoryEntry, Organization
from tests.directory.making import active, assertion, bundle, jwk, verified
from tests.support.api import ok, refused

pytestmark = pytest.mark.django_db

KEY = jwk()


@pytest.fixture
def binding():
    return bindings.set_bundle(active(verified("example.com")).pk, bundle(KEY, spiffe_sequence=5))


@pytest.fixture
def key(binding):
    return organizations.issue_key(binding.organization_id)[1]


def post(key, id, data):
    path, headers = f"/v1/bindings/{id}/bundle", {"Authorization": f"Bearer {key}"}
    return Client().post(path, data, "application/x-www-form-urlencoded", headers=headers)


def stored():
    return [list(model.objects.order_by("pk").values()) for model in (Binding, HistoryEntry, Event)]


def test_it_rotates_a_bundle_of_up_to_1_mib_and_a_repeat_changes_nothing(binding, key):
    data = bundle(spiffe_sequence=6).ljust(2**20)
    answer = ok(post(key, binding.pk, data))
    assert (
        assertion("example.com")["bundle_sha256"]
        == answer["bundle_sha256"]
        != binding.bundle_sha256
    )
    last = history.of(binding).last()
    assert (last.by, last.name) == ("key", binding.organization_id)
    assert "added: 1, removed: 1" in last.detail
    before = stored()
    assert (ok(post(key, binding.pk, data)), stored()) == (answer, before)
    assert key not in str(Organization.objects.values())


def test_it_does_not_lift_a_suspension(binding, key):
    bindings.suspend(binding.pk)
    assert ok(post(key, binding.pk, bundle(spiffe_sequence=6)))["state"] == "suspended"


@pytest.mark.parametrize("how", ["another's claim", "its own claim's end"])
def test_a_former_owner_sets_no_bundle_that_would_be_announced(binding, key, how):
    pending = bindings.bind(binding.organization_id, "example.com", bundle())
    verified("example.com") if how == "another's claim" else revoke(Claim.objects.get().pk)
    before = stored()
    refused(post(key, binding.pk, bundle(spiffe_sequence=6)), 403, "forbidden", "no longer owns")
    assert stored() == before
    assert ok(post(key, pending.pk, bundle()))["state"] == "pending"


def test_an_operators_reset_lets_it_go_on_from_a_lower_sequence(binding, key):
    ok(post(key, binding.pk, bundle(spiffe_sequence=2**64 - 1)))
    refused(post(key, binding.pk, bundle(spiffe_sequence=7)), 409, "older_bundle", "can reset")
    bindings.set_bundle(binding.pk, bundle(spiffe_sequence=6), reset_reason="A typing mistake.")
    refused(post(key, binding.pk, bundle(spiffe_sequence=6)), 409, "older_bundle", "above 6")
    ok(post(key, binding.pk, bundle(spiffe_sequence=7)))


def test_each_refusal_names_its_cause_and_changes_nothing(binding, key, alice):
    theirs = active(verified("example.org"))
    pending = bindings.bind(theirs.organization_id, "a.example.org", bundle())
    ended = revoke(bindings.bind(binding.organization_id, "a.example.com", bundle()).pk)
    newer, before = bundle(spiffe_sequence=6), stored()
    for given, target, data, *expected in [
        ("", binding, newer, 401, "unauthorized", "Bearer"),
        (alice.key, binding, newer, 401, "unauthorized", "no organization's key"),
        (key, theirs, newer, 403, "forbidden", "another organization"),
        (key, pending, newer, 404, "not_found", "has no binding"),
        (key, ended, newer, 409, "wrong_state", "it is revoked"),
        (key, binding, newer.ljust(2**20 + 1), 413, "too_large", "1024 KiB"),
        (key, binding, bundle(jwk(d="AAAA")), 422, "invalid_bundle", "private key"),
        (key, binding, b"", 422, "invalid_bundle", "empty"),
        (key, binding, bundle(KEY, spiffe_sequence=4), 409, "older_bundle", "lower than 5"),
        (key, binding, bundle(spiffe_sequence=5), 409, "older_bundle", "above 5"),
        (key, binding, bundle(), 409, "older_bundle", "above 5"),
    ]:
        refused(post(given, target.pk, data), *expected)
    assert stored() == before


def test_a_new_key_or_a_revocation_ends_the_old_one(binding, key):
    _, new = organizations.issue_key(binding.organization_id)
    refused(post(key, binding.pk, bundle(KEY)), 401, "unauthorized")
    ok(post(new, binding.pk, bundle(KEY)))
    organizations.revoke_key(binding.organization_id)
    refused(post(new, binding.pk, bundle(KEY)), 401, "unauthorized")


def test_it_is_limited_for_each_organization(binding, key, limits, settings):
    settings.RATE_LIMITS = settings.RATE_LIMITS | {"bundles": "1/m"}
    ok(post(key, binding.pk, bundle(KEY)))
    refused(post(key, binding.pk, bundle(KEY)), 429, "rate_limited", "per organization")
