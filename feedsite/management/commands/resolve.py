import json
from dataclasses import asdict
from typing import Any

from django.core.management.base import CommandError, CommandParser

from feedsite.client import resolve
from feedsite.management.clients import ClientCommand


class Command(ClientCommand):
    help = "Verify a node's answer for a trust domain, and print the bundle."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("url", metavar="URL", help="the node's base URL")
        parser.add_argument("trust_domain", metavar="TRUST_DOMAIN")
        parser.add_argument("--issuer", metavar="URL", help="its FEEDSITE_URL, if that is not URL")
        parser.add_argument(
            "--json", action="store_true", help="print the claims too, in any state"
        )

    def handle(self, *, url: str, trust_domain: str, issuer: str | None, **options: Any) -> None:
        resolution = resolve(url, trust_domain, issuer=issuer)
        if resolution is None:
            raise CommandError(f"The node publishes no binding for {trust_domain!r}.")
        if options["json"]:
            self.stdout.write(json.dumps(asdict(resolution)))
        elif resolution.bundle is None:
            raise CommandError(f"The binding is {resolution.claims['state']!r}, not active.")
        else:
            self.stdout.write(resolution.bundle)
