"""What the commands that read another node have in common."""

import json
import subprocess
from pathlib import Path
from typing import Any

from django.core.management.base import BaseCommand, CommandError, CommandParser

from feedsite.client import ClientError

MAX_HEADER_FILE = 64 * 1024


class ClientCommand(BaseCommand):
    requires_system_checks = ()

    def execute(self, *args: Any, **options: Any) -> Any:
        try:
            return super().execute(*args, **options)
        except (ClientError, OSError) as error:
            raise CommandError(error) from None


def run(command: str, input: str) -> None:
    if status := subprocess.run(command, shell=True, input=input, text=True).returncode:
        on = f" on {input.strip()}" if input else ""
        raise CommandError(f"{command!r} exited with {status}{on}. The next run tries again.")


def add_headers(parser: CommandParser) -> None:
    each: Any = {"action": "append", "default": []}
    parser.add_argument("--header", metavar="'NAME: VALUE'", help="sent with each request", **each)
    parser.add_argument("--header-file", metavar="FILE", help="has one on each line", **each)


def headers_of(options: dict[str, Any]) -> dict[str, str]:
    """No message shows a line, since it may hold a secret."""
    lines = [
        (f"Line {number} of {file}", line)
        for file in options["header_file"]
        for number, line in enumerate(_read(Path(file)).splitlines(), 1)
        if line.strip()
    ]
    headers = {}
    for where, line in lines + [("A --header", line) for line in options["header"]]:
        name, colon, value = line.partition(":")
        if not colon:
            raise CommandError(f"{where} is not NAME: VALUE.")
        if (name := name.strip().lower()) in headers:
            raise CommandError(f"{where} repeats a header's name.")
        headers[name] = value.strip()
    return headers


def _read(path: Path) -> str:
    with path.open("rb") as file:
        data = file.read(MAX_HEADER_FILE + 1)
    if len(data) > MAX_HEADER_FILE:
        raise CommandError(f"{path} is over {MAX_HEADER_FILE // 1024} KiB.")
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeError:
        raise CommandError(f"{path} is not UTF-8 or UTF-16.") from None
