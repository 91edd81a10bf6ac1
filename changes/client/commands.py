"""The commands `follow` and `mirror`, for `python -m changes` and for `feedsite`."""

import json
import os
import subprocess
import sys
from argparse import ArgumentParser
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, closing
from functools import partial
from pathlib import Path
from typing import Any

from changes.client import follower, remote
from changes.client.comparison import Difference
from changes.client.errors import ClientError, ResyncNeeded
from changes.client.records import SNAPSHOT_FEED, Format

FOLLOW_HELP = "Print each event of a feed as a line of JSON."
MIRROR_HELP = "Keep a copy of a feed's records, or check one."
MAX_HEADER_FILE = 64 * 1024

Options = Mapping[str, Any]
Write = Callable[[str], object]
# Given a label, a progress bar yields the function to call with each amount of work done.
ProgressBar = Callable[[str], AbstractContextManager[Callable[[int], None]]]


def exit_status(error: Exception) -> int:
    return 3 if isinstance(error, ResyncNeeded) else 1


def add_follow_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("url", metavar="URL", help="a feed, with any scope")
    parser.add_argument("--state", metavar="FILE", help="where to keep the position")
    parser.add_argument("--once", action="store_true", help="stop when caught up")
    parser.add_argument("--exec", metavar="CMD", help="run with each event on standard input")
    parser.add_argument("--on-resync", metavar="CMD", help="reloads everything after a 410")
    _add_headers(parser)


def follow(options: Options, write: Write) -> None:
    events = follower.follow(
        options["url"],
        state=options["state"],
        once=options["once"],
        on_resync=partial(run, options["on_resync"], "") if options["on_resync"] else None,
        headers=headers_of(options),
    )
    # An event may hold a whole number of any size.
    sys.set_int_max_str_digits(0)
    try:
        with closing(events):
            for event in events:
                line = json.dumps(event) + "\n"
                if options["exec"]:
                    run(options["exec"], line)
                write(line)
                sys.stdout.flush()
    except ResyncNeeded as error:
        advice = "Pass --on-resync CMD to reload what you depend on and go on."
        raise ResyncNeeded(f"{error} {advice}") from None
    except BrokenPipeError:
        # Redirect stdout, or Python reports the error again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)


def add_mirror_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("url", metavar="URL", help="a feed, with any scope")
    parser.add_argument(
        "destination",
        metavar="DESTINATION",
        help="a SQLite file, postgresql://HOST/DATABASE?table=NAME or opensearch+https://HOST/NAME",
    )
    parser.add_argument("--once", action="store_true", help="stop when caught up")
    parser.add_argument("--check", action="store_true", help="name the records that differ")
    parser.add_argument("--repair", action="store_true", help="name them, and mend them")
    _add_headers(parser)


def mirror(
    options: Options,
    write: Write,
    progress: ProgressBar,
    formats: Sequence[Format] = (SNAPSHOT_FEED,),
) -> None:
    given = options["url"], options["destination"]
    shared: dict[str, Any] = {"headers": headers_of(options), "formats": formats}
    if not (options["check"] or options["repair"]):
        with progress("Events mirrored") as advance:
            remote.mirror(
                *given, once=options["once"], on_page=lambda it: advance(len(it)), **shared
            )
        return

    def show(difference: Difference) -> None:
        write(json.dumps(difference._asdict()) + "\n")

    report = remote.check(*given, repair=options["repair"], on_difference=show, **shared)
    if report.differences and not report.is_repaired:
        raise ClientError(f"{report} Pass --repair to mend the copy.")
    print(report, file=sys.stderr)


def run(command: str, input: str) -> None:
    if status := subprocess.run(command, shell=True, input=input, text=True).returncode:
        on = f" on {input.strip()}" if input else ""
        raise ClientError(f"{command!r} exited with {status}{on}. The next run tries again.")


def _add_headers(parser: ArgumentParser) -> None:
    each: Any = {"action": "append", "default": []}
    parser.add_argument("--header", metavar="'NAME: VALUE'", help="sent with each request", **each)
    parser.add_argument("--header-file", metavar="FILE", help="has one on each line", **each)


def headers_of(options: Options) -> dict[str, str]:
    """Parse --header and --header-file. Errors never quote a line, which may hold a secret."""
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
            raise ClientError(f"{where} is not NAME: VALUE.")
        if (name := name.strip().lower()) in headers:
            raise ClientError(f"{where} repeats a header's name.")
        headers[name] = value.strip()
    return headers


def _read(path: Path) -> str:
    with path.open("rb") as file:
        data = file.read(MAX_HEADER_FILE + 1)
    if len(data) > MAX_HEADER_FILE:
        raise ClientError(f"{path} is over {MAX_HEADER_FILE // 1024} KiB.")
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeError:
        raise ClientError(f"{path} is not UTF-8 or UTF-16.") from None
