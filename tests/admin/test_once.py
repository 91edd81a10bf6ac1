"""One confirmation acts once, and a page that is out of date says what has happened."""

import pytest
from django.contrib import admin
from django.test import Client

from changes.admin.verbs import VerbAdmin
from changes.models import Confirmation, Epoch
from changes.recovery import epochs
from feedsite.directory.actions import bindings
from feedsite.directory.models import Binding, Claim, Organization
from feedsite.ops import demo
from notes import accounts
from notes.models import Account, Note
from tests.admin.forms import Form, verb_url, words
from tests.directory.making import bundle, organization
from tests.support.waiting import in_thread

pytestmark = pytest.mark.django_db


@pytest.mark.parametrize(
    ("model", "verb", "data"),
    [
        (Epoch, "rotate", {"reason": "drill"}),
        (Account, "create", {}),
        (Organization, "create", {"name": "One"}),
        (Claim, "create", {"domain": "example.com"}),
        (Binding, "create", {"trust_domain": "example.com", "pasted": bundle().decode()}),
    ],
)
def test_a_repeat_makes_nothing_and_says_what_was_done(admin_client, model, verb, data):
    data = data | {"organization": organization()}
    form, before = Form(admin_client, verb_url(model, verb)), model.objects.count()
    form.submit(**data)
    outcome = Confirmation.objects.get().outcome
    going_back = admin_client.get(f"{form.url}?once={form.hidden['once']}")
    for page in (form.submit(**data), words(going_back)):
        assert "admin confirmed this already" in page
        assert outcome in page
    assert model.objects.count() == before + 1
    Form(admin_client, form.url).submit(**data)
    assert model.objects.count() == before + 2


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("is_one_page", [True, False])
def test_requests_that_race_rotate_once(admin_user, is_one_page):
    clients, before = [Client() for _ in range(4)], Epoch.objects.count()
    for client in clients:
        client.force_login(admin_user)
    forms = [Form(client, verb_url(Epoch, "rotate")) for client in clients]
    for form in forms if is_one_page else ():
        form.hidden = forms[0].hidden
    pages = [it.result() for it in [in_thread(form.submit, reason="drill") for form in forms]]
    assert Epoch.objects.count() == before + 1
    told = "confirmed this already" if is_one_page else "admin started an epoch of every feed"
    assert sum(told in page for page in pages) == 3


def test_no_verb_acts_on_a_post_that_no_page_sent(admin_client):
    demo.load()
    tried = 0
    for model, its_admin in admin.site._registry.items():
        for name, verb in its_admin.verbs.items() if isinstance(its_admin, VerbAdmin) else ():
            fit = filter(verb.when, its_admin.get_queryset(None)) if verb.when else [model]
            for target in list(fit)[:1]:
                page = words(
                    admin_client.post(verb_url(target, name), {"reason": "x", "name": "x"})
                )
                assert "out of date, so nothing was done" in page
                tried += 1
    assert (Confirmation.objects.count(), tried > 20) == (0, True)


def test_a_second_tab_does_not_replace_the_key_that_was_just_copied(admin_client, alice):
    account = Account.objects.get()
    first, second = (Form(admin_client, verb_url(account, "replace_key")) for _ in range(2))
    first.submit()
    key = Account.objects.get().key_hash
    assert "shown then, and only then" in first.submit()
    assert f"Replaced the key of {account}" in second.submit()
    assert Account.objects.get().key_hash == key
    assert "shown only this once" in second.submit()


def test_changes_made_elsewhere_make_a_page_stale(admin_client, alice):
    demo.load()
    note, binding = alice.post(), bindings.bind(organization(), "example.com", bundle())
    withdraw = Form(admin_client, verb_url(Note.objects.get(uid=note["id"]), "withdraw"))
    rotate = Form(admin_client, verb_url(Epoch, "rotate"))
    replace = Form(admin_client, verb_url(account := Account.objects.get(), "replace_key"))
    revoke = Form(admin_client, verb_url(binding, "revoke"))
    alice.withdraw(note), accounts.replace_key(account), bindings.set_bundle(binding.pk, bundle())
    epochs.rotate(by="a command", reason="a restore")
    assert "does not apply now" in (page := withdraw.submit())
    assert "by its author" in page
    assert "a command started an epoch of every feed: “a restore”" in rotate.submit(reason="x")
    assert "out of date" in replace.submit()
    assert "Its last change: bundle set" in revoke.submit()
    assert not Confirmation.objects.exists()


def test_a_refused_form_can_be_mended_and_sent_again(admin_client):
    form, org = Form(admin_client, verb_url(Claim, "create")), organization()
    assert "public suffix" in form.submit(organization=org, domain="com")
    assert "Added a pending claim on a.com." in form.submit(organization=org, domain="a.com")
