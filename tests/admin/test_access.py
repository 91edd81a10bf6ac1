"""Links lead only where the user may go, errors are pages, and nobody is locked out."""

import html
import re
from urllib.parse import urljoin

import pytest
from django.contrib.auth.models import User
from django.test import Client

from feedsite.admin import LOCKED_OUT
from feedsite.ops import demo
from notes.models import Account, Note
from tests.admin.forms import Form, verb_url
from tests.factories import StaffFactory
from tests.support.api import Author, read_all

pytestmark = pytest.mark.django_db


@pytest.mark.parametrize(
    "permissions",
    [
        ["view_event", "view_withdrawal", "rotate_epoch"],
        ["change_note", "view_organization", "view_delegation"],
        ["change_report", "change_claim", "add_delegation"],
        ["change_account", "change_binding"],
    ],
)
def test_no_link_ends_in_a_refusal(client, permissions):
    demo.load()
    note = Note.objects.filter(is_withdrawn=False).first()
    Author().report(
        {"id": note.uid, "revision": note.revision, "url": f"/notes/{note}"}, outcome="flag"
    )
    read_all(), read_all("/v1/changes")
    client.force_login(StaffFactory(permissions=permissions))
    waiting, kinds = ["/admin/"], set()
    while waiting:
        page = client.get(url := waiting.pop())
        assert page.status_code == 200, url
        for link in re.findall('<a [^>]*href="([^"#]+)"', page.text):
            target = urljoin(url, html.unescape(link))
            kind = re.sub(r"\d+|[a-z]+_\w{26}|\?.*", "", target)
            if (
                target.startswith("/admin/")
                and (kind, url.split("?")[0]) not in kinds
                and len([k for k in kinds if k[0] == kind]) < 3
            ):
                kinds.add((kind, url.split("?")[0]))
                waiting.append(target)
    assert len(kinds) > 10


def test_a_verb_ends_on_a_page_that_its_user_may_see(client):
    client.force_login(StaffFactory(permissions=["add_account", "add_organization"]))
    form = Form(client, "/admin/directory/organization/do/create/")
    assert "Added One" in form.submit(name="One")
    (form := Form(client, verb_url(Account, "create"))).submit()
    assert "/admin/notes/" not in form.response.text


def test_errors_are_pages(admin_client, admin_user, client):
    client.force_login(StaffFactory())
    (strict := Client(enforce_csrf_checks=True)).force_login(admin_user)
    create = "/admin/directory/binding/do/create/"
    for status, words, answer in [
        (404, "no such page", admin_client.get("/admin/notes/nose/")),
        (404, "no such page", admin_client.get("/admin/notes/note/9/change/")),
        (413, "over 4096 KiB", admin_client.post(create, {"pasted": "x" * 5_000_000})),
        (403, "lack the permission", client.get(create)),
        (403, "Open the form again", strict.post(create)),
    ]:
        assert (answer.status_code, answer["Content-Type"][:9]) == (status, "text/html")
        assert (words in answer.text, 'href="/admin/"' in answer.text) == (True, True)


def test_the_last_superuser_cannot_be_locked_out(admin_client, admin_user):
    page = f"/admin/auth/user/{admin_user.pk}"
    whole = {"username": "admin", "date_joined_0": "2026-01-01", "date_joined_1": "00:00"}
    statuses = dict.fromkeys(["is_active", "is_staff", "is_superuser"], "on")
    attempts = [(f"{page}/change/", whole | statuses | {name: ""}) for name in statuses]
    attempts += [
        (f"{page}/password/", {"usable_password": "false", "unset-password": "yes"}),
        (
            "/admin/auth/user/",
            {"action": "delete_selected", "_selected_action": admin_user.pk, "post": "yes"},
        ),
        (f"{page}/delete/", {"post": "yes"}),
    ]
    for url, data in attempts:
        assert LOCKED_OUT in admin_client.post(url, data).text
    User.objects.create_superuser("second", password="x")
    admin_client.post(*attempts[-1])
    assert User.objects.get(is_active=True).username == "second"
