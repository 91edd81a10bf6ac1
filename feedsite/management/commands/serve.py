import socket
from ipaddress import ip_address
from typing import Any

from django.conf import settings
from django.core.management import call_command
from django.core.management.base import BaseCommand, CommandError, CommandParser
from django.db import connections

from changes import upkeep
from feedsite.ops import demo, metrics
from feedsite.ops.backups import archive
from feedsite.ops.server import capacity, startup
from feedsite.ops.server.run import run


class Command(BaseCommand):
    help = "Migrate, then serve the API, the admin and static files, and keep the feeds up."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("--host", default="127.0.0.1", help="default: %(default)s")
        parser.add_argument("--port", type=int, default=8000, help="default: %(default)s")
        parser.add_argument("--workers", type=int, default=1, help="processes; default: 1")
        parser.add_argument(
            "--demo", action="store_true", help="fill an empty database with samples"
        )

    def handle(self, *, host: str, port: int, workers: int, **options: Any) -> None:
        if not 1 <= port <= 65535:
            raise CommandError("--port must be from 1 to 65535.")
        if workers < 1:
            raise CommandError("--workers must be 1 or more.")
        address = free_address(host, port)
        if not settings.CONFIGURED_URL:
            if not ip_address(address).is_loopback:
                raise CommandError(
                    "Set FEEDSITE_URL to the address that clients will use. It is needed when "
                    "--host is not loopback, because it goes into every note's permanent origin."
                )
            name = f"[{address}]" if ":" in address else address
            settings.FEEDSITE_URL = f"http://{name}:{port}"

        each = capacity.of_each(workers)
        startup.warn_if_not_durable()
        with startup.lock():
            call_command("migrate", verbosity=0, interactive=False)
            upkeep.prepare()
            archive.sweep()
            if password := startup.create_first_operator():
                self.say(f"Created the operator admin. Password, shown once: {password}")
            if with_demo := options["demo"] and demo.load():
                # Or the first reader could find a worker still numbering them, and get none.
                upkeep.number_backlogs()
                self.say("Loaded the demo records.")
        # A connection must not be shared with forked workers.
        connections.close_all()
        metrics.reset()

        run(address, port, workers, each, on_listening=lambda: self.announce(with_demo))
        upkeep.finish()

    def announce(self, with_demo: bool) -> None:
        base = settings.FEEDSITE_URL
        paths = ["/admin/", "/changes", "/v1/changes", *(demo.PATHS if with_demo else ())]
        self.say("\n  ".join([f"Feedsite is at {base}/", *(base + path for path in paths)]))

    def say(self, text: str) -> None:
        self.stdout.write(text)
        self.stdout.flush()


def free_address(host: str, port: int) -> str:
    """Granian binds with SO_REUSEPORT, and would silently share a port with another server."""
    try:
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        # It does not listen, or a script that waits for the port would go on too early.
        with socket.socket(family) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
            probe.bind(address)
            return str(address[0])
    except (OSError, UnicodeError) as error:
        raise CommandError(f"Cannot listen on {host}, port {port}: {error}") from None
