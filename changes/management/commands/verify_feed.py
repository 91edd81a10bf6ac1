from typing import Any

from changes.errors import Refusal
from changes.log.verifying import problems
from changes.management.base import Command as BaseCommand
from changes.management.progress import progress

SHOWN = 100


class Command(BaseCommand):
    help = "Exit 1 if records, events, scopes and heads disagree."

    def handle(self, **options: Any) -> None:
        count = 0
        with progress("Verifying") as advance:
            for count, problem in enumerate(problems(advance), 1):
                if count <= SHOWN:
                    self.stdout.write(problem)
        if count:
            raise Refusal(f"Problems found: {count}.")
        self.stdout.write("Records, events, scopes and heads agree.")
