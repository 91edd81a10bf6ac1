import pytest
from django.db import connection, transaction

from changes.errors import Refusal, UntrackedWrite
from feedsite.directory.actions import bindings, claims
from feedsite.directory.actions.revoking import revoke
from feedsite.directory.models import Binding
from tests.directory.making import (
    REASON,
    active,
    bundle,
    head,
    organization,
    published,
    state,
    verified,
)
from tests.support.api import postgres_only
from tests.support.waiting import blocked_on_a_lock, eventually, in_thread

pytestmark = pytest.mark.django_db


def test_a_pending_claim_reserves_nothing_and_grants_nothing():
    pending = claims.claim(organization(), "example.com")
    with pytest.raises(Refusal, match="no verified claim"):
        active(pending)
    assert active(verified("example.com")).state == "active"


def test_ownership_stops_at_label_boundaries():
    with pytest.raises(Refusal, match="does not own"):
        active(verified("example.com"), "notexample.com")


@pytest.mark.parametrize("domain", ["a.io", f"{'long' * 10}.example.com"])
def test_the_bindings_under_a_domain_are_found_by_an_index(domain):
    org, inside = organization(), {domain, f"x.{domain}", f"_.{'y' * 50}.{domain}"}
    for name in (*inside, f"x{domain}", f"x.z{domain[1:]}", f"{domain}.x", "io"):
        bindings.bind(org, name, bundle())
    found = Binding.objects.filter(bindings.under(domain))
    assert {it.trust_domain for it in found} == inside
    if connection.vendor == "postgresql":
        connection.cursor().execute("SET LOCAL enable_seqscan = off")
    assert "binding_suffix" in found.explain()


def test_a_more_specific_claim_suspends_only_the_bindings_under_it():
    parent = verified("example.com")
    under, beside = active(parent, "x.a.example.com"), active(parent, "xa.example.com")
    cursor = head()
    verified("a.example.com")
    assert (state(under), state(beside)) == ("suspended", "active")
    expected = [("claim.verified", "a.example.com"), ("binding.suspended", "x.a.example.com")]
    assert published(cursor) == expected
    with pytest.raises(Refusal, match="belongs to"):
        bindings.activate(under.pk)
    with pytest.raises(Refusal, match="more specific claim"):
        claims.delegate(parent.pk, "b.a.example.com", organization())


def test_a_new_claim_takes_down_what_rested_on_the_old_one_unless_it_is_the_owners():
    old = verified("example.com")
    delegation = claims.delegate(old.pk, "a.example.com", organization())
    own, delegated = active(old), active(delegation)
    again = verified("example.com", old.organization_id)
    states = [state(record) for record in (old, delegation, delegated, own)]
    assert (states, delegation.claim) == (["revoked", "active", "active", "active"], again)
    verified("example.com")
    states = [state(record) for record in (again, delegation, delegated, own)]
    assert states == ["revoked", "revoked", "suspended", "suspended"]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("1.2.3.4", "IP address"),
        ("-x-.com", "dash"),
        ("a.b-.com", "dash"),
        ("x" * 64 + ".com", "63"),
    ],
)
def test_only_a_name_that_dns_could_hold_is_claimed_or_delegated(name, cause):
    with pytest.raises(Refusal, match=cause):
        claims.claim(organization(), name)
    with pytest.raises(Refusal, match=cause):
        claims.delegate(verified("example.com").pk, name.replace(".com", ".example.com"), "")


def test_granting_and_revoking_a_delegation_each_suspend_the_former_owner():
    claim = verified("example.com")
    first = active(claim, "a.example.com")
    delegation = claims.delegate(claim.pk, "a.example.com", organization())
    second = active(delegation)
    with pytest.raises(Refusal, match="delegated already"):
        claims.delegate(claim.pk, "a.example.com", organization())
    revoke(delegation.pk)
    assert (state(first), state(second)) == ("suspended", "suspended")
    assert bindings.activate(first.pk).version == 3


def test_a_test_binding_neither_blocks_nor_displaces_a_real_one():
    claim = verified("example.com")
    test, real = active(claim, test=True), active(claim)
    assert (state(test), state(real)) == ("suspended", "active")
    for is_test in (True, False):
        with pytest.raises(Refusal, match=real.pk):
            active(claim, test=is_test)


def test_revocation_is_final():
    binding = revoke(active(verified("example.com")).pk)
    for action in (bindings.activate, revoke, lambda id: bindings.set_bundle(id, bundle())):
        with pytest.raises(Refusal, match="it is revoked"):
            action(binding.pk)


def test_a_sequence_never_goes_back_even_by_way_of_a_bundle_without_one():
    binding = active(verified("example.com"))
    bindings.set_bundle(binding.pk, bundle(spiffe_sequence=2**63 + 1))
    bindings.set_bundle(binding.pk, bundle())
    with pytest.raises(Refusal, match="lower than"):
        bindings.set_bundle(binding.pk, bundle(spiffe_sequence=2**63))


@pytest.mark.parametrize("write", ["save", "delete"])
def test_a_record_cannot_be_renamed_or_deleted(write):
    claim = verified("example.com")
    claim.domain = "example.org"
    with pytest.raises(UntrackedWrite, match="Revoke it instead"):
        getattr(claim, write)()


def test_a_state_that_is_changed_without_an_action_is_announced():
    binding = active(verified("example.com"))
    cursor = head()
    type(binding).objects.update(state="suspended")
    type(binding).objects.update(verified_by="dns")
    assert published(cursor) == [("binding.suspended", binding.trust_domain)]


def race(first, second):
    """Start the second action while the first is done but not committed."""
    with transaction.atomic():
        first()
        other = in_thread(second)
        eventually(lambda: other.done() or blocked_on_a_lock())
    return other


@postgres_only
@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("activation_first", [True, False])
def test_an_activation_racing_a_verification_leaves_no_binding_under_a_lost_name(activation_first):
    binding = bindings.bind(verified("example.com").organization_id, "x.a.example.com", bundle())
    rival = claims.claim(organization(), "a.example.com")
    actions = [
        lambda: bindings.activate(binding.pk),
        lambda: claims.verify(rival.pk, operator_reason=REASON),
    ]
    race(*(actions if activation_first else actions[::-1])).exception()
    assert state(rival) == "verified"
    assert state(binding) == ("suspended" if activation_first else "pending")


@pytest.mark.django_db(transaction=True)
def test_of_racing_activations_of_one_name_one_wins_and_the_rest_are_told_why():
    org = verified("example.com").organization_id
    rivals = [bindings.bind(org, "example.com", bundle()) for _ in range(6)]
    errors = [run.exception() for run in [in_thread(bindings.activate, b.pk) for b in rivals]]
    assert sorted(type(error).__name__ for error in errors) == ["NoneType", *["Refusal"] * 5]
    assert [state(binding) for binding in rivals].count("active") == 1
