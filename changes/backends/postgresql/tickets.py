"""Puts transactions in commit order.

A transaction's first write for a feed takes a ticket, and its outbox rows carry that ticket's id.
As the transaction commits, a deferred trigger gives the ticket its `commit_order` from a sequence.

The tickets' table is no model, so `flush` leaves it alone: PostgreSQL would refuse to truncate a
table whose deferred triggers have yet to fire.
"""

from changes.backends.postgresql import ticket_functions
from changes.models import new_token
from changes.utils import catalog_cache
from changes.utils.catalog_cache import cached
from changes.utils.sql import run

ORDER = "changes_commit_order"
SCHEMA = "(SELECT relnamespace FROM pg_class WHERE oid = to_regclass('changes_outbox'))"
RUN_BY_PUBLIC = f"""SELECT oid::regprocedure::text FROM pg_proc WHERE pronamespace = {SCHEMA}
    AND proname ~ '^changes_([0-9a-f]{{16}}|commit)$' AND pg_has_role(proowner, 'USAGE')
    AND has_function_privilege('public', oid, 'EXECUTE')"""


@cached
def schema() -> str:
    """The quoted schema of the engine's tables."""
    return str(run(f"SELECT {SCHEMA}::regnamespace::text")[0][0])


def is_installed() -> bool:
    """Whether commits are being put in order."""
    trigger = """SELECT 1 FROM pg_trigger WHERE tgrelid = to_regclass('changes_ticket')
        AND tgname = 'changes_commit' AND tgenabled = 'A'"""
    return bool(run(trigger))


def are_functions_current() -> bool:
    wanted = ticket_functions.definitions(schema())
    return all(function_body(name) == body for name, (_, body) in wanted.items())


@cached
def function_body(name: str) -> str | None:
    query = f"SELECT prosrc FROM pg_proc WHERE pronamespace = {SCHEMA} AND proname = %s"
    return next((body for (body,) in run(query, [name])), None)


def dollar_quoted(body: str) -> str:
    """Quote `body` with a tag that it neither contains nor ends with the start of."""
    tag = "$body$"
    while tag[:-1] in body:
        tag = f"$body_{new_token()}$"
    return f"{tag}{body}{tag}"


def lock_installation() -> None:
    """Take a lock until the transaction ends, so that one host at a time installs or mends."""
    run("SELECT pg_advisory_xact_lock('changes_outbox'::regclass::integer, 0)")


def revoke_from_public() -> None:
    """Revoke PUBLIC's right to run the trigger functions.

    With that right, any role could attach one to its own table and forge events. PUBLIC has it on a
    new function, and after `pg_restore --no-acl`.
    """
    if run(RUN_BY_PUBLIC):
        lock_installation()
        for (function,) in run(RUN_BY_PUBLIC):
            run(f"REVOKE ALL ON FUNCTION {function} FROM PUBLIC")


def _has_tables() -> bool:
    return all(run("SELECT to_regclass('changes_ticket'), to_regclass(%s)", [ORDER])[0])


@cached
def _is_complete() -> bool:
    return _has_tables() and are_functions_current() and is_installed() and not run(RUN_BY_PUBLIC)


def install() -> bool:
    """Install what is missing. Returns whether a ticket may have missed its commit order."""
    if _is_complete():
        return False
    catalog_cache.discard()
    where = schema()
    if not _has_tables():
        # They are missing in a test database whose tables were made without migrations.
        lock_installation()
        run(f"""CREATE SEQUENCE IF NOT EXISTS {where}.{ORDER};
            CREATE TABLE IF NOT EXISTS {where}.changes_ticket (
                feed text, commit_order bigint, id bigint NOT NULL, queued timestamptz,
                committed_at bigint, PRIMARY KEY (feed, commit_order))""")
    if not are_functions_current():
        for name, (signature, body) in ticket_functions.definitions(where).items():
            run(f"CREATE OR REPLACE FUNCTION {where}.{name}{signature} AS {dollar_quoted(body)}")
    revoke_from_public()
    if is_installed():
        return False
    run(f"""DROP TRIGGER IF EXISTS changes_commit ON changes_ticket;
        CREATE CONSTRAINT TRIGGER changes_commit AFTER INSERT OR UPDATE ON changes_ticket
            DEFERRABLE INITIALLY DEFERRED FOR EACH ROW WHEN (NEW.queued IS NOT NULL)
            EXECUTE FUNCTION {where}.changes_commit();
        ALTER TABLE changes_ticket ENABLE ALWAYS TRIGGER changes_commit""")
    return bool(run("SELECT is_called FROM changes_commit_order")[0][0])
