"""Searches among 1,000,000 notes through a real server, and the rate at which they are indexed."""

import random
import statistics
import time

from django.db import connection, transaction

from changes.capture import triggers
from changes.utils import sql
from notes import accounts
from notes.topics import topic_key
from tests.benchmarks.bench import say
from tests.support.waiting import eventually

VOCABULARY, PHRASES, WORDS_A_PHRASE = 50_000, 9973, 12
# Every note has "common", and "even" or "odd". One in 100,000 has both of those, and "rare".
NOTES = """
    WITH RECURSIVE numbers (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < {count})
    INSERT INTO notes_note (id, uid, origin, revision, account_id, kind, created_at, is_withdrawn,
        idempotency_key, topic_key, topic, title, body, context, sources, links, extra)
    SELECT n, 'note_' || (n + 10000000), 'https://old.example/' || (n + 10000000), '1', {account},
        'note', {time}, false, '', CASE WHEN n % 50000 = 3 THEN '{quiet}' ELSE '' END,
        CASE WHEN n % 50000 = 3 THEN 'quiet' ELSE '' END, 'A common title',
        (SELECT text FROM phrases WHERE id = n % {phrases})
        || (SELECT text FROM phrases WHERE id = n / 7 % {phrases})
        || CASE WHEN n % 100000 = 7 THEN 'rare even odd' WHEN n % 2 = 0 THEN 'even' ELSE 'odd' END
        || CASE WHEN n < {count} / 4 THEN ' former' ELSE '' END, '', '', '', ''
    FROM numbers"""
TIMES = {
    "sqlite": "datetime(1600000000 + n * 60, 'unixepoch')",
    "postgresql": "to_timestamp(1600000000 + n * 60)",
}


def fill(count):
    """Runs in the node. The notes have no events, and wait for the index as after an upgrade."""
    dice, ranks = random.Random(1), range(1, VOCABULARY)
    words = dice.choices(ranks, [1 / rank for rank in ranks], k=PHRASES * WORDS_A_PHRASE)
    values = {"count": count, "phrases": PHRASES, "quiet": topic_key("quiet")}
    values |= {"account": accounts.register("bench")[0].pk, "time": TIMES[connection.vendor]}
    with transaction.atomic(), triggers.lifted():
        sql.run("CREATE TEMPORARY TABLE phrases (id integer PRIMARY KEY, text text)")
        for id in range(PHRASES):
            text = "".join(f"w{rank} " for rank in words[id::PHRASES])
            sql.run("INSERT INTO phrases VALUES (%s, %s)", [id, text])
        sql.run(NOTES.format(**values))


def cases(count):
    return {
        "A rare word": {"q": "rare"},
        "A word that no note has": {"q": "absent"},
        "A common word": {"q": "common"},
        "A word that only old notes have": {"q": "former"},
        "Two common words that rarely meet": {"q": "even odd"},
        "Twelve frequent words": {"q": " ".join(f"w{rank}" for rank in range(1, 13))},
        "A common word in a small topic": {"q": "common", "topic": "quiet"},
        "A common word, a deep page": {"q": "common", "after": f"note_{10_000_000 + count // 5}"},
    }


def milliseconds(node, path, params):
    started = time.perf_counter()
    node.get(path, **params).raise_for_status()
    return (time.perf_counter() - started) * 1000


def measure(name, node, count):
    def is_indexed():
        time.sleep(0.5)
        return node.sql("SELECT sum(waiting) FROM notes_searchblock") == [(0,)]

    node.run("migrate")
    node.python(f"from {__name__} import fill; fill({count})")
    node.start()
    started = time.perf_counter()
    eventually(is_indexed, 1800)
    seconds = time.perf_counter() - started
    say(f"{name}: indexing {count:,} notes", f"{seconds:.0f} s, {count / seconds:,.0f} a second")
    if node.variables["DATABASE_URL"]:
        node.sql("ANALYZE")
    page = node.get("/notes", q="rare").json()
    assert (page["index"], len(page["items"])) == ("current", len(range(7, count + 1, 100_000)))
    for case, params in cases(count).items():
        times = [milliseconds(node, "/notes", params) for _ in range(9)]
        say(f"{name}: {case}", f"{statistics.median(times):.0f} ms, at worst {max(times):.0f}")
    node.kill()


def run(bench):
    count = bench.scaled(1_000_000)
    for name, url in {"SQLite": None, "PostgreSQL": bench.database()}.items():
        measure(name, bench.node(url), count)
