import pytest

from tests.admin.forms import Form, verb_url


@pytest.fixture
def do(admin_client):
    """Opens a verb's page and submits it. Gives the text of the page where that ends."""

    def do(target, verb, **data):
        return Form(admin_client, verb_url(target, verb)).submit(**data)

    return do
