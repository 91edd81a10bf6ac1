"""Random lifecycles, checked after every step from what the public can see."""

from contextlib import suppress

import jwt
import pytest
from django.db import transaction
from hypothesis import given, settings
from hypothesis import strategies as st

from changes.errors import Refusal
from feedsite.directory.actions import bindings, claims
from feedsite.directory.actions.revoking import revoke
from feedsite.directory.models import Binding, Claim, Delegation
from tests.directory.making import REASON, bundle, organization
from tests.support.api import get, read_all

NAMES = ["example.com", "a.example.com", "b.a.example.com", "xa.example.com"]
ALLOWED = {"binding_id", "claim_id", "delegation_id", "organization_id", "state"}
ALLOWED |= {"binding_version", "bundle_sha256"}
VERBS = ["claim", "own", "own", "lapse", "delegate", "bind", "go live", "go live", "go live"]
VERBS += ["test", "activate", "set-bundle", "suspend", "revoke"]


def act(dice, orgs):
    def pick(model):
        return dice.choice([*model.objects.order_by("pk").values_list("pk", flat=True)] or ["none"])

    verb, name, org = dice.choice(VERBS), dice.choice(NAMES), dice.choice(orgs)
    if verb in ("claim", "own"):
        claim = claims.claim(org, name)
        return verb == "own" and claims.verify(claim.pk, operator_reason=REASON)
    if verb in ("bind", "go live", "test"):
        binding = bindings.bind(owner(name) or org, name, bundle(), test=verb == "test")
        return verb != "bind" and bindings.activate(binding.pk)
    return {
        "lapse": lambda: claims.end_claim(pick(Claim), Claim.State.LAPSED),
        "delegate": lambda: claims.delegate(pick(Claim), name, org),
        "activate": lambda: bindings.activate(pick(Binding)),
        "set-bundle": lambda: bindings.set_bundle(pick(Binding), bundle()),
        "suspend": lambda: bindings.suspend(pick(Binding)),
        "revoke": lambda: revoke(pick(dice.choice([Claim, Delegation, Binding]))),
    }[verb]()


def owner(name):
    grants = [*Delegation.objects.filter(state="active"), *Claim.objects.filter(state="verified")]
    owners = {grant.domain: grant.organization_id for grant in grants}
    while name and name not in owners:
        name = name.partition(".")[2]
    return owners.get(name)


def resolve(name):
    if (response := get("/v1/resolve", trust_domain=name)).status_code == 404:
        return None
    answer = response.json()
    claims = jwt.decode(answer["assertion"], options={"verify_signature": False})
    return claims | {"iat": 0, "exp": 0, "bundle": answer["bundle"]}


def secrets():
    return [
        REASON,
        "A secret name",
        "pending",
        *Claim.objects.values_list("txt_value", flat=True),
        *Claim.objects.filter(verified_at=None).values_list("pk", flat=True),
        *Binding.objects.filter(is_test=True).values_list("pk", flat=True),
        *Binding.objects.filter(verified_by="").values_list("pk", flat=True),
    ]


@pytest.mark.django_db
@settings(max_examples=12)
@given(dice=st.randoms(use_true_random=True))
def test_nothing_leaks_a_consumer_stays_current_and_bindings_follow_ownership(dice):
    with transaction.atomic():
        orgs = [organization(), organization()]
        view, position = dict.fromkeys(NAMES), {}
        for _ in range(20):
            with suppress(Refusal):
                act(dice, orgs)

            events, position["cursor"] = read_all("/v1/changes", limit=2, **position)
            for event in events:
                assert set(event["data"]) <= ALLOWED
                [(kind, subject)] = event["subject"].items()
                under = [name for name in NAMES if f".{name}".endswith(f".{subject}")]
                view |= {name: resolve(name) for name in (under if kind == "domain" else [subject])}

            assert view == {name: resolve(name) for name in NAMES}
            assert [secret for secret in secrets() if secret in str([events, view])] == []
            for binding in Binding.objects.filter(state="active"):
                assert owner(binding.trust_domain) == binding.organization_id
            for delegation in Delegation.objects.filter(state="active"):
                assert delegation.claim.state == "verified"
        transaction.set_rollback(True)
