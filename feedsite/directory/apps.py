from django.apps import AppConfig


class DirectoryConfig(AppConfig):
    name = "feedsite.directory"

    def ready(self) -> None:
        from changes import scheduling
        from feedsite.directory import takebacks  # noqa: F401
        from feedsite.directory.actions import rechecks

        scheduling.every(60, rechecks.recheck_due)
