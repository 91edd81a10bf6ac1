import io
import json
from datetime import timedelta

import pytest
from django.core.management import call_command
from django.utils import timezone
from django.utils.html import strip_tags

from feedsite.directory.actions import bindings, challenges, claims
from feedsite.directory.models import Binding, Claim, Delegation, HistoryEntry, Organization
from feedsite.ops import demo
from tests.admin.forms import Form, list_url, listed, page_url, verb_url, words
from tests.directory.making import bundle, organization, published, verified

pytestmark = pytest.mark.django_db


def test_every_verb_says_what_it_did(do, zone, admin_client):
    assert "Added One (org_" in do(Organization, "create", name="One")
    org = Organization.objects.get()
    assert "Nothing changed" in do(org, "rename", name="One")
    assert "Renamed it to {Two}." in do(org, "rename", name="{Two}")
    assert "orgkey_" in do(org, "issue_key")
    assert "Revoked the key of" in do(org, "revoke_key")
    page = do(Claim, "create", organization=org.pk, domain="example.com")
    claim = Claim.objects.get()
    assert claim.txt_value in page
    assert "no TXT record" in do(claim, "verify")
    zone.publish(claim)
    assert "Verified example.com by DNS." in do(claim, "verify")
    assert "is there" in do(claim, "recheck")
    assert "Delegated a.example.com" in do(
        claim, "delegate", organization=org.pk, subdomain="a.example.com"
    )
    saved_on_windows = io.BytesIO(bundle().decode().encode("utf-16"))
    do(Binding, "create", organization=org.pk, trust_domain="example.com", file=saved_on_windows)
    binding = Binding.objects.get()
    assert "Activated the binding" in do(binding, "activate")
    assert "Nothing changed" in do(binding, "set_bundle", pasted=binding.bundle)
    assert "Suspended the binding on example.com." in do(binding, "suspend", reason="A drill.")
    assert "A drill." in words(admin_client.get(page_url(binding)))
    for record in (binding, Delegation.objects.get(), claim):
        assert f"Revoked the {record._meta.model_name} on" in do(record, "revoke")
    do(Claim, "create", organization=org.pk, domain="corp.internal")
    assert "on your word" in do(Claim.objects.get(state="pending"), "vouch", reason="ours")
    assert [type for type, _ in published()] == [
        *("claim.verified", "delegation.granted", "binding.activated", "binding.suspended"),
        *("binding.revoked", "delegation.revoked", "claim.revoked", "claim.verified"),
    ]


def test_revoke_shows_what_it_takes_down_and_acts_only_on_that(admin_client):
    demo.load()
    claim, before = (
        Claim.objects.get(domain="example.com"),
        (published(), HistoryEntry.objects.count()),
    )
    form = Form(admin_client, verb_url(claim, "revoke"))
    assert "agents.payments.example.com suspended Demo Payments (org_" in form.text
    assert "1 delegation revoked, 2 bindings suspended." in form.text
    assert f"owner will change from {claim.organization} to nobody" in form.text
    assert (published(), HistoryEntry.objects.count()) == before
    bindings.activate(Binding.objects.get(state="pending").pk)
    assert "Nothing has been done yet" in form.submit()
    assert "Also: 1 delegation revoked, 3 bindings suspended." in form.submit()

    binding = Binding.objects.get(trust_domain="prod.example.com")
    cause = f"Its organization lost the name: {claim.pk}, on example.com, is revoked."
    assert cause in strip_tags(admin_client.get(page_url(binding)).text)
    call_command("directory", "revoke", binding.pk, stdout=io.StringIO())
    [table] = admin_client.get(page_url(binding).replace("change", "history")).context["tables"]
    assert [row[1] for row in table.rows] == ["revoked", "suspended", "activated", "registered"]
    assert ("command line" in table.rows[0][3], table.rows[1][3]) == (True, "admin")
    assert (strip_tags(table.rows[1][4]), page_url(claim) in table.rows[1][4]) == (cause, True)


def test_a_delegation_that_takes_a_binding_down_is_shown_first(admin_client):
    demo.load()
    form = Form(admin_client, verb_url(Claim.objects.get(domain="example.com"), "delegate"))
    data = {"organization": organization(), "subdomain": "prod.example.com"}
    assert "prod.example.com suspended Demo Company (org_" in form.submit(**data)
    assert Delegation.objects.count() == 1
    assert "Also: 1 binding suspended." in form.submit(**data)


def test_set_bundle_shows_the_keys_first_and_never_echoes_a_private_one(admin_client):
    binding, new = bindings.bind(organization(), "example.com", bundle()), json.loads(bundle())
    form = Form(admin_client, verb_url(binding, "set_bundle"))
    private = {"keys": [new["keys"][0] | {"d": "s3cr3t"}]}
    for text in (json.dumps(private), "-----BEGIN PRIVATE KEY-----\ns3cr3t"):
        assert "The bundle is refused" in form.submit(pasted=text)
        assert "s3cr3t" not in form.response.text
    new["keys"][0]["kid"] = "the-new-one"
    page = form.submit(file=io.BytesIO(json.dumps(new).encode()))
    assert ("Removed jwt-svid" in page, "Added jwt-svid P-256 the-new-one" in page) == (True, True)
    assert Binding.objects.get().bundle == binding.bundle
    carried = form.response.context["form"]["pasted"].value()
    assert "1 key added, 1 removed." in form.submit(pasted=carried)
    assert "the-new-one" in Binding.objects.get().bundle


def test_a_test_binding_is_not_promised_to_relying_parties(admin_client):
    binding = bindings.bind(
        verified("example.com").organization_id, "example.com", bundle(), test=True
    )
    form = Form(admin_client, verb_url(binding, "activate"))
    assert "Relying parties will get" not in form.text
    assert "never publishes" in form.submit()


def test_a_recheck_says_what_dns_said_and_a_lapsing_claim_stands_out(
    do, zone, admin_client, monkeypatch
):
    zone.publish(claim := claims.claim(organization(), "example.com"))
    claims.verify(claim.pk), verified("example.org")
    zone.records.clear()
    assert "is absent" in do(claim, "recheck")
    assert listed(admin_client, Claim, lapsing="yes") == [claim]
    assert words(admin_client.get(list_url(Claim))).count("lapses from") == 1
    Claim.objects.filter(pk=claim.pk).update(absent_since=timezone.now() - timedelta(days=8))
    with monkeypatch.context() as patch:
        patch.setattr(challenges, "TIMEOUT_SECONDS", 0)
        assert "The DNS lookup of" in do(claim, "recheck")
    assert "so the claim has lapsed" in do(claim, "recheck")


def test_records_lead_to_what_depends_on_them_and_are_found_by_any_name(admin_client):
    demo.load()
    company, claim = (
        Organization.objects.get(name="Demo Company"),
        Claim.objects.get(state="verified"),
    )
    prod, delegation = (
        Binding.objects.get(trust_domain="prod.example.com"),
        Delegation.objects.get(),
    )
    for start, ends in [(company, [claim, prod]), (claim, [delegation, prod])]:
        assert all(page_url(end) in admin_client.get(page_url(start)).text for end in ends)
    for term in (
        *("spiffe://Prod.example.com/ns/web", "PROD.ex", " prod.example.com. ", prod.pk),
        "https://node.example/v1/resolve?trust_domain=prod.example.com",
    ):
        assert listed(admin_client, Binding, q=term) == [prod], term
    for term in ("company", company.pk):
        assert set(listed(admin_client, Binding, q=term)) == set(company.binding_set.all())
    assert listed(admin_client, Delegation, q=claim.pk) == [delegation]
