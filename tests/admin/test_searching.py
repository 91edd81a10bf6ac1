import pytest

from feedsite.directory.actions import bindings, organizations
from feedsite.directory.models import Binding
from tests.admin.forms import listed
from tests.directory.making import bundle

pytestmark = pytest.mark.django_db

OWNERS = {
    "prod.a.example": "Globex",
    "test.a.example": "Globex",
    "prod.b.example": "Ørsted A/S",
    "c.example": "ΟΔΟΣ [é*]^?\\ 100%",
}
FOUND = {
    "globex prod": ["prod.a.example"],
    " PROD   gloBEX ": ["prod.a.example"],
    "ørsted": ["prod.b.example"],
    "ØRSTED prod": ["prod.b.example"],
    "ørsted globex": [],
    "οδος": ["c.example"],
    "[É*]^?\\": ["c.example"],
    "ø*d": [],
    "ø?sted": [],
    "ø.sted": [],
    "0% ex": ["c.example"],
    "e " * 1000: [],
}


def test_each_word_matches_some_field_in_any_case(admin_client):
    for name, owner in OWNERS.items():
        bindings.bind(organizations.add(owner).pk, name, bundle())
    found = {q: [it.trust_domain for it in listed(admin_client, Binding, q=q)] for q in FOUND}
    assert found == FOUND
