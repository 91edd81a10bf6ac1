"""Sample records for `serve --demo`."""

from django.db import transaction

from changes.models import Event
from notes import accounts, actions
from notes.models import Account

PATHS = ("/changes?topic=dns", "/notes")


@transaction.atomic
def load() -> bool:
    """Does nothing unless the database is empty."""
    if Account.objects.exists() or Event.objects.exists():
        return False
    _load_notes()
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
