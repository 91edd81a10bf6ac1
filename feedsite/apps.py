from django.apps import AppConfig
from django.contrib.admin import apps


class FeedsiteConfig(AppConfig):
    name = "feedsite"
    default = True

    def ready(self) -> None:
        from changes import scheduler
        from feedsite.ops import operators  # noqa: F401
        from feedsite.ops.backups import archive

        scheduler.every(5, archive.sweep)


class AdminConfig(apps.AdminConfig):
    default = False
    default_site = "feedsite.web.admin_site.FeedsiteAdmin"
