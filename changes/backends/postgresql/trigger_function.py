"""Writes the PL/pgSQL function that copies one capture's writes to the outbox.

The function reads no table, so it locks none of the project's rows and cannot fail a serializable
writer. The exception is TRUNCATE, whose rows can only be read from the table.
"""

from dataclasses import dataclass
from itertools import chain
from typing import Any

from changes.backends.postgresql.dialect import CLOCK, XACT
from changes.backends.postgresql.ticket_functions import skip_if_replicated
from changes.backends.postgresql.transactions import CONTEXT, UNTRACKED
from changes.capture import outbox
from changes.capture.keys import SEPARATOR
from changes.capture.tables import UNFIT, Capture, column_of, quoted
from changes.context import MOST_BYTES
from changes.utils.sql import literal

# SECURITY DEFINER lets a role write the table without any right to the outbox. The SET clauses keep
# a writer's settings from changing what is copied. JIT is off because a plan made for many rows is
# cached, and each later statement of the session would spend half a second compiling it.
OPTIONS = """RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER
    SET search_path = pg_catalog, pg_temp SET extra_float_digits = 3
    SET DateStyle = ISO SET IntervalStyle = postgres SET jit = off"""
# The table to copy on TRUNCATE. ONLY skips children, which unlike partitions have a trigger.
TRUNCATED = """CASE WHEN pg_partition_root(TG_RELID) IS NULL THEN 'ONLY ' ELSE '' END
    || TG_RELID::regclass"""
# As a subquery, it is read once for a statement.
CONTEXT_TEXT = f"(SELECT left(coalesce(current_setting('{CONTEXT}', true), ''), {MOST_BYTES}))"


@dataclass(frozen=True)
class Function:
    capture: Capture
    schema_hash: str
    schema: str
    # The table's columns. In the middle of a migration, some of the model's may be missing.
    present: dict[str, Any]
    # Virtual generated columns, which a trigger sees as null, each with its base columns.
    virtual: dict[str, list[str]]

    def body(self) -> str:
        same_key = f"{self.key('OLD')} = {self.key('NEW')}"
        # Each probe raises if its column is missing, and reads only the catalog's cache.
        probes = [f"has_column_privilege(TG_RELID, {literal(c)}, 'SELECT')" for c in self.read]
        # `typed` raises if a column's type has changed since the session cached its plans.
        names = map(quoted, self.read)
        typed = " AND ".join([*(f"num_nulls(OLD.{c}, NEW.{c}) >= 0" for c in names), "true"])
        truncated = f"{self.delete('old_row')} FROM "
        return f"""
        DECLARE fits boolean;
        BEGIN
            IF current_setting('{UNTRACKED}', true) = 'on' THEN RETURN NULL; END IF;
            {skip_if_replicated(self.schema)}
            -- A column that was renamed, dropped or given another type by hand must fail no write.
            BEGIN
                fits := {" AND ".join([*probes, str(self.has_key)])};
                IF fits AND TG_LEVEL = 'ROW' THEN fits := {typed}; END IF;
            EXCEPTION WHEN undefined_column OR datatype_mismatch THEN
                fits := false;
            END;
            IF NOT fits THEN
                {self.copy_keys_only()}
            ELSIF TG_OP = 'TRUNCATE' THEN
                EXECUTE {literal(truncated)} || {TRUNCATED} || ' AS old_row';
            ELSIF TG_LEVEL = 'STATEMENT' THEN
                IF TG_OP = 'UPDATE' THEN {self.update_all()};
                ELSIF TG_OP = 'INSERT' THEN {self.insert("new_row")} FROM new_rows AS new_row;
                ELSE {self.delete("old_row")} FROM old_rows AS old_row;
                END IF;
            ELSIF TG_OP = 'UPDATE' AND {same_key} THEN
                {self.update_one()};
            ELSE
                IF TG_OP != 'INSERT' THEN {self.delete("OLD")}; END IF;
                IF TG_OP != 'DELETE' THEN {self.insert("NEW")}; END IF;
            END IF;
            RETURN NULL;
        END"""

    def insert(self, row: str) -> str:
        return self.append("'insert'", self.key(row), "''", self.image(row))

    def delete(self, row: str) -> str:
        return self.append("'delete'", self.key(row), self.image(row), "''")

    def update_one(self) -> str:
        old = self.image("OLD") if self.capture.copies_old else "''"
        append = self.append("'update'", self.key("NEW"), old, self.image("NEW"))
        return f"{append} WHERE {self.counts('OLD', 'NEW')}"

    def update_all(self) -> str:
        """SQL for a whole UPDATE. A row whose key changed is recorded as a delete and an insert."""
        is_gone, is_new = (
            f"num_nonnulls({self.key_columns(row)}) = 0" for row in ("new_row", "old_row")
        )
        has_old = f"NOT {is_new}" if self.capture.copies_old else is_gone
        append = self.append(
            f"CASE WHEN {is_gone} THEN 'delete' WHEN {is_new} THEN 'insert' ELSE 'update' END",
            f"CASE WHEN {is_gone} THEN {self.key('old_row')} ELSE {self.key('new_row')} END",
            f"CASE WHEN {has_old} THEN {self.image('old_row')} ELSE '' END",
            f"CASE WHEN {is_gone} THEN '' ELSE {self.image('new_row')} END",
        )
        # FULL JOIN never runs as a nested loop. So the plan cached from the first statement, which
        # may have had one row, also suits a million.
        return f"""{append} FROM new_rows AS new_row FULL JOIN old_rows AS old_row
            ON {self.key("new_row")} = {self.key("old_row")}
            WHERE {self.counts("old_row", "new_row")} ORDER BY NOT {is_gone}"""

    def copy_keys_only(self) -> str:
        """SQL that copies only keys. Numbering reads the stored rows or, with no key, repairs."""
        fields = dict.fromkeys([*self.capture.key_fields, *self.capture.traced_by])
        names = [literal(column_of(field)) for field in fields]
        keys = f"jsonb_build_object({', '.join(f'{name}, whole->{name}' for name in names)})::text"
        operation = "CASE WHEN $3 = 'INSERT' THEN 'insert' ELSE 'update' END"
        append = self.append(operation, "''", "''", "images.keys", UNFIT)
        start = f"{append} FROM (SELECT DISTINCT {keys} AS keys FROM ("
        end = ") AS written, to_jsonb(written.*) AS whole) AS images"
        return f"""EXECUTE {literal(start)} || CASE
                    WHEN TG_OP = 'TRUNCATE' THEN 'TABLE ' || {TRUNCATED}
                    ELSE concat_ws(' UNION ALL ',
                        CASE WHEN TG_OP = 'INSERT' THEN NULL
                            WHEN TG_LEVEL = 'ROW' THEN 'SELECT ($1).*' ELSE 'TABLE old_rows' END,
                        CASE WHEN TG_OP = 'DELETE' THEN NULL
                            WHEN TG_LEVEL = 'ROW' THEN 'SELECT ($2).*' ELSE 'TABLE new_rows' END)
                    END || {literal(end)} USING OLD, NEW, TG_OP;"""

    def append(self, operation: str, key: str, old: str, new: str, schema_hash: str = "") -> str:
        """An INSERT into the outbox, to which the caller may add FROM or WHERE."""
        source = self.capture.source
        names = ", ".join(map(literal, (source.feed.name, source.name, self.capture.link)))
        # A write made by another trigger may be recorded before the one that set it off.
        unsure = "pg_trigger_depth() > 1"
        # As a subquery, the call runs once, and not at all for a statement that wrote no row.
        ticket = f"(SELECT {self.schema}.changes_take_ticket({literal(source.feed.name)}))"
        return f"""INSERT INTO {self.schema}.changes_outbox ({outbox.COLUMNS}, ticket, context)
            SELECT {names}, {operation}, {key}, {old}, {new}, '{schema_hash or self.stamp}',
                {unsure}, '', {XACT}, {CLOCK}, {ticket}, {CONTEXT_TEXT}"""

    def counts(self, old: str, new: str) -> str:
        if not self.capture.compared:
            return "true"
        return f"{self.json(old, self.read)} != {self.json(new, self.read)}"

    def image(self, row: str) -> str:
        return self.json(row, self.copied)

    def json(self, row: str, names: list[str]) -> str:
        """SQL for the named columns of `row` as JSON. The other columns are never read."""
        values = []
        for name in names:
            is_garbled, column = self.present[name][0], quoted(name)
            values.append(f"{row}.{column}{'::text' * is_garbled} AS {column}")
        return f"(SELECT row_to_json(image.*)::text FROM (SELECT {', '.join(values)}) AS image)"

    def key(self, row: str) -> str:
        return f'concat_ws({literal(SEPARATOR)}, {self.key_columns(row)}) COLLATE "C"'

    def key_columns(self, row: str) -> str:
        return ", ".join(f"{row}.{quoted(column_of(f))}" for f in self.capture.key_fields)

    def stored(self, fields: list[Any]) -> list[str]:
        names = map(column_of, fields)
        return [name for name in names if name in self.present and name not in self.virtual]

    @property
    def copied(self) -> list[str]:
        return self.stored(self.capture.fields)

    @property
    def read(self) -> list[str]:
        """The columns that the trigger reads, with a virtual column replaced by its bases."""
        fields = self.capture.compared or self.capture.fields
        bases = (self.virtual.get(column_of(field), ()) for field in fields)
        return list(dict.fromkeys(chain(self.stored(fields), *bases)))

    @property
    def stamp(self) -> str:
        """The images' schema hash: `UNFIT` if they lack a column, which would read as null."""
        return self.schema_hash if len(self.copied) == len(self.capture.fields) else UNFIT

    @property
    def has_key(self) -> bool:
        return all(column_of(field) in self.copied for field in self.capture.key_fields)
