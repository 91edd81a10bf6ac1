from django.apps import AppConfig


class DirectoryConfig(AppConfig):
    name = "feedsite.directory"

    def ready(self) -> None:
        from changes import upkeep
        from feedsite.directory import takebacks  # noqa: F401
        from feedsite.directory.actions import rechecks

        upkeep.every(60, rechecks.recheck_due)
