"""Long commands, and then the admin and a quiet topic, at 1,000,000 records."""

import os
import statistics
import subprocess
import time

from tests.benchmarks import data
from tests.benchmarks.bench import say
from tests.support.node import MANAGE

EVENT_QUERIES = [
    *("", "feed=directory", "type=withdrawal", "audience=private", "time=day", "time=2020-01-01"),
    *(
        "feed=notes&type=report&audience=public&time=week",
        "q=nothing",
        "q={id}",
        "q={id}&feed=notes",
    ),
]
ADMIN_PAGES = [
    *(
        "",
        "changes/epoch/",
        "changes/event/cursor/?cursor={cursor}",
        "changes/event/{event}/change/",
    ),
    *(f"changes/event/?{query}" for query in EVENT_QUERIES),
    *(f"notes/note/?{query}" for query in ("", "flagged=yes", "q=topic-7", "q={id}", "before=500")),
    *("notes/report/", "notes/report/?outcome__exact=flag", "notes/withdrawal/", "notes/account/"),
    *(f"directory/{model}/" for model in ("organization", "claim", "delegation", "binding")),
]


def timed(node, name, count, *arguments):
    started = time.perf_counter()
    command = [*MANAGE, *map(str, arguments)]
    process = subprocess.Popen(command, env=node.environment(), stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    took = time.perf_counter() - started
    assert status == 0
    result = f"{took:.1f} s, {count / took:,.0f}/s, {usage.ru_maxrss / 1024:.0f} MB"
    say(f"{name}: {arguments[0]} of {count:,}", result)
    return took


def load(bench, name, url, count):
    node, file = bench.node(url), bench.folder / f"records-{count}"
    node.run("migrate")
    imported = timed(
        node, name, count, "import", file if file.exists() else data.write_export(file, count)
    )
    for table in ("changes_event", "changes_scopeentry"):
        node.sql(f"TRUNCATE {table}" if url else f"DELETE FROM {table}")
    data.settle(node)
    return node, imported, timed(node, name, count, "baseline")


def read(node, name, count):
    [item], cursor = node.items(topic="quiet")
    started = time.perf_counter()
    page = node.get("/changes", topic="quiet").json()
    took = time.perf_counter() - started
    assert (page["items"], page["has_more"], page["next_cursor"]) == ([item], False, cursor)
    say(f"{name}: a quiet topic behind {count:,}", f"one request, {took * 1000:.0f} ms")

    assert node.log_in(node.password)
    known = {"id": item["id"], "cursor": node.get("/changes", limit=1).json()["next_cursor"]}
    known["event"] = node.sql("SELECT min(id) FROM changes_event")[0][0]
    times = {}
    for path in ADMIN_PAGES:
        answers = [node.get(f"/admin/{path.format(**known)}").raise_for_status() for _ in range(3)]
        times[path] = statistics.median(answer.elapsed.total_seconds() for answer in answers) * 1000
    slowest = max(times, key=times.get)
    result = f"median {statistics.median(times.values()):.0f} ms, slowest {times[slowest]:.0f} ms"
    say(f"{name}: {len(times)} admin pages", f"{result} (/admin/{slowest})")


def storage(node):
    if node.variables["DATABASE_URL"]:
        sizes = (
            "pg_total_relation_size('changes_event') + pg_total_relation_size('changes_scopeentry')"
        )
        return node.sql(f"SELECT {sizes}")[0][0]
    ours = (
        "SELECT name FROM sqlite_master WHERE tbl_name IN ('changes_event', 'changes_scopeentry')"
    )
    return node.sql(f"SELECT sum(pgsize) FROM dbstat WHERE name IN ({ours})")[0][0]


def run(bench, name="PostgreSQL"):
    count = bench.scaled(1_000_000)
    database = bench.database if name == "PostgreSQL" else lambda: None
    _, *small = load(bench, name, database(), count // 10)
    node, *large = load(bench, name, database(), count)
    ratios = [f"{b / a:.1f}" for a, b in zip(small, large, strict=True)]
    say(
        f"{name}: ten times the input",
        "import {} and baseline {} times as long".format(*ratios),
    )
    data.settle(node)
    say(f"{name}: an event with its indexes and scopes", f"{storage(node) / count:,.0f} bytes")
    read(node.start(), name, count)
    node.stop()
    timed(node, name, count, "export", bench.folder / "export")
    timed(node, name, count, "verify_feed")
    timed(node, name, count, "backup", bench.folder / "backup")
    timed(node, name, count, "restore", bench.folder / "backup", "--no-input")
