import json
import os
import sys
from contextlib import closing
from functools import partial
from typing import Any

from django.core.management.base import CommandError, CommandParser

from feedsite.client import ResyncNeeded, follow
from feedsite.management.clients import ClientCommand, add_headers, headers_of, run


class Command(ClientCommand):
    help = "Print each event of a feed as a line of JSON."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("url", metavar="URL", help="/changes or /v1/changes, with any scope")
        parser.add_argument("--state", metavar="FILE", help="where to keep the position")
        parser.add_argument("--once", action="store_true", help="stop when caught up")
        parser.add_argument("--exec", metavar="CMD", help="run with each event on standard input")
        parser.add_argument(
            "--on-resync", metavar="CMD", help="reloads everything; not for /changes"
        )
        add_headers(parser)

    def handle(self, *, url: str, state: str | None, once: bool, **options: Any) -> None:
        on_resync = partial(run, options["on_resync"], "") if options["on_resync"] else None
        events = follow(
            url, state=state, once=once, on_resync=on_resync, headers=headers_of(options)
        )
        try:
            with closing(events):
                for event in events:
                    line = json.dumps(event) + "\n"
                    if options["exec"]:
                        run(options["exec"], line)
                    self.stdout.write(line)
                    self.stdout.flush()
        except ResyncNeeded as error:
            message = f"{error} Pass --on-resync CMD to reload what you depend on and go on."
            raise CommandError(message, returncode=3) from None
        except BrokenPipeError:
            # Otherwise Python complains again when it flushes at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            sys.exit(1)
