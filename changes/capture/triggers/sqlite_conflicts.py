"""Which rows of a SQLite table clash with a trigger's NEW row on a unique index."""

import re

from django.db import connection
from sqlparse import lexer, tokens

from changes.utils.sql import run


def conflicts(table: str, columns: list[str]) -> tuple[list[str], list[str]]:
    """A condition for each unique index, and the columns that those may depend on."""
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

    def of_new_row(expression: str) -> str:
        named = _mentioned(columns, expression) or columns[:1]
        row = ", ".join(f'NEW."{name}" AS "{name}"' for name in named)
        return f"(SELECT {expression} FROM (SELECT {row}) AS {quote(table)})"

    for index, _, definition in indexes:
        terms, where = _split(definition or "")
        parts = [
            f'"{name}" = NEW."{name}" COLLATE "{collation}"'
            if name
            else f'({terms[n]}) = {of_new_row(terms[n])} COLLATE "{collation}"'
            for n, name, collation in run(
                "SELECT seqno, name, coll FROM pragma_index_xinfo(%s) WHERE key", [index]
            )
        ]
        conditions.append(
            " AND ".join([*parts, f"({where})", of_new_row(where)] if where else parts)
        )
    return conditions, _mentioned(columns, " ".join(conditions))


def _mentioned(columns: list[str], text: str) -> list[str]:
    return [n for n in columns if re.search(rf"(?<!\w){re.escape(n)}(?!\w)", text, re.IGNORECASE)]


def _split(definition: str) -> tuple[list[str], str]:
    """The terms of CREATE INDEX, without their direction, and its condition."""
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
