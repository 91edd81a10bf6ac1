import json
import sys
from pathlib import Path
from typing import Any

from django.core.management.base import CommandParser

from changes.management.base import Command as BaseCommand
from changes.management.base import add_verbs
from feedsite.directory.actions import bindings, claims, rechecks, records
from feedsite.directory.actions.revoking import revoke
from feedsite.directory.models import Record
from feedsite.directory.presenting import for_operators
from feedsite.directory.spiffe import bundles

VERBS = {
    "add-org": ("add an organization", "name"),
    "claim": ("request a domain, and print the TXT record to publish", "org_id", "domain"),
    "verify": ("check a claim's TXT record", "claim_id"),
    "recheck": ("check every DNS claim again",),
    "delegate": ("hand a subdomain to an organization", "claim_id", "subdomain", "org_id"),
    "bind": ("register a trust domain's bundle", "org_id", "trust_domain", "file"),
    "activate": ("publish a binding", "binding_id"),
    "set-bundle": ("replace a binding's bundle; - is standard input", "binding_id", "file"),
    "suspend": ("withhold a binding's bundle", "binding_id"),
    "revoke": ("end a claim, delegation or binding for good", "id"),
    "show": ("print a record", "id"),
    "find": ("print the claims, delegations and bindings of a name", "domain"),
}


class Command(BaseCommand):
    help = "Run the directory. Each verb prints one JSON object."

    def add_arguments(self, parser: CommandParser) -> None:
        verbs = add_verbs(parser, VERBS)
        verbs["verify"].add_argument(
            "--by-operator", metavar="REASON", help="skip DNS and record your word"
        )
        verbs["bind"].add_argument(
            "--test", action="store_true", help="publish only where FEEDSITE_ENVIRONMENT is test"
        )

    def handle(self, *, verb: str, **given: Any) -> None:
        result: object
        if verb == "recheck":
            result = rechecks.recheck()
        elif verb == "find":
            result = {"records": list(map(for_operators, records.named(given["domain"])))}
        else:
            result = for_operators(act(verb, given))
        self.stdout.write(json.dumps(result))


def act(verb: str, given: dict[str, Any]) -> Record:
    arguments = [read(given[name]) if name == "file" else given[name] for name in VERBS[verb][1:]]
    match verb:
        case "add-org":
            return claims.add_organization(*arguments)
        case "claim":
            return claims.claim(*arguments)
        case "verify":
            return claims.verify(*arguments, operator_reason=given["by_operator"])
        case "delegate":
            return claims.delegate(*arguments)
        case "bind":
            return bindings.bind(*arguments, test=given["test"])
        case "activate":
            return bindings.activate(*arguments)
        case "set-bundle":
            return bindings.set_bundle(*arguments)
        case "suspend":
            return bindings.suspend(*arguments)
        case "revoke":
            return revoke(*arguments)
    return records.find_any(*arguments)


def read(name: str) -> Any:
    if name == "-":
        return sys.stdin.buffer.read(bundles.MAX_BYTES + 1)
    with Path(name).open("rb") as file:
        return file.read(bundles.MAX_BYTES + 1)
