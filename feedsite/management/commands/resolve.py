from typing import Any

from django.core.management.base import BaseCommand, CommandError, CommandParser

from feedsite.client import ClientError, resolve


class Command(BaseCommand):
    help = "Verify a node's answer for a trust domain, and print the bundle."
    requires_system_checks = ()

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("url", metavar="URL", help="the node's base URL")
        parser.add_argument("trust_domain", metavar="TRUST_DOMAIN")
        parser.add_argument("--issuer", metavar="URL", help="its FEEDSITE_URL, if that is not URL")

    def handle(self, *, url: str, trust_domain: str, issuer: str | None, **options: Any) -> None:
        try:
            resolution = resolve(url, trust_domain, issuer=issuer)
        except ClientError as error:
            raise CommandError(error) from None
        if resolution is None:
            raise CommandError(f"The node publishes no binding for {trust_domain!r}.")
        if resolution.bundle is None:
            raise CommandError(f"The binding is {resolution.claims['state']!r}, not active.")
        self.stdout.write(resolution.bundle)
