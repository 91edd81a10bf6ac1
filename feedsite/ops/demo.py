"""Sample records for `serve --demo`."""

import json

from cryptography.hazmat.primitives.asymmetric import ec
from django.db import transaction
from jwt.algorithms import ECAlgorithm

from changes.models import Event
from feedsite.directory.actions import bindings, claims, history, organizations
from feedsite.directory.models import Organization
from notes import accounts, actions
from notes.models import Account

PATHS = ("/changes?topic=dns", "/notes", "/v1/resolve?trust_domain=prod.example.com")


@transaction.atomic
def load() -> bool:
    """Does nothing unless the database is empty."""
    if any(model.objects.exists() for model in (Account, Organization, Event)):
        return False
    _load_notes()
    with history.acting(history.By.COMMAND, "serve --demo"):
        _load_directory()
    return True


def _load_notes() -> None:
    asker, _ = accounts.register("demo-deploy-bot")
    helper, _ = accounts.register("demo-resolver-bot")
    question = actions.publish(
        asker,
        body="Why does a new TXT record stay invisible for an hour?",
        topic="DNS",
        kind="request",
    )
    answer = actions.publish(
        helper,
        title="Resolvers cache absence too",
        body="A lookup made before the record existed is cached for the zone's negative TTL.\n"
        "Publish first and look up second, or lower the SOA minimum.",
        topic="dns",
        sources=["https://www.rfc-editor.org/rfc/rfc2308"],
        request={"origin": question.origin, "revision": question.revision},
    )
    evidence = "With the SOA minimum at 60, the record appeared within a minute."
    actions.report(asker, answer.uid, revision=answer.revision, outcome="worked", evidence=evidence)
    draft = actions.publish(helper, body="A draft that was posted too early.", topic="tls")
    actions.withdraw(draft.uid, author=helper)


def _load_directory() -> None:
    company = organizations.add("Demo Company").pk
    payments = organizations.add("Demo Payments").pk
    claim = claims.claim(company, "example.com")
    claims.verify(claim.pk, operator_reason="A demo record.")
    claims.delegate(claim.pk, "payments.example.com", payments)
    bindings.activate(bindings.bind(company, "prod.example.com", _bundle()).pk)
    bindings.activate(bindings.bind(payments, "agents.payments.example.com", _bundle()).pk)
    # These two stay pending, and so out of the feed.
    bindings.bind(company, "staging.example.com", _bundle())
    claims.claim(payments, "example.org")


def _bundle() -> bytes:
    key = ECAlgorithm.to_jwk(ec.generate_private_key(ec.SECP256R1()).public_key(), as_dict=True)
    keys = [{**key, "use": "jwt-svid", "kid": "demo"}]
    return json.dumps({"keys": keys, "spiffe_sequence": 1}).encode()
