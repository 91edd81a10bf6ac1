"""What operators do only to webhooks. The rest is in `changes.subscriptions.actions`."""

import re

from django.db import transaction

from changes.backends import backend
from changes.errors import Refusal, no_such_feed
from changes.feeds import Feed, registry
from changes.recovery import epochs, identity, takebacks
from changes.subscriptions.actions import change, lock
from changes.subscriptions.declarations import WEBHOOK_PREFIX, check_batch, check_start
from changes.subscriptions.reader import Reader
from changes.utils import sql
from changes.utils.ids import new_id
from changes.utils.text import one_line
from changes.webhooks import addresses, signatures
from changes.webhooks.models import Webhook

REMOVAL, NEW_SECRET = "webhook removed", "webhook secret replaced"
LOCK_SECONDS = 30


def add(
    feed: str, url: str, *, scope: str = "", start: str = "now", batch: int | None = None
) -> Webhook:
    """Add a webhook. `scope` is NAME=VALUE. Without `batch`, each event is its own message."""
    if not (found := registry.get(feed)):
        raise no_such_feed(feed, registry)
    addresses.check(url := url.strip())
    name, value = _parse_scope(found, scope) if scope else ("", "")
    check_start(found, start)
    if batch is not None:
        check_batch(batch)
    webhook = Webhook(id=new_id(WEBHOOK_PREFIX), feed=feed, url=url, scope=name, scope_value=value)
    webhook.batch, webhook.wants_snapshot = batch or 0, start == "snapshot"
    webhook.secret, webhook.identity = signatures.new_secret(), identity.present()

    reader = Reader.of(webhook)
    if scope:
        reader.view.check_scope(name, value)
    vars(webhook).update(reader.place(reader.start(start)), scope_key=reader.query.scope_key)
    webhook.previous_cursor, webhook.sequence = webhook.cursor, webhook.position
    with backend.transactions.short(LOCK_SECONDS):
        # A lock in place of a unique index, since stored webhooks may hold duplicates.
        epochs.lock_heads(feed)
        _refuse_duplicate(webhook)
        webhook.save(force_insert=True)
    return webhook


def scope_rule(feed: Feed) -> str:
    if not feed.scopes:
        return f"The feed {feed.name} has no scopes."
    names = ", ".join(feed.scopes)
    return f"A scope of the feed {feed.name} is one NAME=VALUE, where NAME is one of: {names}."


def _parse_scope(feed: Feed, scope: str) -> tuple[str, str]:
    name, _, value = scope.partition("=")
    # Refuse a second parameter, which would join the value and match nothing. "R&D" is allowed.
    names = "|".join(map(re.escape, feed.scopes))
    has_second = re.search(rf"&\s*[\w-]+\s*=|\b({names})\s*=", value)
    if name not in feed.scopes or not value.strip() or has_second:
        raise Refusal(scope_rule(feed))
    one_line(value, "scope's value")
    return name, value


def _refuse_duplicate(new: Webhook) -> None:
    url = addresses.normalized(new.url)
    for other in Webhook.objects.filter(feed=new.feed, scope_key=new.scope_key).order_by("pk"):
        if addresses.normalized(other.url) == url:
            advice = "It is paused: resume" if other.paused_because else "Keep"
            raise Refusal(
                f"The webhook {other} has this feed, scope and URL already. "
                f"{advice} it, or remove it first."
            )


@transaction.atomic
def roll_secret(id: str) -> Webhook:
    webhook = lock(find(id))
    secrets = signatures.rolled(webhook, sql.clock())
    takebacks.note(NEW_SECRET, [id])
    return change(webhook, **secrets)


@transaction.atomic
def remove(id: str) -> None:
    lock(find(id)).delete()
    takebacks.note(REMOVAL, [id])


def find(id: str) -> Webhook:
    is_id = id.isascii() and id.isidentifier()
    found: Webhook | None = Webhook.objects.filter(pk=id).first() if is_id else None
    if not found:
        raise Refusal(f"There is no webhook {id[:80]!r}.")
    return found
