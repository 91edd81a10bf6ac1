from django.apps import AppConfig


class DirectoryConfig(AppConfig):
    name = "feedsite.directory"

    def ready(self) -> None:
        from changes import upkeep
        from feedsite.directory.actions import rechecks

        upkeep.every(60, rechecks.recheck_due)
