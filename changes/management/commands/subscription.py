import json
from typing import Any

from django.core.management.base import CommandError, CommandParser

from changes import upkeep
from changes.backends import backend
from changes.errors import Refusal
from changes.management.base import Command as BaseCommand
from changes.management.base import add_verbs, operator_name
from changes.management.progress import progress
from changes.management.stop_event import stop_on_signals
from changes.subscriptions import (
    actions,
    failed_deliveries,
    foreground,
    mirror_check,
    runner,
    status,
)
from changes.subscriptions.declarations import STARTS
from changes.subscriptions.models import COPIED, Subscription

VERBS = {
    "list": ("print each subscription with its state, lag and last error",),
    "pause": ("stop it, and keep its place", "name"),
    "resume": ("go on from there, at once, even in a copy of the database", "name"),
    "retry": ("try its failed deliveries, or the event that fails, again now", "name"),
    "skip": ("go past the event that fails or the oldest failed delivery, and record that", "name"),
    "restart": ("begin anew from now, from the start or from the snapshot", "name"),
    "run": ("run subscriptions without the rest of upkeep",),
    "check": ("compare a mirror's copy with the tables, and exit 1 if they differ", "name"),
    "remove": ("delete the place of one that is no longer declared", "name"),
}


class Command(BaseCommand):
    help = "Manage functions, handlers, mirrors and webhooks. Each verb prints one JSON object."
    is_background = True

    def add_arguments(self, parser: CommandParser) -> None:
        verbs = add_verbs(parser, VERBS)
        verbs["restart"].add_argument("--from", choices=STARTS, required=True)
        verbs["run"].add_argument("names", metavar="NAME", nargs="*", help="default: all")
        verbs["run"].add_argument("--once", action="store_true", help="end when each has caught up")
        verbs["skip"].add_argument("--all", action="store_true", help="every failed delivery")
        verbs["check"].add_argument("--repair", action="store_true", help="mend what differs")

    def handle(self, *, verb: str, **given: Any) -> None:
        match verb:
            case "list":
                self.print({"subscriptions": [*map(status.show, status.every())]})
            case "run":
                self.run(given["names"], given["once"])
            case "check":
                self.compare(given["name"], given["repair"])
            case _:
                self.print(act(verb, given))

    def print(self, answer: dict[str, Any]) -> None:
        self.stdout.write(json.dumps(answer))

    def run(self, names: list[str], once: bool) -> None:
        for name in names:
            actions.check_runnable(row := actions.find(name))
            if once and row.has_failed_deliveries:
                failed_deliveries.retry(row)
        is_done = True
        backend.connections.release()
        with stop_on_signals() as stop, upkeep.watching_for_restores():
            if once:
                is_done = runner.run_once(stop, names)
            else:
                runner.run(stop, names)
        rows = [row for row in status.every() if row.pk in names or not names]
        self.print({"subscriptions": [*map(status.show, rows)]})
        failed = failed_deliveries.counts()
        if once and (failing := [it.pk for it in rows if it.state == "failing" or it.pk in failed]):
            raise CommandError(f"Failing: {', '.join(failing)}.")
        copies = [row.pk for row in rows if row.is_in_a_copy and not (row.paused or row.obstacle)]
        if once and copies:
            raise CommandError(f"Paused: {', '.join(copies)}. {COPIED}")
        if not is_done:
            raise CommandError("It ended before each had caught up.")

    def compare(self, name: str, repair: bool) -> None:
        with progress(f"Checking {name}") as advance:
            report = mirror_check.check(actions.find(name), repair=repair, advance=advance)
        self.print({"name": name, **status.show_result(report)})
        if report.undescribed:
            raise CommandError("The function fails for some records. verify_feed says why.")
        if report.differences and not repair:
            raise CommandError("The copy differs from the tables. --repair mends it.")
        if (row := actions.find(name)).state == "failing":
            raise CommandError(f"The mirror is failing: {row.last_error}")


def act(verb: str, given: dict[str, Any]) -> dict[str, Any]:
    row = actions.find(given["name"])
    match verb:
        case "pause":
            return status.show(actions.pause(row, f"{operator_name()} paused it."))
        case "resume":
            return status.show(actions.resume(row))
        case "restart":
            return status.show(actions.restart(row, given["from"]))
        case "retry":
            foreground.retry(row)
            return status.show(actions.find(row.pk))
        case "skip":
            skipped = foreground.skip(row, operator_name(), every=given["all"])
            return status.show(actions.find(row.pk)) | {"skipped_now": skipped}
    if not isinstance(row, Subscription):
        raise Refusal(f"{row} is a webhook. Run: webhook remove {row}")
    actions.remove(row)
    return {"name": given["name"], "state": "removed"}
