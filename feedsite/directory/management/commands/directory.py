import json
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from django.core.management.base import CommandParser

from changes.management.base import Command as BaseCommand
from changes.management.base import add_verbs, operator_name
from feedsite.directory import bundle_warnings
from feedsite.directory.actions import bindings, claims, history, organizations, rechecks, records
from feedsite.directory.actions.revoking import revoke
from feedsite.directory.models import Binding, Record
from feedsite.directory.presenting import for_operators, show_entry
from feedsite.directory.spiffe import bundles

Warn = Callable[[Iterable[str]], None]

VERBS = {
    "add-org": ("add an organization", "name"),
    "rename-org": ("rename an organization", "org_id", "name"),
    "issue-key": ("print a new key with which it sets its own bundles", "org_id"),
    "revoke-key": ("end an organization's key", "org_id"),
    "claim": ("request a domain, and print the TXT record to publish", "org_id", "domain"),
    "verify": ("check a claim's TXT record", "claim_id"),
    "recheck": ("check every DNS claim again",),
    "delegate": ("hand a subdomain to an organization", "claim_id", "subdomain", "org_id"),
    "bind": ("register a trust domain's bundle", "org_id", "trust_domain", "file"),
    "activate": ("publish a binding", "binding_id"),
    "set-bundle": ("replace a binding's bundle; - is standard input", "binding_id", "file"),
    "suspend": ("withhold a binding's bundle", "binding_id"),
    "revoke": ("end a claim, delegation or binding for good", "id"),
    "show": ("print a record and its history", "id"),
    "find": ("print the claims, delegations and bindings of a name", "domain"),
}


class Command(BaseCommand):
    help = "Run the directory. Each verb prints one JSON object."

    def add_arguments(self, parser: CommandParser) -> None:
        verbs = add_verbs(parser, VERBS)
        for verb in VERBS.keys() - {"verify", "recheck", "show", "find"}:
            verbs[verb].add_argument("--reason", metavar="TEXT", help="kept in the history")
        verbs["verify"].add_argument(
            "--by-operator", metavar="REASON", help="skip DNS and record your word"
        )
        verbs["bind"].add_argument(
            "--test", action="store_true", help="publish only where FEEDSITE_ENVIRONMENT is test"
        )
        verbs["set-bundle"].add_argument(
            "--reset-sequence", metavar="REASON", help="accept a lower spiffe_sequence from now on"
        )

    def handle(self, *, verb: str, **given: Any) -> None:
        with (
            history.acting(history.By.COMMAND, operator_name()),
            history.because(given.get("reason")),
        ):
            self.stdout.write(json.dumps(answer(verb, given, self.warn)))

    def warn(self, warnings: Iterable[str]) -> None:
        for text in warnings:
            self.stderr.write(f"Warning: {text}")


def answer(verb: str, given: dict[str, Any], warn: Warn) -> dict[str, Any]:
    match verb:
        case "recheck":
            return rechecks.recheck()
        case "find":
            return {"records": list(map(for_operators, records.named(given["domain"])))}
        case "show":
            record = records.find_any(given["id"])
            return for_operators(record) | {"history": list(map(show_entry, history.of(record)))}
        case "issue-key":
            organization, key = organizations.issue_key(given["org_id"])
            return for_operators(organization) | {"key": key}
    return for_operators(act(verb, given, warn))


def act(verb: str, given: dict[str, Any], warn: Warn) -> Record:
    arguments = [read(given[name]) if name == "file" else given[name] for name in VERBS[verb][1:]]
    match verb:
        case "add-org":
            return organizations.add(*arguments)
        case "rename-org":
            return organizations.rename(*arguments)
        case "revoke-key":
            return organizations.revoke_key(*arguments)
        case "claim":
            return claims.claim(*arguments)
        case "verify":
            return claims.verify(*arguments, operator_reason=given["by_operator"])
        case "delegate":
            return claims.delegate(*arguments)
        case "bind":
            binding = bindings.bind(*arguments, test=given["test"])
            warn(bundle_warnings.for_new_binding(bundles.parse(arguments[-1])))
            return binding
        case "activate":
            binding = bindings.activate(*arguments)
            warn(bundle_warnings.for_activation(binding.bundle))
            return binding
        case "set-bundle":
            before = records.find(Binding, given["binding_id"])
            binding = bindings.set_bundle(*arguments, reset_reason=given["reset_sequence"])
            warn(bundle_warnings.for_replacement(before, bundles.parse(arguments[-1])))
            return binding
        case "suspend":
            return bindings.suspend(*arguments)
    return revoke(*arguments)


def read(name: str) -> Any:
    if name == "-":
        return sys.stdin.buffer.read(bundles.MAX_BYTES + 1)
    with Path(name).open("rb") as file:
        return file.read(bundles.MAX_BYTES + 1)
