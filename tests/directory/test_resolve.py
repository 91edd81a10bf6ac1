import pytest

from changes.models import Epoch
from changes.recovery import epochs
from feedsite.directory.actions import bindings
from feedsite.directory.actions.revoking import revoke
from tests.directory.making import active, assertion, bundle, verified
from tests.support.api import get, ok, refused

pytestmark = pytest.mark.django_db

JWKS = "/.well-known/jwks.json"


def test_an_active_binding_gets_a_signed_answer_with_its_bundle():
    binding = active(verified("example.com"))
    response = get("/v1/resolve", trust_domain="example.com")
    assert ok(response)["bundle"] == binding.bundle
    assert response["Cache-Control"] == "no-store"
    claims = assertion("spiffe://Example.COM.")
    assert claims == {
        "iss": "http://127.0.0.1:8000",
        "sub": "example.com",
        "iat": claims["iat"],
        "exp": claims["iat"] + 300,
        "epoch": Epoch.objects.get().token,
        "binding_id": binding.pk,
        "organization_id": binding.organization_id,
        "state": "active",
        "binding_version": 1,
        "verified_by": "operator",
        "bundle_sha256": binding.bundle_sha256,
    }


def test_it_answers_for_the_active_binding_else_the_last_published_without_a_bundle():
    claim = verified("example.com")
    first = bindings.suspend(active(claim).pk)
    second = active(claim)
    bindings.set_bundle(first.pk, bundle())
    assert assertion("example.com")["binding_id"] == second.pk
    bindings.suspend(second.pk)
    revoke(first.pk)
    claims = assertion("example.com")
    assert (claims["binding_id"], claims["state"]) == (first.pk, "revoked")
    assert "bundle_sha256" not in claims
    assert ok(get("/v1/resolve", trust_domain="example.com"))["bundle"] is None


def test_unknown_pending_and_test_bindings_get_the_same_404(settings):
    claim = verified("example.com")
    bindings.bind(claim.organization_id, "pending.example.com", bundle())
    active(claim, "test.example.com", test=True)
    names = [f"{label}.example.com" for label in ("unknown", "pending", "test")]
    answers = [refused(get("/v1/resolve", trust_domain=name), 404, "not_found") for name in names]
    assert len({answer["message"] for answer in answers}) == 1
    settings.CHANGES_SERVE_TEST_EVENTS = True
    epochs.serve_test_events(True)
    assert assertion("test.example.com")["state"] == "active"


@pytest.mark.parametrize("query", ["", "trust_domain=a/b", "trust_domain=a&trust_domain=b", "x=y"])
def test_a_bad_query_is_400(query):
    refused(get(f"/v1/resolve?{query}"), 400, "invalid_parameter")


def test_a_rotation_replaces_the_key_and_no_private_part_is_shown():
    response = get(JWKS)
    [old] = ok(response)["keys"]
    assert response["Cache-Control"] == "public, max-age=60"
    assert set(old) == {"kty", "crv", "x", "y", "kid", "use", "alg"}
    assert ok(get(JWKS))["keys"] == [old]
    epochs.rotate(by="test", reason="leak")
    [new] = ok(get(JWKS))["keys"]
    assert new["kid"] != old["kid"]
    assert new["x"] != old["x"]


def test_a_former_owners_changes_do_not_put_its_name_back():
    former = active(verified("example.com"))
    present = bindings.suspend(active(verified("example.com")).pk)
    bindings.set_bundle(former.pk, bundle())
    assert assertion("example.com")["binding_id"] == present.pk
