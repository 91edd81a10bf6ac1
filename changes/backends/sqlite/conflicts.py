"""Builds SQL conditions for the rows that clash with a trigger's NEW row on a unique index."""

import re
from typing import NamedTuple

from django.db import connection
from sqlparse import lexer, tokens

from changes.utils.sql import literal, run

KEYWORDS = re.compile(r"NULL|TRUE|FALSE|CURRENT_(TIME|DATE|TIMESTAMP)", re.IGNORECASE)


class Conflicts(NamedTuple):
    # A condition for each unique index.
    given: list[str]
    # The conditions again, for when REPLACE puts the default in place of NULL in a NOT NULL column.
    by_default: list[str]
    # The columns that the conditions may depend on.
    columns: list[str]


def conflicts(table: str, columns: list[str]) -> Conflicts:
    given, defaults = _conditions(table, columns, {}), _defaults(table)
    by_default = []
    for plain, other in zip(given, _conditions(table, columns, defaults), strict=True):
        if other != plain:
            nulls = " OR ".join(f'NEW."{n}" IS NULL' for n in _mentioned(list(defaults), plain))
            by_default.append(f"({nulls}) AND {other}")
    return Conflicts(given, by_default, _mentioned(columns, " ".join(given)))


def _defaults(table: str) -> dict[str, str]:
    """The defaults of the NOT NULL columns, as SQL expressions."""
    query = (
        'SELECT name, dflt_value FROM pragma_table_info(%s) WHERE "notnull" AND dflt_value NOTNULL'
    )
    found = {}
    for name, default in run(query, [table.strip('"')]):
        # After DEFAULT, and nowhere else, SQLite reads an identifier as a string.
        if default[0] in '"`[':
            found[name] = literal(default[1:-1].replace(default[0] * 2, default[0]))
        elif default.isidentifier() and not KEYWORDS.fullmatch(default):
            found[name] = literal(default)
        # Skip a default that calls a function: a writer that lacks it could not write the table.
        elif not re.search(r"\w\s*\(", re.sub("'[^']*'", "", default)):
            found[name] = f"({default})"
    return found


def _conditions(table: str, columns: list[str], defaults: dict[str, str]) -> list[str]:
    quote, plain = connection.ops.quote_name, table.strip('"')
    conditions = []
    indexes = run(
        "SELECT list.name, origin, sql FROM pragma_index_list(%s) AS list"
        ' LEFT JOIN sqlite_master USING (name) WHERE "unique" ORDER BY sql, list.name',
        [plain],
    )
    if not any(origin == "pk" for _, origin, _ in indexes):
        # An integer key has no index of its own, and is -1 while SQLite has yet to choose it.
        for (key,) in run("SELECT name FROM pragma_table_info(%s) WHERE pk", [plain]):
            conditions.append(f'"{key}" = NEW."{key}" AND NEW."{key}" != -1')

    def new(name: str) -> str:
        return f'ifnull(NEW."{name}", {defaults[name]})' if name in defaults else f'NEW."{name}"'

    def of_new_row(expression: str) -> str:
        named = _mentioned(columns, expression) or columns[:1]
        row = ", ".join(f'{new(name)} AS "{name}"' for name in named)
        return f"(SELECT {expression} FROM (SELECT {row}) AS {quote(table)})"

    for index, _, definition in indexes:
        terms, where = _split(definition or "")
        parts = [
            f'"{name}" = {new(name)} COLLATE "{collation}"'
            if name
            else f'({terms[n]}) = {of_new_row(terms[n])} COLLATE "{collation}"'
            for n, name, collation in run(
                "SELECT seqno, name, coll FROM pragma_index_xinfo(%s) WHERE key", [index]
            )
        ]
        conditions.append(
            " AND ".join([*parts, f"({where})", of_new_row(where)] if where else parts)
        )
    return conditions


def _mentioned(columns: list[str], text: str) -> list[str]:
    return [n for n in columns if re.search(rf"(?<!\w){re.escape(n)}(?!\w)", text, re.IGNORECASE)]


def _split(definition: str) -> tuple[list[str], str]:
    """Split CREATE INDEX into its terms, without ASC or DESC, and its WHERE condition."""
    terms: list[str] = []
    rest, depth = "", 0
    for kind, text in lexer.tokenize(definition):  # type: ignore[no-untyped-call]
        text = " " if kind in tokens.Comment else text
        if terms and not depth:
            rest += text
            continue
        depth += (text == "(") - (text == ")")
        if depth == 1 and text in ("(", ","):
            terms.append("")
        elif depth:
            terms[-1] += text
    terms = [re.sub(r"\b(ASC|DESC)\s*$", "", term, flags=re.IGNORECASE) for term in terms]
    return terms, rest.strip()[len("WHERE") :]
