"""The directory's pages say all that will change, who did what, and to whom a link leads."""

import html
import io
import json
import re

import pytest
from django.core.management import call_command

from changes.errors import Refusal
from feedsite.directory.actions import bindings, claims, history, organizations
from feedsite.directory.admin import forms
from feedsite.directory.models import Binding, Claim, Delegation, Organization
from tests.admin.forms import Form, list_url, listed, page_url, verb_url, words
from tests.directory.making import active, authority_for, bundle, jwk, organization, verified

pytestmark = pytest.mark.django_db


@pytest.fixture
def binding():
    data = bundle(jwk(kid="old"), jwk("x509-svid"), spiffe_sequence=5)
    return bindings.set_bundle(active(verified("example.com")).pk, data)


def resend(form, **data):
    """With the text that the page put back in its box, as a browser would."""
    return form.submit(pasted=form.response.context["form"]["pasted"].value(), **data)


def link_to(organization):
    return f'<a href="{page_url(organization)}">{html.escape(str(organization))}</a>'


@pytest.mark.parametrize(
    ("members", "warning"),
    [
        ({"spiffe_sequence": 5}, "its spiffe_sequence is still 5"),
        ({}, "it has no spiffe_sequence"),
        ({"spiffe_sequence": 1_800_000_000_000_000}, "jumps from 5 to 1800000000000000"),
        ({"spiffe_sequence": 6}, None),
    ],
)
def test_set_bundle_warns_of_a_doubtful_sequence(admin_client, binding, members, warning):
    form = Form(admin_client, verb_url(binding, "set_bundle"))
    page = form.submit(pasted=bundle(jwk("x509-svid"), **members).decode())
    assert warning in page if warning else "Warning" not in page
    assert "1 key added, 2 removed" in resend(form)


def test_set_bundle_shows_what_changes_besides_keys(admin_client, binding):
    bindings.outdate_bundle(binding.pk)
    data = bundle(spiffe_sequence=6, spiffe_refresh_hint=60).decode()
    page = Form(admin_client, verb_url(binding, "set_bundle")).submit(pasted=data)
    for row in ("spiffe_sequence 5 6", "hint none 60", "restore yes no", "no X.509 authority"):
        assert row in page


def test_a_new_binding_with_a_very_high_sequence_is_confirmed_twice(admin_client):
    form = Form(admin_client, verb_url(Binding, "create"))
    data = {"organization": organization(), "trust_domain": "example.com"}
    assert "jumps from 0" in form.submit(pasted=bundle(spiffe_sequence=2**60).decode(), **data)
    assert not Binding.objects.exists()
    assert "Registered" in resend(form, **data)


def test_a_refused_file_gives_way_to_the_right_one_or_to_a_reset(admin_client, binding):
    form, low = Form(admin_client, verb_url(binding, "set_bundle")), bundle(spiffe_sequence=1)
    assert "lower than 5" in form.submit(file=io.BytesIO(low))
    right = io.BytesIO(bundle(jwk(kid="right"), spiffe_sequence=6))
    assert "Added jwt-svid P-256 right" in resend(form, file=right)
    assert "Give either" in form.submit(pasted=low.decode(), file=io.BytesIO(low))

    assert "Lowest sequence accepted 5 1" in form.submit(pasted=low.decode(), reset_reason="New.")
    assert Binding.objects.get().sequence == "5"
    assert "accepted is now 1" in resend(form, reset_reason="New.")
    reset = history.of(binding).get(change="sequence reset")
    assert (reset.name, reset.reason, Binding.objects.get().sequence) == ("admin", "New.", "1")


def test_activate_shows_who_changed_which_keys_during_the_suspension(admin_client, binding):
    bindings.suspend(binding.pk)
    assert "changed while" not in Form(admin_client, verb_url(binding, "activate")).text
    owner, key = organizations.issue_key(binding.organization_id)
    bindings.set_own_bundle(key, binding.pk, bundle(jwk(kid="<new>\0\ud800"), spiffe_sequence=6))
    form = Form(admin_client, verb_url(binding, "activate"))
    for text in ("changed while it was suspended", "Added: jwt-svid <new>", "jwt-svid old"):
        assert text in form.text
    assert ("1 change," in form.text, "<new>" in form.response.text) == (True, False)
    assert f"the key of {link_to(owner)}" in form.response.text
    page = admin_client.get(page_url(binding))
    assert "suspended by" in words(page)
    assert f"bundle set by the key of {link_to(owner)}" in page.text


def test_a_bindings_page_says_which_stored_key_is_not_served(admin_client, binding):
    Binding.objects.update(bundle=json.dumps({"keys": [authority_for("spiffe://a.")]}))
    assert "No: Go's verifiers would refuse" in words(admin_client.get(page_url(binding)))


def test_organizations_with_one_name_are_told_apart_and_linked(admin_client):
    owner, other = (organizations.add("<Globex> & Co") for _ in range(2))
    verified("example.com", owner.pk)
    binding = bindings.bind(other.pk, "example.com", bundle())
    with pytest.raises(Refusal, match=re.escape(f"{other} does not own example.com")):
        bindings.activate(binding.pk)
    page = Form(admin_client, verb_url(binding, "activate")).response.text
    assert f": {link_to(other)} does not own example.com: it belongs to {link_to(owner)}." in page
    assert link_to(other) in admin_client.get(page_url(binding)).text
    assert str(other) in words(admin_client.get(list_url(Binding)))


def test_a_preview_lists_every_record_that_will_change(admin_client):
    claim = verified("example.com")
    names = [active(claim, f"s{n}.example.com").trust_domain for n in range(55)]
    page = Form(admin_client, verb_url(claim, "revoke")).text
    assert [name for name in names if f" {name} suspended" not in page] == []


def test_a_preview_shows_the_bindings_whose_proof_will_change(admin_client, binding, zone):
    zone.publish(claim := Claim.objects.get())
    form = Form(admin_client, verb_url(claim, "verify"))
    assert "example.com verified by dns" in form.text
    assert Binding.objects.get().verified_by == "operator"
    assert "Also: 1 binding verified by dns." in form.submit()


def test_links_to_lists_are_filters_that_no_text_can_match(admin_client):
    ours = verified("example.com")
    mimic = organizations.add(f"{ours.organization_id} {ours.pk}").pk
    theirs = verified("example.org", mimic)
    for claim in (ours, theirs):
        active(claim)
        claims.delegate(claim.pk, f"a.{claim.domain}", claim.organization_id)
    for start, models in [
        (ours.organization, [Claim, Delegation, Binding]),
        (ours, [Delegation, Binding]),
    ]:
        page = admin_client.get(page_url(start)).text
        urls = re.findall('href="([^"]*)">Show them in their list', page)
        found = [admin_client.get(url).context["cl"].result_list for url in urls]
        assert found == [[*it.objects.filter(organization=ours.organization)] for it in models]
    assert listed(admin_client, Binding, organization="no\0ne") == []


def test_with_many_organizations_a_form_asks_for_an_id(admin_client, monkeypatch):
    monkeypatch.setattr(forms, "MOST_CHOICES", 1)
    organization(), organization()
    form = Form(admin_client, verb_url(Claim, "create"))
    assert "A secret name" not in form.text
    assert "No organization has this id" in form.submit(organization="x", domain="a.com")
    assert "Added" in form.submit(organization=Organization.objects.first().pk, domain="a.com")


@pytest.mark.parametrize("uses", [[], ["jwt-svid"], ["x509-svid"]])
def test_activating_a_bundle_with_no_authority_tells_of_the_placeholder(admin_client, uses):
    claim, data = verified("example.com"), json.dumps({"keys": [*map(jwk, uses)]}).encode()
    first, second = (bindings.bind(claim.organization_id, f"{it}.example.com", data) for it in "ab")
    form, errors = Form(admin_client, verb_url(first, "activate")), io.StringIO()
    call_command("directory", "activate", second.pk, stdout=io.StringIO(), stderr=errors)
    preview, outcome = form.text, form.submit().partition("Activated the binding")[2][:250]
    for said in (preview, outcome, words(admin_client.get(page_url(second))), errors.getvalue()):
        assert ("placeholder authority" in said) == ("x509-svid" not in uses)
    assert ("will get its bundle" in preview) == ("x509-svid" in uses)


def test_a_bundle_is_shown_in_its_own_letters(admin_client, binding):
    bindings.set_bundle(binding.pk, bundle(jwk(kid="ключ"), spiffe_sequence=6))
    assert '"kid": "ключ"' in words(admin_client.get(page_url(binding)))
