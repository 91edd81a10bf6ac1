"""System checks. Those that query the database run with `check --database default`."""

import sys
from collections.abc import Iterator
from typing import Any

from django.core import checks
from django.core.checks import CheckMessage, Error, Warning
from django.core.exceptions import ImproperlyConfigured
from django.db import DEFAULT_DB_ALIAS, connection, router
from django.db.models import Model

from changes.backends import backend, is_supported
from changes.capture import obstacles, triggers
from changes.capture.tables import Capture
from changes.conf import conf
from changes.feeds import registry
from changes.models import Head
from changes.recovery import state
from changes.utils import syntax


@checks.register()
def check_settings(**kwargs: Any) -> list[CheckMessage]:
    if not is_supported(connection):
        hint = "Make one of them the default database."
        return [Error("Change feeds need SQLite or PostgreSQL.", hint, id="changes.E001")]
    tenants = [Error(it, id="changes.E006") for it in obstacles.in_settings(triggers.declared())]
    return [*tenants, *backend.dialect.check(), *_routing(), *_own_settings()]


@checks.register()
def check_scopes(**kwargs: Any) -> list[CheckMessage]:
    """Report misspelt scope names now, before they hold a record or get a reader refused."""
    found: list[CheckMessage] = []
    for feed in registry.values():
        functions: list[Any] = [source.function for source in feed.sources]
        named = [(it, syntax.keys_passed(it, "Change", "scopes")) for it in functions]
        named += [(feed.scope_for, syntax.keys_returned(feed.scope_for))] if feed.scope_for else []
        for function, names in named:
            hint = f"See {getattr(function, '__qualname__', 'its function')}."
            for name in sorted(names - {*feed.scopes}):
                found.append(Error(feed.no_such_scope(name), hint, id="changes.E005"))
    return found


@checks.register(checks.Tags.database)
def check_database(databases: Any = None, **kwargs: Any) -> list[CheckMessage]:
    if DEFAULT_DB_ALIAS not in (databases or ()) or not is_supported(connection):
        return []
    found = obstacles.in_database(triggers.declared())
    return [*(Error(it, id="changes.E007") for it in found), *_triggers()]


def _routing() -> Iterator[CheckMessage]:
    models: list[type[Model]] = [Head, *(capture.model for capture in triggers.declared())]
    for model in dict.fromkeys(models):
        if (alias := router.db_for_write(model)) != DEFAULT_DB_ALIAS:
            yield Error(
                f"{model._meta.label} is written to the database {alias!r}, where feeds cannot "
                "see it.",
                "Have your router write the changes app and every tracked model to 'default'.",
                obj=model,
                id="changes.E003",
            )


def _own_settings() -> Iterator[CheckMessage]:
    if not conf.has_valid_pool:
        yield Error("CHANGES_MAX_CONNECTIONS must be a whole number, 3 or more.", id="changes.E008")
    if conf.IDENTITY == "":
        yield Error("CHANGES_IDENTITY is empty. Give a name, or None.", id="changes.E008")
    for name in ("IDENTITY", "METRICS_TOKEN", "STATE_URL"):
        if not isinstance(getattr(conf, name), str | None):
            yield Error(f"CHANGES_{name} must be a text.", id="changes.E008")
            return
    try:
        if not state.store():
            yield Warning(
                "With no state, take-backs will not outlive a restore, and a failover starts an"
                " epoch.",
                "Set CHANGES_STATE_DIR to a folder that your database backups leave out, or"
                " CHANGES_STATE_URL to a Redis server.",
                id="changes.W002",
            )
    except ImproperlyConfigured as error:
        yield Error(str(error), id="changes.E008")


def _triggers() -> Iterator[CheckMessage]:
    # `migrate` runs the checks before it installs the triggers.
    if sys.argv[1:2] != ["migrate"]:
        for fault in triggers.faults():
            yield Warning(fault, "Run manage.py migrate.", id="changes.W004")
    for capture in triggers.declared():
        if not (capture.model._meta.managed or triggers.has_table(capture)):
            yield from _not_a_table(capture)


def _not_a_table(capture: Capture) -> Iterator[CheckMessage]:
    hint = "Track the model whose table holds the rows."
    if capture.source.in_transaction:
        message = (
            f"{capture.table} is not a table, so only save() and delete() give events at once."
        )
        yield Warning(message, hint, capture.model, id="changes.W005")
    elif capture.link or capture.table not in connection.introspection.table_names(None, True):
        message = f"{capture.table} is not a table, so no write to it gives an event."
        yield Warning(message, hint, capture.model, id="changes.W005")
    else:
        message = f"{capture.table} is a view, so no write to it would give an event."
        hint += " For events from save() and delete() alone, add in_transaction=True."
        yield Error(message, hint, capture.model, id="changes.E004")
