from django.apps import AppConfig, apps
from django.db.models.signals import post_migrate, pre_migrate, pre_save
from django.utils.module_loading import autodiscover_modules

from changes.utils import query_caches


class ChangesConfig(AppConfig):
    name = "changes"
    verbose_name = "Change feeds"
    default_auto_field = "django.db.models.BigAutoField"

    def ready(self) -> None:
        from changes import checks, install  # noqa: F401
        from changes.install.fixtures import refuse_fixture, watch_connections
        from changes.log import erasure  # noqa: F401
        from changes.pipeline import signals  # noqa: F401
        from changes.subscriptions import failed_deliveries, models, registration  # noqa: F401

        query_caches.exempt(*(it.label for it in apps.get_app_configs() if self._owns(it)))
        watch_connections()
        pre_save.connect(refuse_fixture, models.Subscription)
        pre_migrate.connect(install.before_migrate, sender=self)
        post_migrate.connect(install.after_migrate, sender=self)
        autodiscover_modules("feeds")

    def _owns(self, app: AppConfig) -> bool:
        return app.name.partition(".")[0] == self.name
