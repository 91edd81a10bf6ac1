import sys
from typing import Any

from changes import upkeep
from changes.backends import backend
from changes.management.base import Command as BaseCommand
from changes.management.stop_event import on_signals, stop_on_signals


class Command(BaseCommand):
    help = "Number backlogs, run subscriptions, prune and watch for restores, until stopped."
    is_background = True

    def handle(self, **options: Any) -> None:
        with on_signals(sys.exit):
            upkeep.prepare()
            backend.connections.release()
            with stop_on_signals(upkeep.start()) as stop:
                stop.wait()
                upkeep.finish()
