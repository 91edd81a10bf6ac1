"""Triggers for PostgreSQL: a function for each capture, called for each row and before TRUNCATE.

The function reads rows through `to_jsonb`, so a column that is renamed or dropped by hand fails
no write, unless it is of a type that JSON would garble, such as hstore.
"""

from typing import Any

from django.db import connection

from changes.guard import FLAG
from changes.tracking import outbox
from changes.tracking.captures import Capture
from changes.tracking.keys import SEPARATOR
from changes.utils import sql
from changes.utils.chunks import chunks
from changes.utils.sql import literal, run

# SECURITY DEFINER lets a role write the table without any right to the outbox. The settings keep
# a writer's own from changing what is copied.
OPTIONS = """RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER
    SET search_path = pg_catalog, pg_temp SET extra_float_digits = 3
    SET DateStyle = ISO SET IntervalStyle = postgres"""
SCHEMA = "(SELECT relnamespace FROM pg_class WHERE oid = to_regclass('changes_outbox'))"
EVENTS = {
    "rows": "AFTER INSERT OR UPDATE OR DELETE ON {} FOR EACH ROW",
    "truncate": "BEFORE TRUNCATE ON {}",
}


def installed() -> set[str]:
    query = f"SELECT proname FROM pg_proc WHERE pronamespace = {SCHEMA} AND proname ~ %s"
    return {name for (name,) in run(query, ["^changes_[0-9a-f]{16}$"])}


def drop(name: str) -> None:
    run(f"DROP FUNCTION IF EXISTS {_schema()}.{name} CASCADE")


def columns(table: str) -> dict[str, Any]:
    """Empty unless it is a table. For each column: whether JSON would garble it, and its form."""
    rows = run(
        """SELECT attname,
            EXISTS (SELECT FROM pg_cast WHERE castsource IN (type.oid, typelem, typbasetype)
                AND casttarget = 'json'::regtype AND castsource != 'jsonb'::regtype)
                OR typelem IN ('json'::regtype, 'jsonb'::regtype),
            atttypid, atttypmod, attnum
        FROM pg_attribute JOIN pg_class ON attrelid = pg_class.oid
            JOIN pg_type AS type ON atttypid = type.oid
        WHERE attrelid = to_regclass(%s) AND relkind IN ('r', 'p')
            AND attnum > 0 AND NOT attisdropped""",
        [connection.ops.quote_name(table)],
    )
    return {name: rest for name, *rest in rows}


def storage(table: str) -> object:
    return run("SELECT pg_relation_filenode(to_regclass(%s))", [connection.ops.quote_name(table)])


def is_firing(capture: Capture) -> bool:
    # A partition has a copy of the row trigger, which can be disabled alone.
    [(here, enabled)] = run(
        """SELECT count(*) FILTER (WHERE tgrelid = to_regclass(%s)), bool_and(tgenabled = 'A')
        FROM pg_trigger WHERE tgfoid = to_regproc(%s)""",
        [connection.ops.quote_name(capture.table), f"{_schema()}.{capture.name}"],
    )
    return bool(here == len(EVENTS) and enabled)


def is_current(capture: Capture, stamp: str) -> bool:
    query = f"SELECT prosrc FROM pg_proc WHERE pronamespace = {SCHEMA} AND proname = %s"
    return run(query, [capture.name]) == [(_body(capture, stamp),)] and is_firing(capture)


def install(capture: Capture, stamp: str) -> None:
    """Locks the table only if a trigger is missing or disabled."""
    function, table = f"{_schema()}.{capture.name}()", connection.ops.quote_name(capture.table)
    if not (firing := is_firing(capture)):
        drop(capture.name)
    run(f"CREATE OR REPLACE FUNCTION {function} {OPTIONS} AS $body${_body(capture, stamp)}$body$")
    if firing:
        return
    # Otherwise any role could attach it to a table of its own, and forge events.
    run(f"REVOKE ALL ON FUNCTION {function} FROM PUBLIC")
    # A table with foreign keys still to be checked cannot be altered.
    run("SET CONSTRAINTS ALL IMMEDIATE")
    for suffix, event in EVENTS.items():
        # Triggers fire in the order of their names, and this one should see a write first.
        trigger = f'"0_{capture.name}_{suffix}"'
        run(f"CREATE TRIGGER {trigger} {event.format(table)} EXECUTE FUNCTION {function}")
        # ALWAYS: also under session_replication_role, which bulk loaders set.
        run(f"ALTER TABLE {table} ENABLE ALWAYS TRIGGER {trigger}")
    run("SET CONSTRAINTS ALL DEFERRED")


def _schema() -> str:
    return str(run(f"SELECT {SCHEMA}::regnamespace::text")[0][0])


def _body(capture: Capture, stamp: str) -> str:
    present, schema = columns(capture.table), _schema()
    key = [literal(field.column) for field in capture.key_fields]
    same_key = " AND ".join(f"before->{k} IS NOT DISTINCT FROM after->{k}" for k in key)

    def append(operation: str, old: str, new: str, unsure: str) -> str:
        image = old if operation == "delete" else new
        row_key = f"concat_ws({literal(SEPARATOR)}, {', '.join(f'{image}->>{k}' for k in key)})"
        names = (capture.source.feed.name, capture.source.name, capture.link, operation)
        return f"""INSERT INTO {schema}.changes_outbox ({outbox.COLUMNS}) VALUES (
            {", ".join(map(literal, names))}, {row_key}, {old}::text, {new}::text, '{stamp}',
            {unsure}, '', {outbox.XACT["postgresql"]}, {sql.CLOCK["postgresql"]});"""

    def copy(row: str, image: str) -> str:
        code = f"{image} := to_jsonb({row});"
        names = [field.column for field in capture.fields if field.column in present]
        as_text = [name for name in names if present[name][0]]
        if len(capture.fields) < len(capture.model._meta.local_concrete_fields):
            code += f" {image} := {_object({n: f'{image}->{literal(n)}' for n in names})};"
        if as_text:
            texts = {name: f"{row}.{connection.ops.quote_name(name)}::text" for name in as_text}
            code += f" {image} := {image} || {_object(texts)};"
        return code

    # A write made by another trigger may be reported before the one that set it off. And when one
    # statement swaps two keys, a key's deletion may come after its creation.
    nested = "pg_trigger_depth() > 1"
    return f"""
    DECLARE before jsonb; after jsonb; stored record;
    BEGIN
        IF current_setting('{FLAG}', true) = 'on' THEN RETURN NULL; END IF;
        IF TG_OP = 'TRUNCATE' THEN
            FOR stored IN EXECUTE format('SELECT * FROM %s', TG_RELID::regclass) LOOP
                {copy("stored", "before")}
                {append("delete", "before", "''", nested)}
            END LOOP;
            RETURN NULL;
        END IF;
        IF TG_OP != 'INSERT' THEN {copy("OLD", "before")} END IF;
        IF TG_OP != 'DELETE' THEN {copy("NEW", "after")} END IF;
        IF TG_OP = 'UPDATE' AND {same_key} THEN
            {"IF before = after THEN RETURN NULL; END IF;" if capture.filtered else ""}
            {append("update", "before", "after", nested)}
            RETURN NULL;
        END IF;
        IF TG_OP != 'INSERT' THEN
            {append("delete", "before", "''", f"{nested} OR TG_OP = 'UPDATE'")}
        END IF;
        IF TG_OP != 'DELETE' THEN {append("insert", "''", "after", nested)} END IF;
        RETURN NULL;
    END"""


def _object(members: dict[str, str]) -> str:
    # A function takes at most 100 arguments.
    parts = [
        f"jsonb_build_object({', '.join(f'{literal(name)}, {value}' for name, value in part)})"
        for part in chunks(members.items(), 50)
    ]
    return " || ".join(parts) or "'{}'::jsonb"
