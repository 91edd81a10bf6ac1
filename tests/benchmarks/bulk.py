"""Long commands, and then the admin and a quiet topic, at 200,000 records."""

import subprocess
import time
from contextlib import suppress

from tests.benchmarks import admin, data
from tests.benchmarks.bench import say
from tests.support.services import megabytes


def timed(node, name, count, *arguments):
    started = time.perf_counter()
    command = [*node.manage, *map(str, arguments)]
    process = subprocess.Popen(command, env=node.environment(), stdout=subprocess.DEVNULL)
    # The peak that wait4 reports would include this process's own, from before the exec.
    peak = 0
    while process.poll() is None:
        with suppress(TypeError):
            peak = megabytes(process.pid, "VmHWM")
        time.sleep(0.05)
    took = time.perf_counter() - started
    assert process.returncode == 0
    result = f"{took:.1f} s, {count / took:,.0f}/s, {peak:.0f} MB"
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
    count = bench.scaled(200_000)
    database = bench.database if name == "PostgreSQL" else lambda: None
    few, *small = load(bench, name, database(), count // 4)
    node, *large = load(bench, name, database(), count)
    ratios = [f"{b / a:.1f}" for a, b in zip(small, large, strict=True)]
    say(
        f"{name}: four times the input",
        "import {} and baseline {} times as long".format(*ratios),
    )
    data.settle(data.index(node))
    say(f"{name}: an event with its indexes and scopes", f"{storage(node) / count:,.0f} bytes")
    read(node.start(), name, count)
    admin.measure(node, name)
    node.stop()
    timed(node, name, count, "export", bench.folder / "export")
    data.settle(few)
    timed(few, name, count // 4, "verify_feed")
    timed(few, name, count // 4, "backup", bench.folder / "backup")
    timed(few, name, count // 4, "restore", bench.folder / "backup", "--no-input")
