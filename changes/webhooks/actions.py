"""What operators do to webhooks, from the admin or the command."""

import re
from typing import Any

from django.db import transaction

from changes.errors import Refusal, no_such_feed
from changes.feeds import Feed, registry
from changes.log import reading
from changes.recovery import epochs, identity, takebacks
from changes.utils import sql
from changes.utils.ids import new_id
from changes.utils.text import one_line
from changes.webhooks import addresses, signing
from changes.webhooks.models import Webhook

REMOVAL, PAUSE, NEW_SECRET = "webhook removed", "webhook paused", "webhook secret replaced"
LOCK_SECONDS = 30


def add(feed: str, url: str, *, scope: str = "", from_start: bool = False) -> Webhook:
    """`scope` is NAME=VALUE."""
    if not (found := registry.get(feed)):
        raise no_such_feed(feed, registry)
    addresses.check(url := url.strip())
    name, value = _parse_scope(found, scope) if scope else ("", "")
    secret = signing.new_secret()
    webhook = Webhook(new_id("whk"), feed, url, scope=name, scope_value=value, secret=secret)

    view = found.view(feed=found)
    query = view.query_of(webhook.scope_query)
    if scope:
        view.check_scope(name, value)
    # A real cursor even for the start, so that events which expire unsent lead to a resync.
    start = reading.oldest(found) if from_start else reading.read(found, None, limit=0).cursor
    webhook.cursor = webhook.previous_cursor = view.cursor_text(query, start)
    webhook.position, webhook.scope_key = start.position, query.scope_key
    webhook.identity, webhook.sequence = identity.present(), start.position
    with sql.short_transaction(LOCK_SECONDS):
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
    # A second parameter would become part of the value, and match nothing. "R&D" is a value.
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
def pause(id: str, reason: str) -> Webhook:
    if (webhook := _lock(id)).paused:
        return webhook
    takebacks.note(PAUSE, [id])
    return _change(webhook, paused=reason)


@transaction.atomic
def resume(id: str) -> Webhook:
    """It goes on from its cursor, at once. It also makes this database the real one for it."""
    if not (webhook := _lock(id)).secret:
        raise Refusal(f"A restore has lost the secret of {id}. Roll its secret first.")
    takebacks.reverse(PAUSE, id)
    return _change(webhook, paused="", failures=0, retry_at=0, identity=identity.present())


@transaction.atomic
def roll_secret(id: str) -> Webhook:
    webhook = _lock(id)
    secrets = signing.rolled(webhook, sql.clock())
    takebacks.note(NEW_SECRET, [id])
    return _change(webhook, **secrets)


@transaction.atomic
def remove(id: str) -> None:
    _lock(id).delete()
    takebacks.note(REMOVAL, [id])


def _lock(id: str) -> Webhook:
    is_id = id.isascii() and id.isidentifier()
    if not (is_id and (found := Webhook.objects.select_for_update().filter(pk=id).first())):
        raise Refusal(f"There is no webhook {id[:80]!r}.")
    return found


def _change(webhook: Webhook, **values: Any) -> Webhook:
    vars(webhook).update(values)
    webhook.save(update_fields=values)
    return webhook
