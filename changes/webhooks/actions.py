"""What operators do to webhooks, from the admin or the command."""

import base64
import secrets
from typing import Any

from django.db import transaction

from changes.errors import Refusal, no_such_feed
from changes.feeds import registry
from changes.log import reading
from changes.recovery import identity, takebacks
from changes.utils import sql
from changes.utils.ids import new_id
from changes.utils.text import one_line
from changes.webhooks import addresses
from changes.webhooks.models import Webhook

REMOVAL, PAUSE, NEW_SECRET = "webhook removed", "webhook paused", "webhook secret replaced"


def add(feed: str, url: str, *, scope: str = "", from_start: bool = False) -> Webhook:
    """`scope` is NAME=VALUE."""
    if not (found := registry.get(feed)):
        raise no_such_feed(feed, registry)
    addresses.check(url := url.strip())
    name, _, value = scope.partition("=")
    if scope and not (name in found.scopes and value.strip()):
        choices = ", ".join(found.scopes) or "nothing, since this feed has no scopes"
        raise Refusal(f"A scope is NAME=VALUE, where NAME is one of: {choices}.")
    if scope:
        one_line(value, "scope's value")
    webhook = Webhook(new_id("whk"), feed, url, scope=name, scope_value=value, secret=_new_secret())

    view = found.view(feed=found)
    query = view.query_of(webhook.scope_query)
    if scope:
        view.check_scope(name, value)
    # A real cursor even for the start, so that events which expire unsent lead to a resync.
    start = reading.oldest(found) if from_start else reading.read(found, None, limit=0).cursor
    webhook.cursor = webhook.previous_cursor = view.cursor_text(query, start)
    webhook.position, webhook.scope_key = start.position, query.scope_key
    webhook.identity, webhook.sequence = identity.present(), start.position
    webhook.save(force_insert=True)
    return webhook


@transaction.atomic
def pause(id: str, reason: str) -> Webhook:
    if (webhook := _lock(id)).paused:
        return webhook
    takebacks.note(PAUSE, [id])
    return _change(webhook, paused=reason)


@transaction.atomic
def resume(id: str) -> Webhook:
    """It goes on where it stopped, at once. It also makes this database the real one for it."""
    if not (webhook := _lock(id)).secret:
        raise Refusal(f"A restore has lost the secret of {id}. Roll its secret first.")
    takebacks.reverse(PAUSE, id)
    return _change(webhook, paused="", failures=0, retry_at=0, identity=identity.present())


@transaction.atomic
def roll_secret(id: str) -> Webhook:
    webhook = _lock(id)
    takebacks.note(NEW_SECRET, [id])
    return _change(webhook, secret=_new_secret(), old_secret=webhook.secret, rolled_at=sql.clock())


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


def _new_secret() -> str:
    return f"whsec_{base64.b64encode(secrets.token_bytes(32)).decode()}"
