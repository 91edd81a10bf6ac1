import signal
from typing import Any

from changes import upkeep
from changes.management.base import Command as BaseCommand


class Command(BaseCommand):
    help = "Number backlogs, send webhooks, prune and watch for restores, until stopped."

    def handle(self, **options: Any) -> None:
        upkeep.prepare()
        stop = upkeep.start()
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: stop.set())
        stop.wait()
        upkeep.finish()
