from functools import partial
from typing import Any

from django.core.management.base import CommandParser

from feedsite.client import sync_bundles
from feedsite.management.clients import ClientCommand, run


class Command(ClientCommand):
    help = "Keep NAME.json, NAME.pem and NAME.jwks.json in a folder as the directory signs them."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("url", metavar="URL", help="the node's base URL")
        parser.add_argument("folder", metavar="FOLDER")
        parser.add_argument("names", metavar="NAME", nargs="+", help="a trust domain")
        parser.add_argument("--once", action="store_true", help="stop when caught up")
        parser.add_argument("--issuer", metavar="URL", help="its FEEDSITE_URL, if that is not URL")
        parser.add_argument("--exec", metavar="CMD", help="run at the start, and after a change")

    def handle(self, *, url: str, folder: str, names: list[str], **options: Any) -> None:
        on_change = partial(run, options["exec"], "") if options["exec"] else None
        given = {name: options[name] for name in ("once", "issuer")}
        sync_bundles(url, folder, names, on_change=on_change, **given)
