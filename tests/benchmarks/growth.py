"""Pages at 2,000,000 events against 100,000."""

from tests.benchmarks import data
from tests.benchmarks.bench import say
from tests.benchmarks.load import Load, describe

COPIES = 19
COUNT_QUERIES = """
from django.db import connection
from django.test import Client
from django.test.utils import CaptureQueriesContext
# A process's first request also checks for a restore.
for _ in range(2):
    with CaptureQueriesContext(connection) as queries:
        assert Client().get(%r).json()["items"]
print(len(queries), end="")
"""


def multiply(node):
    """Put copies of the notes feed before it. Only the indexes that a page reads are rebuilt."""
    [(span,)] = node.sql("SELECT max(position) - min(position) + 11 FROM changes_event")
    indexes = dict(
        node.sql("SELECT indexname, indexdef FROM pg_indexes WHERE indexname ~ '^event_'")
    )
    node.sql(f"DROP INDEX {', '.join(indexes)}")
    node.sql("ALTER TABLE changes_scopeentry DROP CONSTRAINT changes_scopeentry_pkey")
    for table, columns in {
        "changes_event": "uid, tag, feed, type, audience, occurred_at, record_type, record_id,"
        " subject, scope_keys, payload",
        "changes_scopeentry": "key",
    }.items():
        only = "WHERE feed = 'notes'" if table == "changes_event" else ""
        node.sql(f"CREATE TABLE original AS SELECT * FROM {table} {only} ORDER BY position")
        for copy in range(1, COPIES + 1):
            shifted = f"SELECT {columns}, position - {copy * span} FROM original"
            node.sql(f"INSERT INTO {table} ({columns}, position) {shifted}")
        node.sql("DROP TABLE original")
    node.sql("ALTER TABLE changes_scopeentry ADD PRIMARY KEY (key, position)")
    node.sql(indexes["event_position"])
    data.settle(node)
    return node


def run(bench):
    count = bench.scaled(100_000)
    small, large = (data.fill(bench.node(bench.database()), count) for _ in range(2))
    nodes = {count: small.start(), count * (COPIES + 1): multiply(large).start()}
    for size, node in nodes.items():
        paths = [data.spread(node, "notes", 100, scoped=scoped)[0] for scoped in (False, True)]
        counts = [node.python(COUNT_QUERIES % path).stdout for path in paths]
        say(f"Queries for a page at {size:,}", "{} whole, {} scoped".format(*counts))
    cases = {
        "Pages of 100": lambda node: data.spread(node, "notes", 100),
        "Pages of 500": lambda node: data.spread(node, "notes", 500),
        "Topic pages of 100": lambda node: data.spread(node, "notes", 100, scoped=True),
        "Topic pages of 500": lambda node: data.spread(node, "notes", 500, scoped=True),
        "Directory pages of 100": lambda node: data.spread(node, "directory", 100),
        "A caught-up poll": data.caught_up,
    }
    for case, requests in cases.items():
        results = bench.compare(
            {size: Load(node.url, requests(node)) for size, node in nodes.items()}
        )
        few, many = results.values()
        sizes = ", ".join(f"{describe(result)} at {size:,}" for size, result in results.items())
        say(case, f"{sizes}: {few.rate / many.rate:.2f} times as long")
