"""History outlives the operators who made it."""

import pytest
from django.contrib.admin.models import LogEntry
from django.contrib.auth.models import User
from django.test import Client

from notes.models import Account
from tests.admin.forms import Form, listed, page_url, verb_url, words
from tests.factories import StaffFactory

pytestmark = pytest.mark.django_db

USERS = "/admin/auth/user/"


@pytest.mark.parametrize("way", ["page", "list", "code"])
def test_a_deleted_operators_entries_stay_and_say_who_acted(admin_client, admin_user, alice, way):
    account = Account.objects.get()
    # The second has the name that the first had.
    for verb in ("disable", "enable"):
        operator = StaffFactory(username="mod", permissions=["change_account"])
        (client := Client()).force_login(operator)
        Form(client, verb_url(account, verb)).submit()
        url, data = {
            "page": (f"{USERS}{operator.pk}/delete/", {}),
            "list": (USERS, {"action": "delete_selected", "_selected_action": operator.pk}),
        }.get(way, (None, None))
        if url:
            asked = words(admin_client.post(url, data))
            assert ("stays in History" in asked, "Log entr" in asked) == (True, False)
            admin_client.post(url, data | {"post": "yes"})
        else:
            User.objects.filter(username="mod").delete()
        assert client.get("/admin/").status_code == 302
    history = words(admin_client.get(page_url(account).replace("change", "history")))
    assert "mod (deleted) Enabled the account" in history
    assert "mod (deleted) Disabled the account" in history
    assert list(listed(admin_client, User)) == [admin_user]
    placeholder = LogEntry.objects.earliest("pk").user
    assert (placeholder.is_active, placeholder.has_usable_password()) == (False, False)
    admin_client.post(f"{USERS}{placeholder.pk}/delete/", {"post": "yes"})
    assert LogEntry.objects.filter(user=placeholder).count() == 2
