from typing import Any

from django.core.management.commands import flush

from changes import install


class Command(flush.Command):
    """Django's own. A test case may tell it to send no post_migrate, which would leave no feed."""

    def handle(self, **options: Any) -> None:
        super().handle(**options)
        if options.get("inhibit_post_migrate"):
            install.after_migrate(options["database"])
