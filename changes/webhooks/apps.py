from importlib.util import find_spec

from django.apps import AppConfig
from django.core.exceptions import ImproperlyConfigured


class WebhooksConfig(AppConfig):
    name = "changes.webhooks"
    # A project may well have an app called "webhooks".
    label = "changes_webhooks"
    verbose_name = "Webhooks"

    def ready(self) -> None:
        if not all(map(find_spec, ("anyio", "httpcore", "standardwebhooks"))):
            raise ImproperlyConfigured("changes.webhooks needs feedsite-changes[webhooks].")
        from changes import upkeep
        from changes.webhooks import dispatching, takebacks  # noqa: F401

        upkeep.always(dispatching.run)
