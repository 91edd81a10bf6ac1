from importlib.util import find_spec

from django.apps import AppConfig
from django.core.exceptions import ImproperlyConfigured
from django.db.models.signals import pre_save


class WebhooksConfig(AppConfig):
    name = "changes.webhooks"
    # A project may well have an app called "webhooks".
    label = "changes_webhooks"
    verbose_name = "Webhooks"

    def ready(self) -> None:
        if not all(map(find_spec, ("anyio", "httpcore", "standardwebhooks"))):
            raise ImproperlyConfigured("changes.webhooks needs feedsite-changes[webhooks].")
        from changes.install.fixtures import refuse_fixture
        from changes.webhooks import addresses, takebacks  # noqa: F401

        addresses.allowed_networks()
        # A fixture could bring back a removed webhook, or make a copy of the site send to one.
        pre_save.connect(refuse_fixture, self.get_model("Webhook"))
