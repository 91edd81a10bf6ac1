import json
from typing import Any

from django.core.management.base import CommandParser

from changes.errors import Refusal
from changes.management.base import Command as BaseCommand
from changes.management.base import add_verbs, operator_name
from changes.subscriptions import status
from changes.subscriptions.actions import pause, resume
from changes.subscriptions.declarations import STARTS
from changes.subscriptions.models import with_identities
from changes.utils import sql
from changes.webhooks import actions, signatures
from changes.webhooks.models import Webhook

VERBS = {
    "add": ("send a feed's events to a URL, and print the secret", "feed", "url"),
    "list": ("print each webhook with its lag and last error",),
    "pause": ("stop sending, and keep the place", "id"),
    "resume": ("go on from there or with a resync, even in a copy of the database", "id"),
    "roll-secret": ("print a new secret; each old one signs too for its day", "id"),
    "remove": ("end a webhook for good", "id"),
}


class Command(BaseCommand):
    help = "Manage webhooks. Each verb prints one JSON object."

    def add_arguments(self, parser: CommandParser) -> None:
        add = add_verbs(parser, VERBS)["add"]
        add.add_argument("--scope", metavar="NAME=VALUE", action="append", default=[])
        add.add_argument("--from", choices=STARTS, default="now", help="default: now")
        add.add_argument("--batch", metavar="N", type=int, help="send up to N events in a message")

    def handle(self, *, verb: str, **given: Any) -> None:
        self.stdout.write(json.dumps(act(verb, given)))


def act(verb: str, given: dict[str, Any]) -> dict[str, Any]:
    match verb:
        case "list":
            return {"webhooks": [*map(show, with_identities(Webhook.objects.order_by("pk")))]}
        case "pause":
            return show(pause(actions.find(given["id"]), f"{operator_name()} paused it."))
        case "resume":
            return show(resume(actions.find(given["id"])))
        case "remove":
            actions.remove(given["id"])
            return {"id": given["id"], "state": "removed"}
        case "roll-secret":
            webhook = actions.roll_secret(given["id"])
        case _:
            if len(given["scope"]) > 1 or "" in given["scope"]:
                raise Refusal("Give --scope at most once, as NAME=VALUE.")
            options = {"start": given["from"], "batch": given["batch"]}
            scope = "".join(given["scope"])
            webhook = actions.add(given["feed"], given["url"], scope=scope, **options)
    return show(actions.find(webhook.pk)) | {"secret": webhook.secret}


def show(webhook: Webhook) -> dict[str, Any]:
    ends = signatures.old_secret_ends(webhook, sql.clock())
    return {
        "id": webhook.pk,
        "url": webhook.url,
        **status.show(webhook),
        "batch": webhook.batch or None,
        "old_secrets_until": [*map(status.time_text, ends)],
    }
